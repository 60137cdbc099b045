import json

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import ggufsmith
from ggufsmith.cli.main import main
from support import damage, llama, tiny
from support.converted import converted, tensors_in

FIRST_FAMILIES = ("dbrx", "qwen3_moe", "minimax_m2", "granitemoe", "llama")
IDS = range(3, 100)


def assert_same_bits(restored, source):
    ours, theirs = tensors_in(restored), tensors_in(source)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("family", FIRST_FAMILIES)
def test_there_and_back_is_bit_for_bit(tmp_path, family, dtype):
    path, source = converted(family, dtype, dtype=dtype)
    result = ggufsmith.restore(path, tmp_path / "back", max_shard_size="1MB")
    assert result.dtype == dtype
    assert result.size == sum(file.stat().st_size for file in result.folder.iterdir())
    assert_same_bits(result.folder, source)
    restored, original = (tiny.reference_logits(tiny.load(folder), IDS) for folder in (result.folder, source))
    assert np.array_equal(restored, original)
    assert ggufsmith.verify(path, result.folder).problems == ()


def test_the_tokenizer_and_its_template_come_back(tmp_path):
    ggufsmith.restore(converted("llama")[0], tmp_path)
    restored, original = AutoTokenizer.from_pretrained(tmp_path), tiny.tokenizer()
    chat = [{"role": "user", "content": llama.TEXT}]
    assert restored.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]
    assert json.loads((tmp_path / "config.json").read_text())["eos_token_id"] == restored.eos_token_id == 2


@pytest.mark.parametrize(
    "options", [{"split_max_tensors": 5}, {"bigendian": True}, {"fuse_gate_up_exps": True}], ids=str
)
def test_the_files_form_does_not_matter(tmp_path, options):
    source = tiny.checkpoint("deepseek_v3")
    path = ggufsmith.convert(source, tmp_path / "m.gguf", "f32", **options).files[0].path
    assert_same_bits(ggufsmith.restore(path, tmp_path / "back").folder, source)


def test_a_file_of_llama_quantizes_gives_ggufs_values_and_says_so(tmp_path):
    assert (
        llama.run(
            "llama-quantize", converted("qwen3_moe", wide=True)[0], tmp_path / "q.gguf", "Q3_K_M", 1
        ).returncode
        == 0
    )
    result = ggufsmith.restore(tmp_path / "q.gguf", tmp_path / "back", dtype="f32")
    assert "not the original weights" in result.notes[0]
    (stack,) = (
        t for t in gguf.GGUFReader(tmp_path / "q.gguf").tensors if t.name == "blk.1.ffn_up_exps.weight"
    )
    restored = tensors_in(result.folder)["model.layers.1.mlp.experts.10.up_proj.weight"]
    assert np.array_equal(restored, gguf.dequantize(stack.data, stack.tensor_type)[10])


def test_norms_and_routers_are_not_rounded_with_the_matrices(tmp_path):
    path, source = converted("minimax_m2", "q8_0")
    restored, original = tensors_in(ggufsmith.restore(path, tmp_path / "back").folder), tensors_in(source)
    for name, tensor in restored.items():
        if tensor.ndim == 1 or name.endswith(".gate.weight"):
            assert torch.equal(tensor, original[name])
        else:
            assert tensor.dtype == torch.bfloat16


def test_what_is_lost_is_reported(tmp_path, capsys):
    odd = {"llama.strange_key": 3, "tokenizer.ggml.model": "rwkv"}
    path = damage.rewritten(converted("llama")[0], tmp_path / "m.gguf", odd)
    assert main(["restore", str(path), str(tmp_path / "back")]) == 0
    warnings = capsys.readouterr().err
    assert "llama.strange_key" in warnings
    assert "rwkv" in warnings


@pytest.mark.parametrize("occupant", ["back", "back/notes.txt", "back/.hidden"])
def test_a_users_files_are_never_replaced(tmp_path, occupant):
    (tmp_path / occupant).parent.mkdir(exist_ok=True)
    (tmp_path / occupant).write_text("mine")
    with pytest.raises(ggufsmith.UsageError, match="a new or an empty folder"):
        ggufsmith.restore(converted("llama")[0], tmp_path / "back")
    assert (tmp_path / occupant).read_text() == "mine"


def test_files_that_appear_meanwhile_are_not_replaced(tmp_path):
    with pytest.raises(ggufsmith.UsageError, match="not empty"):
        ggufsmith.restore(
            converted("llama")[0], tmp_path, progress=lambda _: (tmp_path / "config.json").touch()
        )
    assert [(path.name, path.stat().st_size) for path in tmp_path.iterdir()] == [("config.json", 0)]


@pytest.mark.parametrize("existing", [False, True])
def test_a_failure_leaves_nothing(tmp_path, existing):
    name = "blk.1.ffn_down.weight"
    path = damage.with_bytes_changed(
        converted("llama")[0], tmp_path / "m.gguf", name, lambda raw: raw[0, 3].fill(255)
    )
    if existing:
        (tmp_path / "back").mkdir()
    with pytest.raises(ggufsmith.WeightError, match=f"{name}.*NaN"):
        ggufsmith.restore(path, tmp_path / "back", max_shard_size="100kB")
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["back"] * existing + ["m.gguf"]


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, None, "mamba"),
        ({"llama.block_count": 10**9}, None, "m.gguf"),
        ({"llama.embedding_length": "wide"}, None, "m.gguf"),
        (None, {"blk.1.attn_q.weight": None}, "blk.1.attn_q.weight is missing"),
    ],
)
def test_a_file_that_is_no_known_model_is_refused(tmp_path, metadata, tensors, message):
    path = damage.rewritten(converted("llama")[0], tmp_path / "m.gguf", metadata, tensors)
    with pytest.raises(ggufsmith.GgufsmithError, match=message):
        ggufsmith.restore(path, tmp_path / "back")
    assert not (tmp_path / "back").exists()
