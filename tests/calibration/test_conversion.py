"""Calibrated conversions from end to end."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith.base import system
from ggufsmith.calibration import rounding, solving
from ggufsmith.calibration.coverage import ExpertCoverage
from ggufsmith.calibration.store import Journal, Store, Survey, locked_store
from ggufsmith.quant.feedback.factoring import factor
from support import llama, tiny


def convert(source, path, text, outtype="q4_0", **options):
    return ggufsmith.convert(source, path, outtype, calibration=text, **{"calibration_tokens": 128} | options)


def stop_after(layers):
    def progress(now):
        if now.stage == "calibrating" and now.done == layers:
            raise KeyboardInterrupt

    return progress


@pytest.fixture(scope="module")
def source():
    return tiny.checkpoint("granitemoe")


@pytest.fixture(scope="module")
def finished(source, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "model.gguf"
    convert(source, path, text, threads=1)
    return path


@pytest.fixture(scope="module")
def interrupted(source, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    with pytest.raises(KeyboardInterrupt):
        convert(source, folder / "model.gguf", text, progress=stop_after(1))
    return folder


@pytest.mark.parametrize("family", ["dbrx", "deepseek_v3", "gpt2"])
def test_llama_cpp_is_closer_to_the_source_than_with_plain_rounding(family, text, tmp_path, monkeypatch):
    source = tiny.checkpoint(family)
    convert(source, tmp_path / "solved.gguf", text, calibration_tokens=1024, pure=True, verify=True)
    ggufsmith.convert(source, tmp_path / "plain.gguf", "q4_0", pure=True)
    # A fault: the solver passes no error on, and is left with its search for scales.
    for module in (solving, rounding):
        monkeypatch.setattr(module, "factor", lambda each, *rest, **named: factor(0 * each, *rest, **named))
    convert(source, tmp_path / "faulty.gguf", text, calibration_tokens=1024, pure=True)
    errors = {}
    for name in ("solved", "plain", "faulty"):
        ids, logits = llama.logits(tmp_path / f"{name}.gguf")
        errors[name] = np.median(llama.logit_errors(logits, tiny.reference_logits(tiny.model(family), ids)))
    # Here the search alone leaves 0.8 to 1 of the error, and feedback 0.45 to 0.6.
    assert errors["solved"] < 0.7 * errors["plain"] < errors["faulty"]


def test_the_file_records_its_method_and_nothing_is_left_beside_it(finished, source):
    assert gguf.GGUFReader(finished).get_field("ggufsmith.rounding").contents() == "error-feedback"
    assert list(finished.parent.iterdir()) == [finished]
    assert ggufsmith.verify(finished, source).ok


def test_several_outputs_and_more_threads_give_the_same_bytes(finished, source, text, tmp_path):
    convert(source, tmp_path / "{ftype}.gguf", text, ["q4_0", "q5_1"], threads=3)
    assert (tmp_path / "q4_0.gguf").read_bytes() == finished.read_bytes()


def test_fused_experts_and_a_caller_without_gradients(text, tmp_path):
    with torch.inference_mode():
        convert(
            tiny.checkpoint("deepseek_v3"), tmp_path / "a.gguf", text, fuse_gate_up_exps=True, verify=True
        )
    assert any("gate_up_exps" in tensor.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors)


def test_a_run_resumes_after_its_last_finished_layer(interrupted, finished, source, text, tmp_path):
    shutil.copytree(interrupted, tmp_path, dirs_exist_ok=True)
    seen = []
    result = convert(source, tmp_path / "model.gguf", text, progress=seen.append)
    assert (seen[0].stage, seen[0].done) == ("calibrating", 1)
    assert "calibration resumed after 1 layers" in result.notes
    assert (tmp_path / "model.gguf").read_bytes() == finished.read_bytes()


@pytest.mark.parametrize(
    "damaged", ["journal.json", "hidden-1.safetensors", "layer-0.blocks", "guides-1.safetensors"]
)
def test_damaged_work_is_done_again(damaged, interrupted, finished, source, text, tmp_path):
    shutil.copytree(interrupted, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.gguf.calibration" / damaged).write_bytes(b"{")
    convert(source, tmp_path / "model.gguf", text)
    assert (tmp_path / "model.gguf").read_bytes() == finished.read_bytes()


def test_changed_options_start_afresh(interrupted, source, text, tmp_path):
    shutil.copytree(interrupted, tmp_path, dirs_exist_ok=True)
    result = convert(source, tmp_path / "model.gguf", text, calibration_tokens=64)
    assert any("starts afresh" in note for note in result.notes)


def test_version_1_of_the_records_and_refusal_of_later_ones(tmp_path):
    store = Store(tmp_path)
    store.write(Journal("f", 1, ["t"], [ExpertCoverage(0, (1,), (2,))], ["t: damping raised to 0.1"]))
    store.write(Survey("f", ["q4_0"], {"t": {"q4_0": 0.5}}, 0.25))
    assert (tmp_path / "journal.json").read_text() == (
        '{"version": 1, "fingerprint": "f", "layers": 1, "solved": ["t"], '
        '"coverage": [{"layer": 0, "routed": [1], "seen": [2]}], "fallbacks": ["t: damping raised to 0.1"]}'
    )
    assert (tmp_path / "survey.json").read_text() == (
        '{"version": 1, "fingerprint": "f", "types": ["q4_0"], "costs": {"t": {"q4_0": 0.5}}, '
        '"lookup_share": 0.25}'
    )
    (tmp_path / "survey.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ggufsmith.UnsupportedError, match="version 2"):
        store.survey("f", 0)


def test_two_runs_cannot_share_a_folder(source, text, tmp_path):
    with (
        locked_store(tmp_path / "a.gguf.calibration"),
        pytest.raises(ggufsmith.OutputError, match="Another run"),
    ):
        convert(source, tmp_path / "a.gguf", text)


def test_a_hessian_that_cannot_be_factored_costs_a_warning(text, tmp_path):
    live = tiny.model("llama")
    live.model.layers[0].mlp.up_proj.weight.data.zero_()
    result = convert(live, tmp_path / "a.gguf", text, tokenizer=tiny.tokenizer(), verify=True)
    assert any("blk.0.ffn_down.weight: importance-weighted rounding" in note for note in result.notes)


def test_mxfp4_gets_importance_weights():
    weights = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    importance = np.geomspace(1, 1e4, 64, dtype=np.float32)[np.random.default_rng(1).permutation(64)]
    job = solving.Job([solving.Rows("t", 0, weights, ("mxfp4",))], None, importance, 0.01, {})
    blocks = (solving.run_job(job)[0].data, gguf.quantize(weights, gguf.GGMLQuantizationType.MXFP4))
    ours, plain = ((gguf.dequantize(each, gguf.GGMLQuantizationType.MXFP4) - weights) ** 2 for each in blocks)
    assert (ours * importance).sum() < (plain * importance).sum()


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, r"blk\.1\.ffn_norm\.weight has a NaN"), (1e30, "layer 1 gives activations")],
)
def test_activations_that_are_not_finite_stop_the_run(value, message, text, tmp_path):
    live = tiny.model("llama")
    live.model.layers[1].post_attention_layernorm.weight.data[3] = value
    with pytest.raises(ggufsmith.WeightError, match=message):
        convert(live, tmp_path / "a.gguf", text, tokenizer=tiny.tokenizer())
    assert not (tmp_path / "a.gguf").exists()


def test_what_cannot_work_is_refused_before_any_layer_runs(source, text, tmp_path, monkeypatch):
    seen = []
    with pytest.raises(ggufsmith.UsageError, match="has none to round"):
        convert(source, tmp_path / "a.gguf", text, "bf16", progress=seen.append)
    with pytest.raises(ggufsmith.UsageError, match="CUDA devices"):
        convert(source, tmp_path / "a.gguf", text, device="cuda:99", progress=seen.append)
    monkeypatch.setattr(system, "available_memory", lambda: 1 << 20)
    with pytest.raises(ggufsmith.OutputError, match="one layer needs about"):
        convert(source, tmp_path / "a.gguf", text, progress=seen.append)
    assert not seen
    assert not list(tmp_path.iterdir())
