"""Verify catches what is wrong with a file, and names it."""

import json
import shutil

import numpy as np
import pytest

import ggufsmith
from ggufsmith.cli.main import main
from ggufsmith.gguf_io.header import read_header
from support import damage, tiny
from support.converted import converted

EXPERTS = "blk.1.ffn_up_exps.weight"
T = "tokenizer.ggml."


def failed(result):
    return [check.name for check in result.checks if not check.ok]


@pytest.mark.parametrize("outtype", ["f32", "bf16", "q8_0", "q4_0", "q2_k", "iq4_xs", "tq2_0"])
def test_swapped_experts_are_named(tmp_path, outtype):
    path, source = converted("qwen3_moe", outtype, wide=True)
    result = ggufsmith.verify(
        damage.with_bytes_changed(path, tmp_path / "m", EXPERTS, damage.swap_experts), source
    )
    assert not result
    assert result.problems == (
        f"{EXPERTS}, expert 2: holds the source's expert 10",
        f"{EXPERTS}, expert 10: holds the source's expert 2",
    )
    assert [tensor.name for tensor in result.tensors if not tensor.ok] == [EXPERTS]


def test_swapped_experts_show_under_the_bound_for_error_feedback(tmp_path):
    path, source = converted("qwen3_moe", "q2_k", wide=True)
    marked = damage.rewritten(path, tmp_path / "marked", {"ggufsmith.rounding": "error-feedback"})
    assert ggufsmith.verify(marked, source).ok
    swapped = damage.with_bytes_changed(marked, tmp_path / "m", EXPERTS, damage.swap_experts)
    assert len(ggufsmith.verify(swapped, source).problems) == 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda block: block * 0,
        lambda block: block | 0xFF,
        lambda block: np.r_[block[:2], block[2:][::-1]],
        lambda block: np.r_[block[0], block[1] ^ 0x80, block[2:]],
        lambda block: np.r_[block[0], block[1] + 4, block[2:]],
        lambda block: np.r_[block[:9], block[9] ^ 0x08, block[10:]],
    ],
    ids=["zeros", "ones", "values reversed", "sign", "scale doubled", "one bit"],
)
# DBRX's down projection is transposed on its way, so it is compared in bands of columns.
@pytest.mark.parametrize(("family", "name"), [("qwen3_moe", EXPERTS), ("dbrx", "blk.0.ffn_down_exps.weight")])
def test_one_corrupted_q4_0_block_is_located(tmp_path, family, name, corrupt):
    def change(blocks):
        blocks[7, 45, 2] = corrupt(np.array(blocks[7, 45, 2]))

    path, source = converted(family, "q4_0")
    (problem,) = ggufsmith.verify(
        damage.with_bytes_changed(path, tmp_path / "m", name, change), source
    ).problems
    assert problem.startswith(
        f"{name}, expert 7: 1 block is off by more than q4_0 allows, from row 45, column 64"
    )


@pytest.mark.parametrize(
    ("outtype", "name", "place"),
    [
        ("f32", "blk.0.attn_norm.weight", (0, 0, 5, 2)),
        ("f16", "token_embd.weight", (0, 351, 127, 1)),
        ("q8align", f"{EXPERTS}.q8a_values", (11, 3, 70, 0)),
        ("q8align", f"{EXPERTS}.q8a_scales", (0, 0, 2, 2)),  # the second copy of a scale
    ],
)
def test_one_changed_number_is_caught(tmp_path, outtype, name, place):
    def change(blocks):
        blocks[place] ^= 0x40

    path, source = converted("qwen3_moe", outtype)
    (problem,) = ggufsmith.verify(
        damage.with_bytes_changed(path, tmp_path / "m", name, change), source
    ).problems
    assert problem.startswith(name.partition(".q8a")[0])


def test_a_matrix_that_is_slightly_too_large_is_caught(tmp_path):
    def enlarge(blocks):
        scales = np.array(blocks[4, ..., :2]).view(np.float16) * np.float16(1.1)
        blocks[4, ..., :2] = scales.view(np.uint8)

    path, source = converted("qwen3_moe", "q4_0")
    (problem,) = ggufsmith.verify(
        damage.with_bytes_changed(path, tmp_path / "m", EXPERTS, enlarge), source
    ).problems
    assert f"{EXPERTS}, expert 4" in problem


def swapped(items):
    return [*items[:40], items[41], items[40], *items[42:]]


