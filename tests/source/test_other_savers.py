"""Shards, pickles and formats as tools other than `save_pretrained` leave them."""

import json

import peft
import pytest
import torch

import ggufsmith
from ggufsmith.errors import SourceError, UnsupportedError
from support import tiny
from support.folders import (
    INDEX,
    WEIGHTS,
    assert_refused,
    change_weights,
    copied,
    gguf_bytes,
    set_weights,
    shard,
    weights_of,
)

NORM = "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    return copied(tiny.checkpoint("llama"), tmp_path)


def assert_as_clean(folder):
    notes = []
    assert gguf_bytes(folder, on_note=notes.append) == gguf_bytes(tiny.checkpoint("llama"))
    return " ".join(notes)


def save_bin(folder, tensors, name="pytorch_model.bin", **options):
    torch.save(tensors, folder / name, **options)


@pytest.mark.parametrize(
    "pattern",
    [
        "model-{:05}-of-{:06}.safetensors",
        "model.safetensors-{:05}-of-{:05}.safetensors",
        "model-{}.safetensors",
        "pytorch_model-{:05}-of-{:05}.bin",
    ],
)
def test_numbered_shards_need_no_index(pattern, folder, tmp_path):
    names = shard(folder, 3, save_bin if pattern.endswith(".bin") else set_weights, pattern)
    (folder / INDEX).unlink()
    assert_as_clean(folder)
    (folder / names[1]).unlink()
    assert_refused(folder, tmp_path, SourceError, f"{names[1]} is missing")


def test_shards_numbered_from_zero_beside_another_models_index(folder):
    for number, name in enumerate(shard(folder)):
        (folder / name).rename(folder / f"model-{number:05}-of-00002.safetensors")
    assert "is ignored" in assert_as_clean(folder)


def test_two_sets_of_shards_are_not_mixed(folder, tmp_path):
    set_weights(folder, weights_of(folder), "model-00001-of-00001.safetensors")
    shard(folder)
    (folder / INDEX).unlink()
    assert_refused(folder, tmp_path, SourceError, "sets of shards")


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_in_several_shards(offset, folder):
    norm, names = weights_of(folder)[NORM], shard(folder)
    meant = json.loads((folder / INDEX).read_text())["weight_map"][NORM]
    for name in set(names) - {meant}:
        change_weights(folder, {NORM: norm + offset}, name)
    assert (NORM in assert_as_clean(folder)) == bool(offset)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_tensors_with_python_attributes(options, folder):
    weights = weights_of(folder)
    weights[NORM] = torch.nn.Parameter(weights[NORM])
    for weight in weights.values():
        weight._is_hf_initialized = True
        weight.layout_notes = {
            "shape": weight.shape,
            "on": weight.device,
            "tags": {"a"},
            "mean": torch.ones(1),
        }
    (folder / WEIGHTS).unlink()
    save_bin(folder, weights, **options)
    assert_as_clean(folder)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5]}])
def test_a_peft_models_whole_state_is_to_be_merged(options, folder, tmp_path):
    adapted = peft.get_peft_model(tiny.load(folder), peft.LoraConfig(target_modules=["q_proj"], **options))
    state = {name: tensor.clone() for name, tensor in adapted.state_dict().items()}
    set_weights(folder, state)
    assert_refused(folder, tmp_path, SourceError, "merge_and_unload")
    if not options:
        set_weights(folder, {name: tensor for name, tensor in state.items() if "lora_" not in name})
        assert "PEFT's names" in assert_as_clean(folder)


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("consolidated.safetensors", b"", "Mistral"),
        ("flax_model.msgpack", b"", "Flax"),
        ("model.onnx", b"", "ONNX"),
        ("__0_0.distcp", b"", "distributed"),
        ("model.Q4_0.gguf", b"", "GGUF"),
        ("pytorch_model.bin", b"tjgg" + bytes(60), "GGML"),
        (WEIGHTS, b"GGUF" + bytes(60), "GGUF"),
    ],
)
def test_a_format_that_is_not_read_is_named_in_one_line(name, content, format, folder):
    (folder / WEIGHTS).unlink()
    (folder / name).write_bytes(content)
    with pytest.raises(UnsupportedError, match=format) as raised:
        ggufsmith.plan(folder)
    assert len(raised.value.problems) == 1
    assert "download" not in str(raised.value)
