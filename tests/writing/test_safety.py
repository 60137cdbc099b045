"""An output appears whole or not at all, and whatever was there before survives a failure."""

import os
import resource
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggufsmith
from ggufsmith.base import atomic
from ggufsmith.writing import executor
from support import tiny

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"


@pytest.fixture
def earlier(tmp_path):
    """An output path that holds a file already. The test must leave it, and nothing else, in its folder."""
    path = tmp_path / "out" / "model.gguf"
    path.parent.mkdir()
    path.write_bytes(b"earlier")
    yield path
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


def edited(tmp_path, edit):
    folder = shutil.copytree(tiny.checkpoint("qwen3_moe", wide=True), tmp_path / "source")
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("outtype", ["f32", "bf16", "q8_0", "q8align", "q4_k_m"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(outtype, value, tmp_path, earlier):
    source = edited(tmp_path, lambda tensors: tensors[EXPERT].put(-3, value))
    with pytest.raises(ggufsmith.WeightError, match=rf"{EXPERT} \(for blk.1.ffn_up_exps.weight\).*NaN"):
        ggufsmith.convert(source, earlier, outtype)


@pytest.mark.parametrize(("outtype", "value"), [("f16", 7e4), ("q8_0", 1e7), ("q4_0", 1e6)])
def test_an_f16_overflow_is_named_and_bf16_holds_it(outtype, value, tmp_path, earlier):
    source = edited(tmp_path, lambda tensors: tensors[EXPERT].put(5, value))
    with pytest.raises(ggufsmith.WeightError, match=rf"{EXPERT}.*overflows f16.*Use bf16"):
        ggufsmith.convert(source, earlier, outtype)
    assert ggufsmith.convert(source, tmp_path / "wide.gguf", "bf16").path.exists()


def test_all_problems_are_listed_together(tmp_path, earlier):
    def damage(tensors):
        del tensors[EXPERT]
        tensors["model.norm.weight"] = np.ones(7, np.float32)
        tensors["model.stranger.weight"] = np.ones(3, np.float32)

    source = edited(tmp_path, damage)
    (source / "tokenizer.json").unlink()
    with pytest.raises(ggufsmith.SourceError) as raised:
        ggufsmith.convert(source, earlier)
    assert len(raised.value.problems) == 4
    assert all(word in str(raised.value) for word in ("experts.10", "model.norm", "stranger", "tokenizer"))


def test_free_space_is_checked_first(earlier, monkeypatch):
    usage = shutil.disk_usage(earlier)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ggufsmith.OutputError, match=r"needs .* MB.* 100.0 kB free"):
        ggufsmith.convert(tiny.checkpoint("qwen3_moe"), earlier, progress=pytest.fail)


def test_a_file_system_that_takes_no_more_is_a_plain_error(earlier):
    source, usual = tiny.checkpoint("qwen3_moe"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, usual[1]))
    try:
        with pytest.raises(ggufsmith.OutputError, match=r"Cannot write .*model.gguf.*another disk"):
            ggufsmith.convert(source, earlier, "f32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_an_output_cannot_be_an_input_under_any_name(name, tmp_path):
    source = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source")
    (tmp_path / "link.gguf").symlink_to(source / name)
    before = (source / name).read_bytes()
    for path in (source / name, tmp_path / "link.gguf"):
        with pytest.raises(ggufsmith.UsageError, match="one of the inputs"):
            ggufsmith.convert(source, path)
    assert (source / name).read_bytes() == before


def test_an_output_cannot_be_a_pipe_or_lie_under_a_file(tmp_path, earlier):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ggufsmith.UsageError, match="pipe"):
        ggufsmith.convert(tiny.checkpoint("llama"), tmp_path / "pipe")
    with pytest.raises(ggufsmith.OutputError, match="Choose a path"):
        ggufsmith.convert(tiny.checkpoint("llama"), earlier / "model.gguf")


