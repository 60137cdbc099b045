"""What one calibration can give: several targets, an importance matrix, more effort, little memory."""

import gc
import weakref

import gguf
import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith.calibration import drift, store
from ggufsmith.cli.main import convert_hf_to_gguf
from ggufsmith.runner import memory, shelf
from support import llama, tiny


def convert(path, text, outtype="q4_0", family="granitemoe", **options):
    options = {"calibration": text, "calibration_tokens": 128} | options
    return ggufsmith.convert(tiny.checkpoint(family), path, outtype, **options)


def arrays_in(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def test_the_command_needs_no_text_and_takes_lists_of_targets(tmp_path, capsys):
    source = tiny.checkpoint("granitemoe")
    least, most = (ggufsmith.plan(source, outtype=kind, pure=True).size for kind in ("q4_0", "q8_0"))
    limits = [(3 * least + most) // 4, (least + 3 * most) // 4]
    flags = ["--calibrate", "--calibration-tokens", "128", "--outtype", "q4_0", "--verify"]
    targets = ["--target-size", ",".join(map(str, limits)), "--outfile", str(tmp_path / "m.gguf")]
    assert convert_hf_to_gguf([str(source), *flags, *targets]) == 0
    for limit in limits:
        name = f"m-q4_0-{limit / 1e6:.12g}mb"
        assert 0.95 * limit < (tmp_path / f"{name}.gguf").stat().st_size <= limit
        assert (tmp_path / f"{name}.recipe.toml").exists()
    assert len(list(tmp_path.iterdir())) == 4
    assert capsys.readouterr().out.count("bits per weight") == 2


@pytest.mark.parametrize("given", [[5.5, 7], "5.5, 7"])
def test_several_targets_in_bits(given):
    plan = ggufsmith.plan(tiny.checkpoint("qwen3_moe", wide=True), "m-{ftype}.gguf", target_bpw=given)
    assert [file.path.name for file in plan.files] == ["m-q4_k_m-5.5bpw.gguf", "m-q4_k_m-7bpw.gguf"]
    assert plan.files[0].size <= 5.5 * plan.parameters / 8 < plan.files[1].size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_bpw": "4,much"}, "--target-bpw takes numbers"),
        ({"target_size": []}, "empty list"),
        ({"target_size": "1GB,"}, "no size"),
        ({"effort": "high"}, "--effort needs --calibration TEXT or --calibrate"),
        ({"save_imatrix": "a"}, "--save-imatrix needs"),
        ({"calibrate": True, "effort": "most"}, "not one of normal, high"),
    ],
)
def test_a_wrong_option_is_named_before_the_source_is_opened(options, message):
    with pytest.raises(ggufsmith.UsageError, match=message):
        ggufsmith.convert("/no/such/folder", **options)


def test_the_saved_importance_matrix_is_that_of_the_calibrate_command(text, tmp_path):
    convert(tmp_path / "m.gguf", text, save_imatrix=tmp_path / "saved.gguf")
    ggufsmith.calibrate(tiny.checkpoint("granitemoe"), tmp_path / "own.gguf", text=text, tokens=128)
    saved, own = arrays_in(tmp_path / "saved.gguf"), arrays_in(tmp_path / "own.gguf")
    assert saved.keys() == own.keys()
    for name, sums in own.items():
        # A conversion may multiply in bf16.
        assert np.linalg.norm(saved[name] - sums) <= 2**-6 * np.linalg.norm(sums), name


