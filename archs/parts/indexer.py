"""The indexer of DeepSeek's sparse attention, which picks the tokens that a layer attends to."""

from collections.abc import Iterator
from typing import Any, Protocol

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.parts.fields import Decoder
from ggufsmith.archs.parts.layer_kinds import LayerKinds
from ggufsmith.archs.settings import Field, Rule, Setting


class Indexed(Decoder, Protocol):
    """What `indexer_fields` adds."""

    q_rank: int
    index_heads: int
    index_dim: int
    index_top: int


def _by_period(h: Any) -> Iterator[str]:
    for layer in range(h.layers):
        yield "shared" if max(layer - h.index_offset + 1, 0) % max(h.index_period, 1) else "full"


def _kind_in(file: FileFacts, layer: int) -> str:
    has_own = f"blk.{layer}.indexer.attn_k.weight" in file.shapes
    return "shared" if f"blk.{layer}.attn_q_a.weight" in file.shapes and not has_own else "full"


def _nothing_to_share(h: Any) -> str | None:
    return "indexer_types starts with a layer that shares an indexer" if h.indexers[0] == "shared" else None


def indexer_fields(*, q_rank: int, heads: int, top: int = 2048, sharing: bool = False) -> tuple[Setting, ...]:
    """With `sharing`, `h.indexers` says whether a layer's is "full", or "shared" with the layer before."""
    sizes = (
        Field("q_rank", "q_lora_rank", kinds.size, q_rank, gguf="attention.q_lora_rank"),
        Field("index_heads", "index_n_heads", kinds.head_size, heads, gguf="attention.indexer.head_count"),
        Field("index_dim", "index_head_dim", kinds.head_size, 128, gguf="attention.indexer.key_length"),
        Field("index_top", "index_topk", kinds.length, top, gguf="attention.indexer.top_k"),
    )
    pattern = (
        Field("index_period", "index_topk_freq", kinds.layer_index, 1, null=1),
        Field("index_offset", "index_skip_topk_offset", kinds.layer_index, 2, null=2),
        LayerKinds(
            "indexers",
            ("indexer_types", "index_topk_pattern"),
            {"F": "full", "S": "shared"},
            _by_period,
            _kind_in,
        ),
        Rule("first indexer", _nothing_to_share),
    )
    return (*sizes, *pattern) if sharing else sizes


def indexer(h: Indexed, b: Block) -> None:
    b = b.within("self_attn.indexer")
    b["indexer.attn_q_b"] = b.take("wq_b.weight", h.index_heads * h.index_dim, h.q_rank)
    b["indexer.attn_k"] = b.take("wk.weight", h.index_dim, h.hidden)
    b["indexer.k_norm"] = b.take("k_norm.weight", h.index_dim)
    b["indexer.k_norm.bias"] = b.take("k_norm.bias", h.index_dim)
    b.put("indexer.proj", b.take("weights_proj.weight", h.index_heads, h.hidden), f32=True)
