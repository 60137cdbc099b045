"""Broken input is refused by name, and an earlier output survives."""

import json
import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ggufsmith.errors import GgufsmithError, SourceError, UnsupportedError, UsageError, WeightError
from ggufsmith.source.local import LocalFile
from ggufsmith.source.torch_file import read_torch_file
from support import tiny
from support.folders import (
    INDEX,
    WEIGHTS,
    assert_refused,
    banded,
    change_json,
    change_weights,
    copied,
    shard,
    weights_of,
)
from support.opening import open_checkpoint

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
SECOND = "model-00002-of-00003.safetensors"
BIN = "pytorch_model.bin"
NORM = "model.norm.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"


def steps(*changes):
    return lambda folder: [change(folder) for change in changes]


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def edited(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def removed(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def with_entry(**changes):
    def edit(content):
        length = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + length])
        header[NORM] |= changes
        return framed(json.dumps(header).encode()) + content[8 + length :]

    return edited(WEIGHTS, edit)


def framed(header):
    return len(header).to_bytes(8, "little") + header


def index_pointing_at(target):
    return steps(shard, lambda folder: change_json(folder / INDEX, weight_map={NORM: target}))


def with_config(**changes):
    return lambda folder: change_json(folder / "config.json", **changes)


def with_tensor(name, make):
    return lambda folder: change_weights(folder, {name: make(weights_of(folder).get(name))})


def pickled(make=lambda tensors: tensors, **options):
    return steps(
        lambda folder: torch.save(make(weights_of(folder)), folder / BIN, **options), removed(WEIGHTS)
    )


def without_layer(folder):
    change_weights(folder, dict.fromkeys(key for key in weights_of(folder) if ".layers.1." in key))


def with_a_repeat(folder):
    norm = weights_of(folder)[NORM]
    for number, name in enumerate(shard(folder)):
        change_weights(folder, {NORM: norm + number}, name)
    (folder / INDEX).unlink()