def test_the_importance_matrix_cannot_replace_the_output_or_the_text(text, tmp_path):
    for path in (tmp_path / "m.gguf", text):
        with pytest.raises(ggufsmith.GgufsmithError, match=path.name):
            convert(tmp_path / "m.gguf", text, save_imatrix=path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_hidden_states_on_disk_give_the_same_bytes(effort, text, tmp_path, monkeypatch):
    expected = convert(tmp_path / "a.gguf", text, effort=effort, calibration_tokens=1024).path.read_bytes()
    slabs, new_slab = [], shelf.DiskShelf._new_slab
    monkeypatch.setattr(memory, "_HIDDEN_SHARE", 0)
    monkeypatch.setattr(shelf, "_SLAB_BYTES", 100_000)
    monkeypatch.setattr(shelf.DiskShelf, "_new_slab", lambda *given: slabs.append(1) or new_slab(*given))
    assert (
        convert(tmp_path / "b.gguf", text, effort=effort, calibration_tokens=1024).path.read_bytes()
        == expected
    )
    assert len(slabs) > 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.gguf", "b.gguf"]


def test_high_effort_resumes_and_serves_several_outputs_with_the_same_bytes(text, tmp_path):
    expected = convert(tmp_path / "alone.gguf", text, "q5_1", effort="high", verify=True).path.read_bytes()
    reports = []

    def interrupt_the_second_pass(now):
        reports.append((now.stage, now.done))
        if reports.count(("calibrating", 1)) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(
            tmp_path / "{ftype}.gguf", text, "q4_0,q5_1", effort="high", progress=interrupt_the_second_pass
        )
    result = convert(tmp_path / "{ftype}.gguf", text, "q4_0,q5_1", effort="high")
    assert "calibration resumed after 1 layers" in result.notes
    assert (tmp_path / "q5_1.gguf").read_bytes() == expected


@pytest.mark.parametrize("family", ["granitemoe", "llama"])
def test_high_effort_brings_llama_cpp_closer_to_the_source(family, text, tmp_path, monkeypatch):
    def error(name, **options):
        path = convert(
            tmp_path / name, text, family=family, calibration_tokens=2048, pure=True, **options
        ).path
        ids, logits = llama.logits(path)
        return np.median(llama.logit_errors(logits, tiny.reference_logits(tiny.model(family), ids)))

    exact_ends = {"tensor_types": {"token_embd|^output": "f32"}}
    normal, high = error("a.gguf", **exact_ends), error("b.gguf", effort="high", **exact_ends)
    # A fault: each layer adds to the drift.
    monkeypatch.setattr(drift, "_SHARE", -drift._SHARE)
    assert high < normal < error("c.gguf", effort="high", **exact_ends)


def test_high_effort_allows_for_the_scale_of_the_routing_weights(text, tmp_path):
    """The same model twice: with a factor in its routing weights, and with it in its experts."""
    down = {}
    for scale in (2, 8):
        live = tiny.model("deepseek_v3", routed_scaling_factor=float(scale))
        with torch.no_grad():
            live.model.layers[1].mlp.experts.down_proj *= 8 / scale
        options = {"calibration": text, "calibration_tokens": 2048, "effort": "high", "pure": True}
        source = tiny.save(live, tmp_path / f"{scale}")
        path = ggufsmith.convert(source, tmp_path / f"{scale}.gguf", "q4_0", **options).path
        blocks = arrays_in(path)["blk.1.ffn_down_exps.weight"]
        down[scale] = scale * gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)
    assert np.linalg.norm(down[8] - down[2]) < 0.01 * np.linalg.norm(down[2])


def test_a_live_model_is_surveyed_once(text, tmp_path):
    reports = []
    options = {"calibration": text, "calibration_tokens": 64, "target_bpw": 7, "progress": reports.append}
    ggufsmith.convert(tiny.model("llama"), tmp_path / "m.gguf", "q4_0", tokenizer=tiny.tokenizer(), **options)
    assert [(now.stage, now.done) for now in reports].count(("measuring sensitivity", 1)) == 1


def test_a_resumed_run_lets_go_of_the_hidden_states_that_it_loaded(text, tmp_path, monkeypatch):
    loaded, alive, resume = [], [], store.Store.resume

    def interrupt(now):
        if (now.stage, now.done) == ("calibrating", 1):
            raise KeyboardInterrupt

    def watched(*given):
        journal, results = resume(*given)
        loaded.append(weakref.ref(results[0][0]))
        return journal, results

    def look(now):
        if (now.stage, now.done) == ("calibrating", 2):
            gc.collect()
            alive.append(loaded[0]() is not None)

    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path / "m.gguf", text, progress=interrupt)
    monkeypatch.setattr(store.Store, "resume", watched)
    convert(tmp_path / "m.gguf", text, progress=look)
    assert alive == [False]
