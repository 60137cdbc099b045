"""Folders as people have them give the same file as a clean one."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import ggufsmith
from support import tiny
from support.converted import converted
from support.folders import (
    INDEX,
    WEIGHTS,
    Bytes,
    banded,
    change_json,
    copied,
    gguf_bytes,
    set_weights,
    shard,
    weights_of,
)
from support.opening import open_checkpoint

FAMILY = "qwen3_moe"


def resaved(encoding, newline="\n"):
    def change(folder):
        shard(folder)
        for path in folder.glob("*.json"):
            text = json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False)
            path.write_bytes(text.replace("\n", newline).encode(encoding))
        template = folder / "chat_template.jinja"
        template.write_bytes(template.read_text("utf-8").replace("\n", newline).encode(encoding))

    return change


def in_a_code_page(folder):
    config = json.loads((folder / "config.json").read_bytes()) | {"_name_or_path": r"C:\Users\José\model"}
    (folder / "config.json").write_text(json.dumps(config, ensure_ascii=False), "cp1252")


def renamed(rename):
    return lambda folder: set_weights(
        folder, {rename(key): value for key, value in weights_of(folder).items()}
    )


def wrong_weights(folder):
    return {key: value + 1 for key, value in weights_of(folder).items()}


def save_bin(folder, tensors, name="pytorch_model.bin", **options):
    torch.save(tensors, folder / name, **options)


def as_bin(arrange=lambda tensors: tensors, **options):
    def change(folder):
        save_bin(folder, arrange(weights_of(folder)), **options)
        (folder / WEIGHTS).unlink()

    return change


def transposed_in_memory(tensors):
    return {key: value.T.contiguous().T if value.ndim == 2 else value for key, value in tensors.items()}


def every_other_element(tensors):
    return {key: torch.stack([value, -value], -1)[..., 0] for key, value in tensors.items()}


def in_one_storage(tensors):
    flat = torch.cat([value.flatten() for value in tensors.values()])
    parts = flat.split([value.numel() for value in tensors.values()])
    return {key: part.view(value.shape) for (key, value), part in zip(tensors.items(), parts, strict=True)}


def with_leftovers(folder):
    wrong = wrong_weights(folder)
    for name in ("consolidated.safetensors", "model-00001-of-00009.safetensors", "model.fp16.safetensors"):
        set_weights(folder, wrong, name)
    save_bin(folder, wrong)
    shard(folder)
    (folder / "training_args.bin").write_bytes(pickle.dumps(Path))
    for name in ("optimizer.pt", "trainer_state.json", "._model.safetensors", "adapter_model.safetensors"):
        (folder / name).write_bytes(b"\0\5\26\7")
    (folder / "checkpoint-500").mkdir()
    set_weights(folder / "checkpoint-500", wrong)


def with_stale_shards(folder):
    right = weights_of(folder)
    set_weights(folder, wrong_weights(folder))
    shard(folder)
    set_weights(folder, right)


def named_by_the_config(folder):
    set_weights(folder, weights_of(folder), "best.safetensors")
    set_weights(folder, wrong_weights(folder))
    change_json(folder / "config.json", transformers_weights="best.safetensors")


def as_links(folder):
    blobs = folder.parent / "blobs"
    blobs.mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")


def read_only(folder):
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)


def moved_to(parent):
    def change(folder):
        (folder.parent / parent).mkdir()
        return shutil.move(folder, folder.parent / parent)

    return change


def in_shards(folder):
    shard(folder)


def in_pickled_shards(folder):
    shard(folder, 3, save_bin, "pytorch_model-{:05}-of-{:05}.bin", "pytorch_model.bin.index.json")


def in_a_subfolder(folder):
    (folder / "weights").mkdir()
    shard(folder, pattern="weights/{}-{}.safetensors")


# Each changes the folder, and may return what to give as the source.
ORDINARY = {
    "shards": in_shards,
    "shards in a subfolder": in_a_subfolder,
    "utf-8 with a mark and CRLF": resaved("utf-8-sig", "\r\n"),
    "utf-16 from PowerShell": resaved("utf-16", "\r\n"),
    "utf-16 without a mark": resaved("utf-16-be"),
    "utf-32": resaved("utf-32"),
    "a config in Windows' code page": in_a_code_page,
    "spaces and accents": moved_to("mes modèles [été]"),
    "trailing slash": lambda folder: f"{folder}{os.sep}",
    "relative path": lambda folder: os.path.relpath(folder),
    "the weights' file": lambda folder: folder / WEIGHTS,
    "the config's file": lambda folder: folder / "config.json",
    "read-only": read_only,
    "links": as_links,
    "leftovers": with_leftovers,
    "stale shards": with_stale_shards,
    "transformers_weights": named_by_the_config,
    "torch.compile": renamed("_orig_mod.{}".format),
    "data parallel and compiled": renamed("module._orig_mod.{}".format),
    "left by PEFT": renamed("base_model.model.{}".format),
    "FSDP and checkpointing": renamed(
        lambda key: "_fsdp_wrapped_module." + key.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")
    ),
    "f64": lambda folder: set_weights(folder, {k: v.double() for k, v in weights_of(folder).items()}),
    "bin": as_bin(),
    "bin in shards": in_pickled_shards,
    "bin before torch 1.6": as_bin(_use_new_zipfile_serialization=False),
    "bin with protocol 4": as_bin(pickle_protocol=4),
    "bin of parameters": as_bin(lambda tensors: {k: torch.nn.Parameter(v) for k, v in tensors.items()}),
    "bin, transposed": as_bin(transposed_in_memory),
    "bin, strided": as_bin(every_other_element),
    "bin, one storage": as_bin(in_one_storage),
    "old bin, one storage": as_bin(in_one_storage, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_gives_the_same_file_as_a_clean_folder(case, tmp_path):
    clean, original = converted(FAMILY)
    folder = copied(original, tmp_path)
    source = ORDINARY[case](folder) or folder
    assert gguf_bytes(source) == Bytes(clean.read_bytes())


@pytest.mark.parametrize("change", [with_leftovers, with_stale_shards, named_by_the_config])
def test_transformers_takes_the_same_weights(change, tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    change(folder)
    ours = open_checkpoint(folder).tensors["model.norm.weight"]
    assert banded(ours).tolist() == tiny.load(folder).model.norm.weight.tolist()


def test_a_models_own_state_dict_with_a_tied_head_is_read_without_torch(tmp_path):
    original = tiny.checkpoint("llama", dtype="bf16", tie_word_embeddings=True)
    folder = copied(original, tmp_path)
    save_bin(folder, tiny.model("llama", tie_word_embeddings=True).bfloat16().state_dict())
    (folder / WEIGHTS).unlink()
    script = "import sys, ggufsmith; ggufsmith.convert(*sys.argv[1:]); assert 'torch' not in sys.modules"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(
        [sys.executable, "-c", script, folder, tmp_path / "out.gguf"], check=True, env=ascii_locale
    )
    assert Bytes((tmp_path / "out.gguf").read_bytes()) == gguf_bytes(original, "bf16")


def test_more_shards_than_may_be_open(tmp_path):
    original = tiny.checkpoint(FAMILY, num_hidden_layers=5)
    folder = copied(original, tmp_path)
    assert len(shard(folder, 200)) == 200
    tensors = open_checkpoint(folder).tensors
    expected = weights_of(original)
    assert all(torch.equal(torch.from_numpy(banded(tensors[key])), expected[key]) for key in expected)
    assert len([file for file in psutil.Process().open_files() if str(tmp_path) in file.path]) <= 64


def test_a_snapshot_in_the_cache_is_named_after_its_repository(tmp_path):
    snapshot = tmp_path / "models--owner--Tiny-Model" / "snapshots" / ("0123456789" * 4)
    shutil.copytree(tiny.checkpoint(FAMILY), snapshot)
    checkpoint = open_checkpoint(snapshot)
    assert (checkpoint.name, checkpoint.hub_id) == ("Tiny-Model", "owner/Tiny-Model")


@pytest.mark.parametrize(("dtype", "chosen"), [("bf16", "bf16"), ("f16", "f16"), ("f32", "f16")])
def test_auto_follows_the_tensors_and_not_the_config(dtype, chosen, tmp_path):
    folder = copied(tiny.checkpoint("llama", dtype=dtype), tmp_path)
    change_json(folder / "config.json", dtype="float16" if chosen == "bf16" else "bfloat16")
    assert open_checkpoint(folder).float_type == chosen


def test_identity_follows_the_source_and_not_what_lies_beside_it(tmp_path):
    folder = copied(tiny.checkpoint("llama"), tmp_path)
    identities = [open_checkpoint(folder).identity]
    ggufsmith.convert(folder)
    (folder / "convert.log").write_text("started")
    assert open_checkpoint(folder).identity == identities[0]
    for name in (WEIGHTS, "tokenizer.json", "chat_template.jinja"):
        os.utime(folder / name, (1, 1))
        identities.append(open_checkpoint(folder).identity)
    assert len(set(identities)) == 4


def test_the_vocabulary_alone_needs_no_weights(tmp_path):
    folder = copied(tiny.checkpoint(FAMILY), tmp_path)
    (folder / WEIGHTS).unlink()
    (folder / INDEX).write_text("{")
    assert gguf_bytes(folder, vocab_only=True) == gguf_bytes(tiny.checkpoint(FAMILY), vocab_only=True)
