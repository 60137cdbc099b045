import gguf
import numpy as np
import pytest

import ggufsmith
from ggufsmith.archs import cuts
from ggufsmith.model import sharding
from support import llama, matching, tiny
from support.converted import converted
from support.moe_blocks import trace
from support.tiny_configs import HEADS, KV_HEADS

MAIN = ("dbrx", "qwen3_moe", "minimax_m2")
ROW_CUTS = ("attn_q", "attn_k", "attn_v", "attn_qkv", "ffn_gate_exps", "ffn_up_exps")
COLUMN_CUTS = ("attn_output", "ffn_down_exps")


def sharded(source, folder, type, **options):
    return [file.path for file in ggufsmith.convert(source, folder / "m.gguf", type, **options).files]


def tensors_of(path):
    """By gguf's reader: [..., rows, bytes] for block types, and q8align's planes as they are."""
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def joined(name, family, parts):
    """One tensor from its tensor-parallel parts, by the rules of the format."""
    role, tp = name.split(".")[-3 if ".q8a_" in name else -2], len(parts)
    spans_heads = family == "minimax_m2" and role in ("attn_q_norm", "attn_k_norm")
    if role not in ROW_CUTS + COLUMN_CUTS and not spans_heads:
        assert all(np.array_equal(part, parts[0]) for part in parts)
        return parts[0]
    if role == "attn_qkv":
        queries = HEADS // tp
        head = len(parts[0]) // (queries + 2 * max(1, KV_HEADS // tp))
        split = [[part[: queries * head], *np.split(part[queries * head :], 2)] for part in parts]
        letters = zip("qkv", zip(*split, strict=True), strict=True)
        return np.concatenate([joined(f"attn_{letter}.weight", family, each) for letter, each in letters])
    if role in ("attn_k", "attn_v", "attn_k_norm"):
        copies = max(1, tp // KV_HEADS)
        assert all(np.array_equal(part, parts[rank - rank % copies]) for rank, part in enumerate(parts))
        parts = parts[::copies]
    if ".q8a_" in name and role in COLUMN_CUTS:
        pairs = np.concatenate([part.reshape(len(part), part.shape[1] // 2, -1) for part in parts], -1)
        return pairs.reshape(*parts[0].shape[:2], -1)
    return np.concatenate(parts, -2 if role in ROW_CUTS else -1)


@pytest.mark.parametrize(
    ("type", "tp", "ep"), [("f16", 8, 1), ("q8_0", 1, 4), ("q4_0", 2, 1), ("q8align", 2, 3)]
)
@pytest.mark.parametrize("family", MAIN)
def test_ranks_reassemble_and_their_outputs_add_up(tmp_path, family, type, tp, ep):
    whole, source = converted(family, type)
    paths = sharded(source, tmp_path, type, tp=tp, ep=ep)
    ranks, expected = [tensors_of(path) for path in paths], tensors_of(whole)
    assert len(ranks) == tp * ep and all(rank.keys() == expected.keys() for rank in ranks)
    for name, data in expected.items():
        hands = [
            joined(name, family, [rank[name] for rank in ranks[first : first + tp]])
            for first in range(0, tp * ep, tp)
        ]
        for found in [np.concatenate(hands)] if "_exps" in name else hands:
            assert np.array_equal(found, data), name

    block, engines = trace(family), [ggufsmith.load_engine(path, threads=1) for path in paths]
    assert [engine.rank for engine in engines] == [
        ggufsmith.Rank(tp, ep, t, e) for e in range(ep) for t in range(tp)
    ]
    for call in {"router_logits": block.logits}, {"expert_ids": block.ids, "expert_weights": block.weights}:
        total = ggufsmith.load_engine(whole).forward(1, block.hidden, **call)
        parts = [engine.forward(1, block.hidden, **call) for engine in engines]
        assert np.abs(sum(parts) - total).max() < 2e-6 * np.abs(total).max()


def test_fused_gate_and_up_are_each_cut(tmp_path):
    whole, source = converted("deepseek_v3", "q8align")
    paths = sharded(source, tmp_path, "q8align", tp=2, ep=2, fuse_gate_up_exps=True)
    block = trace("deepseek_v3")
    total, *parts = (
        ggufsmith.load_engine(path).forward(1, block.hidden, block.logits) for path in (whole, *paths)
    )
    assert np.abs(sum(parts) - total).max() < 2e-6 * np.abs(total).max()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [*((family, {"ep": 2}) for family in MAIN), *((family, {"tp": 2}) for family in tiny.FAMILIES)],
)
def test_llama_cpp_refuses_a_rank(tmp_path, family, sizes):
    path = sharded(tiny.checkpoint(family), tmp_path, "f32", **sizes)[0]
    if matching.declaration(family).newer_build:
        assert not llama.loads(path, newer=True)
    else:
        done = llama.run("llama-simple", "-m", path, "-n", 1, "a")
        assert done.returncode != 0 and "wrong shape" in done.stderr


def test_version_1_is_pinned(tmp_path):
    paths = sharded(tiny.checkpoint("qwen3_moe"), tmp_path, "f16", tp=2, ep=3)
    assert [path.name for path in paths[2:4]] == ["m-tp0of2-ep1of3.gguf", "m-tp1of2-ep1of3.gguf"]
    fields = gguf.GGUFReader(paths[4]).fields
    found = {key: field for key, field in fields.items() if key.startswith("ggufsmith.")}
    assert {key: field.contents() for key, field in found.items()} == {
        "ggufsmith.shard.version": 1,
        "ggufsmith.shard.tp_size": 2,
        "ggufsmith.shard.ep_size": 3,
        "ggufsmith.shard.tp_rank": 0,
        "ggufsmith.shard.ep_rank": 2,
    }
    assert {field.types[0] for field in found.values()} == {gguf.GGUFValueType.UINT32}
    assert fields["qwen3moe.expert_count"].contents() == 12
    with pytest.raises(ggufsmith.UnsupportedError, match="one rank's share"):
        ggufsmith.load_engine(paths[0]).attach(tiny.model("qwen3_moe"))


@pytest.mark.parametrize(
    ("family", "type", "sizes", "message"),
    [
        ("qwen3_moe", "f16", {"tp": 3}, "8 heads do not divide among 3 ranks.*Use --tp 1, 2, 4 or 8"),
        ("qwen3_moe", "f16", {"tp": 16}, "8 heads do not divide"),
        ("qwen3_moe", "q8_0", {"tp": 4}, "48 columns are not whole q8_0 blocks.*Use --tp 1 or 2"),
        ("dbrx", "q8align", {"tp": 4}, "48 columns are not whole q8align blocks"),
        ("minimax_m2", "f16", {"ep": 8}, "12 experts do not divide.*Use --ep 1, 2, 3, 4, 6 or 12"),
        ("minimax_m2", "f16", {"tp": 5, "ep": 5}, "(?s)--tp 5 is impossible.*--ep 5 is impossible"),
        ("llama", "f16", {"ep": 2}, "no routed experts"),
        ("llama", "f16", {"tp": 0}, "--tp"),
    ],
)
def test_impossible_cuts_are_refused_before_any_file_is_written(tmp_path, family, type, sizes, message):
    with pytest.raises(ggufsmith.UsageError, match=message):
        sharded(tiny.checkpoint(family), tmp_path, type, **sizes)
    assert not list(tmp_path.iterdir())


def test_1536_columns_over_8_ranks_suit_narrow_blocks_only():
    cut = cuts.by_columns(cuts.channels(1536))
    assert sharding.tp_fault(cut, "q4_0", 8) is None
    [problem] = sharding.cut_problems({"down": (64, 1536)}, {"down": cut}, {"down": "q4_k"}, 8, 1)
    assert "192 columns" in problem and "Use --tp 1, 2, 3 or 6, or choose a type" in problem