@pytest.mark.parametrize(
    ("key", "value", "check", "message"),
    [
        (
            "qwen3moe.rope.freq_base",
            10000.0,
            "hyper-parameters",
            "freq_base is 10000.0, and the source implies",
        ),
        ("qwen3moe.rope.freq_base", None, "hyper-parameters", "freq_base is missing"),
        ("qwen3moe.rope.scaling.factor", 4.0, "hyper-parameters", "factor is 4.0"),
        ("qwen3moe.expert_used_count", 2, "hyper-parameters", "is 2, and the source implies 3"),
        ("qwen3moe.block_count", np.int64, "hyper-parameters", "has the type i64"),
        ("general.architecture", "llama", "architecture", "'llama'"),
        ("tokenizer.chat_template", None, "chat template", "is missing"),
        ("tokenizer.chat_template", lambda text: text[:-3], "chat template", "differs from character"),
        ("tokenizer.chat_template.extra", "x", "chat template", "not in the source"),
        (
            T + "eos_token_id",
            0,
            "special tokens",
            "'<|endoftext|>' (0), and the source's is '<|im_end|>' (2)",
        ),
        (T + "eot_token_id", 40, "special tokens", "will stop on"),
        (T + "bos_token_id", 9999, "special tokens", "no token's id"),
        (T + "tokens", swapped, "tokens", "tokens[40] is"),
        (T + "tokens", lambda tokens: tokens[:-1], "tokens", "has 351 items"),
        (T + "tokens", "text", "tokens", "no list of tokens"),
        (T + "merges", swapped, "tokens", "merges[40] is"),
        (T + "token_type", np.ones_like, "tokens", "token_type[0] is 1, not 3"),
        (T + "pre", "qwen2", "tokens", "pre-tokenizer is 'qwen2'"),
        (T + "pre", None, "tokens", "pre-tokenizer is 'default'"),
        (T + "add_bos_token", 0, "tokens", "has the type u32, not bool"),
        (T + "token_type", lambda kinds: kinds.astype(np.int64), "tokens", "has the type i64[], not i32[]"),
        (T + "add_bos_token", True, "tokens", "add_bos_token is True"),
    ],
)
def test_wrong_metadata_is_caught(tmp_path, key, value, check, message):
    path, source = converted("qwen3_moe", "q4_0")
    value = value(read_header(path).metadata[key]) if callable(value) else value
    result = ggufsmith.verify(damage.rewritten(path, tmp_path / "m", {key: value}), source)
    assert failed(result) == [check]
    assert message in result.problems[0]


def test_a_lost_second_stop_token_is_caught(tmp_path):
    source = shutil.copytree(tiny.checkpoint("llama"), tmp_path / "source")
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 1]}')
    (problem,) = ggufsmith.verify(converted("llama")[0], source).problems
    assert "will not stop on '<|im_start|>'" in problem


def test_missing_extra_and_misshapen_tensors_are_listed(tmp_path):
    path, source = converted("qwen3_moe", "q4_0")
    tensors = {EXPERTS: None, "extra.weight": EXPERTS, "blk.0.attn_k.weight": "blk.0.attn_q.weight"}
    result = ggufsmith.verify(damage.rewritten(path, tmp_path / "m", tensors=tensors), source)
    assert failed(result) == ["tensors"]
    assert [problem.split()[:3] for problem in result.problems] == [
        [EXPERTS, "is", "missing"],
        ["blk.0.attn_k.weight", "has", "the"],
        ["extra.weight", "is", "not"],
    ]


def test_a_model_whose_tensor_count_was_wiped_is_not_taken_for_a_vocabulary(tmp_path):
    path, source = converted("llama")
    content = path.read_bytes()
    (tmp_path / "m").write_bytes(content[:8] + bytes(8) + content[16:])
    (problem,) = ggufsmith.verify(tmp_path / "m", source).problems
    assert "lists no tensors" in problem


def test_the_command_exits_1_on_a_mismatch(tmp_path, capsys):
    path, source = converted("qwen3_moe", "q4_0")
    assert main(["verify", str(path), str(source)]) == 0
    assert "matches its source" in capsys.readouterr().out
    wrong = damage.with_bytes_changed(path, tmp_path / "m", EXPERTS, lambda blocks: blocks[0].fill(0xFF))
    assert main(["verify", str(wrong), str(source), "--verbose"]) == 1
    assert "FAILED" in capsys.readouterr().out
    assert main(["verify", str(wrong), str(source), "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["ok"] is False
    assert [tensor["name"] for tensor in report["tensors"] if not tensor["ok"]] == [EXPERTS]
