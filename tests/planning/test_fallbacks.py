"""Rows that do not divide by 256: what their fallback costs, and Q2_0 as the user's way out."""

import numpy as np
import pytest

import ggufsmith
from ggufsmith.base.sizes import format_size
from ggufsmith.commands.quantize_file import plan_file
from ggufsmith.source.gguf_file import open_gguf
from support import llama, packing, tiny
from support.stacks import write_stack

DOWN = "blk.8.ffn_down.weight"


def types_of(plan):
    return {tensor.name: tensor.type for tensor in plan.tensors}


@pytest.fixture(scope="module")
def source():
    """A model that runs, whose rows divide by 64 and not by 256."""
    return tiny.checkpoint("llama", hidden_size=192, intermediate_size=320)


@pytest.mark.parametrize(
    ("outtype", "width", "expected"),
    [
        ("iq1_s", 320, "q2_0"),
        ("q2_k_s", 320, "q2_0"),
        ("iq3_s", 320, "iq4_nl"),
        ("q6_k", 320, "q8_0"),
        ("iq2_xs", 96, "iq4_nl"),
        ("iq2_xs", 256, "iq2_xs"),
    ],
)
def test_the_offered_type_stands_in_only_where_it_fits_and_is_nearer(tmp_path, outtype, width, expected):
    path = write_stack(tmp_path / "in.gguf", layers=9, width=width)
    assert types_of(plan_file(path, None, outtype, fallback_type="Q2_0"))[DOWN] == expected


def test_the_plan_prices_the_fallback_and_the_way_out(source):
    usual = ggufsmith.plan(source, outtype="iq2_xxs", pure=True)
    small = ggufsmith.plan(source, outtype="iq2_xxs", pure=True, fallback_type="q2_0")
    fallen = [tensor for tensor in usual.tensors if tensor.fallback_from]
    added = sum(tensor.size - tensor.parameters * 66 / 256 for tensor in fallen)
    saved = sum(tensor.size for tensor in usual.tensors) - sum(tensor.size for tensor in small.tensors)
    assert saved > 0
    assert any(f"adds {format_size(round(added))}" in note for note in usual.notes)
    assert any("--fallback-type q2_0" in note and format_size(saved) in note for note in usual.notes)
    assert not any("--fallback-type" in note for note in small.notes)
    assert any("newer than" in note for note in small.notes)
    estimate = ggufsmith.estimate(source, "iq2_xxs", pure=True)
    assert estimate.sizes[0].fallback_size == round(added)
    assert any("--fallback-type q2_0" in note and format_size(saved) in note for note in estimate.notes)


def test_a_size_target_takes_q2_0_only_when_asked(source):
    with pytest.raises(ggufsmith.UsageError, match="--fallback-type q2_0"):
        ggufsmith.plan(source, outtype="q2_k", target_bpw=3.5)
    for asking in ({"outtype": "q2_k", "fallback_type": "q2_0"}, {"outtype": "q2_0"}):
        assert "q2_0" in types_of(ggufsmith.plan(source, target_bpw=3.5, **asking)).values()


def test_a_size_target_tells_what_the_short_rows_cost_the_others():
    source = tiny.checkpoint("llama", hidden_size=256, intermediate_size=320)

    def is_told(**options):
        notes = ggufsmith.plan(source, outtype="q2_k", **options).notes
        return any("--fallback-type q2_0" in note for note in notes)

    size = ggufsmith.plan(source, outtype="q2_k", pure=True).size + 8192
    assert is_told(target_size=size)
    assert not is_told(target_size=size, fallback_type="q2_0")
    assert not is_told(target_size=2 * size)


def test_the_newer_llama_cpp_runs_q2_0_as_we_decode_it(source, tmp_path):
    path = ggufsmith.convert(source, tmp_path / "q2_0.gguf", "q2_0", verify=True).path
    theirs = tmp_path / "theirs.gguf"
    decoded = ggufsmith.quantize_file(path, tmp_path / "f32.gguf", "f32", allow_requantize=True).path
    assert llama.run("llama-quantize", decoded, theirs, "q2_0", 1, newer=True).returncode == 0
    assert open_gguf(path).metadata["general.file_type"] == open_gguf(theirs).metadata["general.file_type"]
    # llama.cpp rounds the inputs of a quantized matrix to 8 bits.
    errors = llama.logit_errors(llama.logits(path, newer=True)[1], llama.logits(decoded)[1])
    assert np.median(errors) < 3e-3


def test_q2_0_uses_all_four_levels_and_keeps_ternary_weights():
    values = packing.lifelike(8, 320)
    decoded = packing.ggml_unpack(ggufsmith.quantize(values, "q2_0"), "q2_0")
    assert np.median([len(set(block)) for block in decoded.reshape(-1, 64).tolist()]) == 4
    ternary = np.random.default_rng(0).integers(-1, 2, (8, 320)).astype(np.float32) * 0.375
    np.testing.assert_array_equal(packing.ggml_unpack(ggufsmith.quantize(ternary, "q2_0"), "q2_0"), ternary)


def test_calibration_measures_and_solves_q2_0(source, text, tmp_path):
    options = {"calibration": text, "calibration_tokens": 256, "target_bpw": 3.5, "fallback_type": "q2_0"}
    result = ggufsmith.convert(source, tmp_path / "a.gguf", "iq2_m", verify=True, **options)
    assert "q2_0" in types_of(result).values()
    assert not any("fixed rule" in note for note in result.notes)
    assert np.isfinite(llama.logits(result.path, newer=True)[1]).all()