def compressed(folder):
    with zipfile.ZipFile(folder / BIN) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(folder / BIN, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def dangling(folder):
    (folder / "config.json").unlink()
    (folder / "config.json").symlink_to("../blobs/gone")


ADAPTER = written("adapter_config.json", b'{"base_model_name_or_path": "owner/base"}')

DAMAGED = {
    "truncated": (edited(WEIGHTS, lambda content: content[:-1000]), WEIGHTS, "truncated", "download"),
    "truncated header": (edited(WEIGHTS, lambda content: content[:100]), WEIGHTS, "truncated"),
    "empty": (written(WEIGHTS, b""), WEIGHTS, "truncated"),
    "trailing bytes": (edited(WEIGHTS, lambda content: content + b"\0"), WEIGHTS, "too long"),
    "truncated shard": (steps(shard, edited(SECOND, lambda content: content[:-1])), SECOND, "truncated"),
    "two missing shards": (
        steps(shard, removed(SECOND, "model-00003-of-00003.safetensors")),
        "00002-of-00003.safetensors is missing",
        "00003-of-00003.safetensors is missing",
    ),
    "missing index and shard": (steps(shard, removed(INDEX, SECOND)), f"{SECOND} is missing"),
    "no weights": (removed(WEIGHTS), "no weights"),
    "pointer": (written(WEIGHTS, POINTER), WEIGHTS, "git lfs pull"),
    "pointer for a bin": (steps(pickled(), written(BIN, POINTER)), BIN, "git lfs pull"),
    "pointer for a tokenizer": (written("tokenizer.json", POINTER), "tokenizer.json", "git lfs pull"),
    "a web page": (written(WEIGHTS, b"<!DOCTYPE html><title>403</title>"), "not a safetensors", "DOCTYPE"),
    "absurd header length": (edited(WEIGHTS, lambda content: b"\xff" * 8 + content[8:]), "limit"),
    "header is no JSON": (written(WEIGHTS, framed(b"{oops}")), WEIGHTS, "not valid JSON"),
    "header is a list": (written(WEIGHTS, framed(b"[1, 2]")), WEIGHTS, "not a JSON object"),
    "header nests deeply": (written(WEIGHTS, framed(b"[" * 200_000)), WEIGHTS, "nested"),
    "shape against size": (with_entry(shape=[64]), NORM, "needs 256"),
    "negative shape": (with_entry(shape=[-128, -1]), NORM, "impossible shape"),
    "absurd shape": (with_entry(shape=[2**62, 2**62]), NORM, "impossible shape"),
    "overlap": (with_entry(data_offsets=[0, 512]), "overlaps"),
    "offsets reversed": (with_entry(data_offsets=[512, 0]), NORM, "data_offsets"),
    "offsets missing": (with_entry(data_offsets=None), NORM, "data_offsets"),
    "tensor in two shards": (with_a_repeat, NORM, "repeats"),
    "with and without a prefix": (with_tensor(f"module.{NORM}", lambda _: torch.ones(128)), NORM, "twice"),
    "index leads up": (index_pointing_at("../model.safetensors"), INDEX, "outside"),
    "index leads up on Windows": (index_pointing_at("..\\model.safetensors"), INDEX, "outside"),
    "index is absolute": (index_pointing_at("/data/model.safetensors"), INDEX, "outside"),
    "index has a number": (index_pointing_at(3), INDEX, "file name"),
    "index has no map": (steps(shard, written(INDEX, b"{}")), INDEX, "weight_map"),
    "config leads up": (with_config(transformers_weights="../other.safetensors"), "outside"),
    "no config": (removed("config.json"), "no config.json"),
    "config is a dead link": (dangling, "config.json", "link"),
    "config has a trailing comma": (written("config.json", b'{"a": 1,}'), "config.json", "line 1"),
    "config is a list": (written("config.json", b"[]"), "config.json", "JSON object"),
    "tokenizer is not Unicode": (
        written("tokenizer_config.json", '{"eos_token": "é"}'.encode("cp1252")),
        "tokenizer_config.json",
        "UTF-8",
    ),
    "config nests deeply": (
        written("config.json", b'{"a":' * 99 + b"1" + b"}" * 99),
        "config.json",
        "64 levels",
    ),
    "config disagrees": (with_config(hidden_size=256), "256", "128"),
    "a billion layers": (with_config(num_hidden_layers=10**9), "num_hidden_layers"),
    "missing expert": (with_tensor(EXPERT, lambda _: None), "experts.10.up_proj"),
    "missing layer": (without_layer, "layers.1 is missing"),
    "wrong shape": (with_tensor(QUERY, lambda tensor: tensor[:-32]), QUERY),
    "unknown tensor": (with_tensor("model.extra.weight", lambda _: torch.ones(4)), "model.extra.weight"),
    "integers": (with_tensor(QUERY, lambda tensor: tensor.to(torch.int8)), QUERY, "quantization_config"),
    "FP8 with no scale": (with_tensor(QUERY, lambda tensor: tensor.to(torch.float8_e4m3fn)), QUERY, "scale"),
    "no tokenizer": (removed("tokenizer.json", "tokenizer_config.json"), "tokenizer"),
    "adapter with no base": (steps(removed(WEIGHTS, "config.json"), ADAPTER), "owner/base --lora"),
    "adapter with only a config": (steps(removed(WEIGHTS), ADAPTER), "owner/base --lora"),
    "truncated bin": (steps(pickled(), edited(BIN, lambda content: content[:-500])), BIN, "truncated"),
    "truncated old bin": (
        steps(pickled(_use_new_zipfile_serialization=False), edited(BIN, lambda content: content[:-500])),
        BIN,
        "truncated",
    ),
    "bin of a training state": (pickled(lambda tensors: {"model": tensors, "step": 5}), BIN, "state dict"),
}
UNSUPPORTED = {
    "unknown element type": (with_entry(dtype="C64"), NORM, "C64"),
    "unknown method": (with_config(quantization_config={"quant_method": "aqlm"}), "aqlm", "gptq"),
    "unknown architecture": (
        with_config(architectures=["Qwen3MoXForCausalLM"], model_type="qwen3moe_x"),
        "Qwen3MoeForCausalLM",
    ),
    "compressed bin": (steps(pickled(), compressed), BIN, "compressed"),
}
NOT_FINITE = {
    "NaN": (with_tensor(EXPERT, lambda tensor: tensor.index_fill(0, torch.tensor(5), torch.nan)), EXPERT),
    "infinity": (with_tensor(NORM, lambda tensor: tensor / 0), NORM),
}
CASES = {
    name: (error, *case)
    for error, table in ((SourceError, DAMAGED), (UnsupportedError, UNSUPPORTED), (WeightError, NOT_FINITE))
    for name, case in table.items()
}


@pytest.mark.parametrize("case", CASES)
def test_is_refused(case, tmp_path):
    error, change, *words = CASES[case]
    folder = copied(tiny.checkpoint("qwen3_moe"), tmp_path)
    change(folder)
    assert_refused(folder, tmp_path, error, *words)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: path.write_bytes(pickle.dumps(state, protocol=0)),
        lambda state, path: path.write_bytes(pickle.dumps(state, protocol=5)),
    ],
    ids=["zip", "old form", "protocol 0", "protocol 5"],
)
def test_a_pickles_code_is_not_run(save, tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    (folder / WEIGHTS).unlink()
    save(MakesAFolder(tmp_path / "ran"), folder / BIN)
    assert_refused(folder, tmp_path, SourceError, BIN, "would run code", "mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_with_changed_bytes_raises_only_our_errors(zipped, tmp_path):
    path = tmp_path / BIN
    torch.save({"a": torch.ones(2, 3).T, "b": torch.ones(2)}, path, _use_new_zipfile_serialization=zipped)
    whole = path.read_bytes()

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, len(whole) - 1), st.integers(0, 255), min_size=1, max_size=3))
    def check(changes):
        path.write_bytes(bytes(changes.get(place, byte) for place, byte in enumerate(whole)))
        try:
            tensors = read_torch_file(LocalFile(path))
        except GgufsmithError as error:
            assert BIN in str(error)
        else:
            assert all(
                span.offset + span.length <= len(whole) for t in tensors.values() for span in t.spans(0, 1)
            )

    check()


def test_paths_that_are_not_a_checkpoint(tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    with pytest.raises(SourceError, match=r"no folder .*tiny-lama \(did you mean .*tiny-llama\?\)"):
        open_checkpoint(tmp_path / "tiny-lama")
    with pytest.raises(SourceError, match=r"no config\.json; did you mean .*tiny-llama"):
        open_checkpoint(tmp_path)
    (tmp_path / "made.gguf").write_bytes(b"GGUF")
    with pytest.raises(SourceError, match="ggufsmith quantize"):
        open_checkpoint(tmp_path / "made.gguf")
    with pytest.raises(UsageError, match="only to a hub id"):
        open_checkpoint(folder, revision="v1")


def test_a_file_that_changes_after_planning_is_not_read(tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    sent_to_a_worker = pickle.dumps(open_checkpoint(folder).tensors[NORM])
    change_weights(folder, {QUERY: None})
    with pytest.raises(SourceError, match="changed while it was in use"):
        banded(pickle.loads(sent_to_a_worker))


def test_a_file_that_is_overwritten_while_open_is_not_read(tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    tensor = open_checkpoint(folder).tensors[NORM]
    banded(tensor)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    with pytest.raises(SourceError, match="changed while it was in use"):
        banded(tensor)