def test_a_second_run_on_one_output_is_turned_away(tmp_path):
    source, path = tiny.checkpoint("llama"), tmp_path / "model.gguf"
    refusals = []

    def intrude(progress):
        with pytest.raises(ggufsmith.OutputError, match="Another run is writing") as raised:
            ggufsmith.convert(source, path, "f16")
        refusals.append(raised.value)

    ggufsmith.convert(source, path, "q8_0", progress=intrude)
    assert refusals
    assert path.read_bytes() == ggufsmith.convert(source, tmp_path / "alone.gguf", "q8_0").path.read_bytes()


@pytest.mark.parametrize("when", ["first", "last"])
def test_a_partial_file_that_is_deleted_is_never_published(when, earlier):
    def clean_up(progress):
        if progress.done == (0 if when == "first" else progress.total):
            earlier.with_name("model.gguf.partial").unlink(missing_ok=True)

    with pytest.raises(ggufsmith.OutputError, match=r"model\.gguf\.partial"):
        ggufsmith.convert(tiny.checkpoint("llama"), earlier, "q8_0", progress=clean_up)


def test_work_that_was_not_done_is_never_published(earlier, monkeypatch):
    monkeypatch.setattr(executor, "execute", lambda *arguments: None)
    with pytest.raises(ggufsmith.OutputError, match="Run the command again"):
        ggufsmith.convert(tiny.checkpoint("llama"), earlier, "q8_0")


def test_old_and_new_splits_never_stand_together(tmp_path, monkeypatch):
    source, path = tiny.checkpoint("llama"), tmp_path / "model.gguf"
    old = {
        f.path: f.path.read_bytes() for f in ggufsmith.convert(source, path, "f16", split_max_tensors=8).files
    }
    publish = atomic.publish

    def fail_on_the_first_split(temporary, final):
        assert not any(split.exists() and split.read_bytes() == data for split, data in old.items())
        if "00001-of" in final.name:
            raise OSError("the disk has gone")
        publish(temporary, final)

    monkeypatch.setattr(atomic, "publish", fail_on_the_first_split)
    with pytest.raises(ggufsmith.OutputError, match="the disk has gone"):
        ggufsmith.convert(source, path, "q8_0", split_max_tensors=8)
    assert {split: split.read_bytes() for split in tmp_path.glob("*.gguf")} == old


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outtype": "q4_km"}, "did you mean q4_k_m"),
        ({"outtype": "q8_0", "bigendian": True}, "f32 and f16 only"),
        ({"outtype": "f16", "bigendian": True, "target_bpw": 12}, "f32 and f16 only"),
        ({"threads": 0}, "--threads"),
        ({"split_max_size": "lots"}, "--split-max-size.*no size"),
        ({"max_memory": "1MB"}, "too little"),
        ({"target_size": "1GB", "target_bpw": 4}, "not both"),
        ({"calibration_tokens": 512}, "needs --calibration"),
    ],
)
def test_a_wrong_option_is_named(options, message, earlier):
    with pytest.raises(ggufsmith.UsageError, match=message):
        ggufsmith.convert(tiny.checkpoint("llama"), earlier, **options)


def test_wrong_settings_are_named_before_the_source_is_opened(tmp_path, monkeypatch):
    with pytest.raises(ggufsmith.UsageError, match="too little"):
        ggufsmith.convert(tmp_path, max_memory="1MB")
    with pytest.raises(ggufsmith.SourceError, match="--imatrix: there is no file"):
        ggufsmith.convert(tmp_path, imatrix=tmp_path / "imatrix.gguf")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ggufsmith.UnsupportedError, match="`ray` extra"):
        ggufsmith.convert(tmp_path, ray="local")
    monkeypatch.setenv("GGUFSMITH_SIMD", "mmx")
    with pytest.raises(ggufsmith.UsageError, match="GGUFSMITH_SIMD"):
        ggufsmith.convert(tmp_path)
