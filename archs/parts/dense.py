"""Embeddings, norms, attention and feed-forward layers."""

from collections.abc import Callable
from typing import Literal

from ggufsmith.archs import cuts
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.parts.fields import Decoder
from ggufsmith.archs.view import View, computed

Adjust = Callable[[View], View]


def unchanged(view: View) -> View:
    return view


def embeddings_and_head(
    h: Decoder,
    m: Builder,
    *,
    embedding: str = "model.embed_tokens.weight",
    norm: str | None = "model.norm.weight",
    adjust_norm: Adjust = unchanged,
    repeat_head: bool = False,
    engine_ties: bool = True,
    head_name: str = "lm_head.weight",
) -> None:
    """The tensors outside the layers.

    With `repeat_head`, a tied head is written out a second time, for a llama.cpp graph that cannot tie it.
    `engine_ties=False` is the first release's way to say so.
    """
    head = head_name if m.has(head_name) else None
    if head and h.tied and not m.has(embedding):
        # Saving keeps one name of a shared tensor, and it may be either.
        embedding, head = head, None
    if scaling := getattr(h, "rope_scaling", None):
        for name, factors in scaling.tensors().items():
            m[name] = computed(factors)
    table = m["token_embd"] = m.take(embedding, h.vocab, h.hidden)
    if norm:
        m["output_norm"] = adjust_norm(m.take(norm, h.hidden))
    if head or not h.tied:
        m["output"] = m.take(head_name, h.vocab, h.hidden)
    elif repeat_head or not engine_ties:
        m["output"] = table
    if head and h.tied:
        m.stored_tie = (m.usage.stored_name(head), m.usage.stored_name(embedding))


def norms(h: Decoder, b: Block, adjust: Adjust = unchanged, /, **sources: str) -> None:
    """A block's norms as `gguf_name="module"`. By default, those before attention and feed-forward."""
    sources = sources or {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    for name, module in sources.items():
        b[name] = adjust(b.take(f"{module}.weight", h.hidden))


def adjacent_pairs(view: View, heads: int) -> View:
    """Reorders each head's rows from two halves, as transformers rotates them, to adjacent pairs."""
    rows, *rest = view.shape
    halves = view.reshape(heads, 2, rows // heads // 2, *rest)
    return halves.permute(0, 2, 1, *range(3, 3 + len(rest))).reshape(*view.shape)


def projection(
    b: Block,
    name: str,
    module: str,
    segments: tuple[cuts.Segment, ...],
    columns: int,
    *,
    bias: bool = False,
    adjust: Adjust = unchanged,
) -> None:
    """A linear layer whose outputs are these segments, which tensor parallelism shares out."""
    rows = sum(segment.count * segment.size for segment in segments)
    b.put(name, adjust(b.take(f"{module}.weight", rows, columns)), cuts.by_rows(*segments))
    if bias:
        b.put(f"{name}.bias", adjust(b.take(f"{module}.bias", rows)), cuts.by_columns(*segments))


def projection_back(
    b: Block, name: str, module: str, rows: int, segment: cuts.Segment, *, bias: bool = False
) -> None:
    """A linear layer whose inputs tensor parallelism shares out. Its bias stays whole."""
    b.put(name, b.take(f"{module}.weight", rows, segment.count * segment.size), cuts.by_columns(segment))
    if bias:
        b[f"{name}.bias"] = b.take(f"{module}.bias", rows)


def attention(
    h: Decoder,
    b: Block,
    *,
    pairs: bool = False,
    bias: bool = False,
    output_bias: bool = False,
    qk_norm: Literal["head", "all heads"] | None = None,
    adjust_norm: Adjust = unchanged,
    gated: bool = False,
    module: str = "self_attn",
    output: str = "o_proj",
) -> None:
    """Attention with separate projections, under `module`.

    `pairs` is for llama.cpp graphs that rotate adjacent pairs. With `gated`, a gate follows each query head.
    """
    b = b.within(module)
    queries, keys = cuts.heads(h.heads, h.head_dim), cuts.kv_heads(h.kv_heads, h.head_dim)
    for letter, heads in ("q", cuts.heads(h.heads, 2 * h.head_dim) if gated else queries), ("k", keys):

        def reorder(view: View, count: int = heads.count) -> View:
            return adjacent_pairs(view, count) if pairs else view

        projection(b, f"attn_{letter}", f"{letter}_proj", (heads,), h.hidden, bias=bias, adjust=reorder)
        if qk_norm == "head":
            b[f"attn_{letter}_norm"] = adjust_norm(b.take(f"{letter}_norm.weight", h.head_dim))
        elif qk_norm:
            norm = b.take(f"{letter}_norm.weight", heads.count * heads.size)
            b.put(f"attn_{letter}_norm", adjust_norm(norm), cuts.by_columns(heads))
    projection(b, "attn_v", "v_proj", (keys,), h.hidden, bias=bias)
    projection_back(b, "attn_output", output, h.hidden, queries, bias=output_bias)


def fused_attention(h: Decoder, b: Block, qkv: str, output: str) -> None:
    """Attention whose queries, keys and values come from one matrix, in that order."""
    queries, keys = cuts.heads(h.heads, h.head_dim), cuts.kv_heads(h.kv_heads, h.head_dim)
    projection(b, "attn_qkv", qkv, (queries, keys, keys), h.hidden)
    projection_back(b, "attn_output", output, h.hidden, queries)


def feed_forward(
    h: Decoder,
    b: Block,
    module: str = "mlp",
    *,
    width: int | None = None,
    bias: bool = False,
    tag: str = "",
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    """A gated feed-forward layer. `tag` ends its GGUF names: `_shexp` makes it a shared expert.

    `names` are those of gate, up and down. Of only two, the first holds the gate's rows and then up's.
    """
    inner = cuts.channels(width or h.ffn)
    *inputs, down = (f"{module}.{name}" for name in names)
    if len(inputs) == 1:
        halves = b.take(f"{inputs[0]}.weight", 2 * inner.count, h.hidden).split(0, inner.count, inner.count)
        for part, half in zip(("gate", "up"), halves, strict=True):
            b.put(f"ffn_{part}{tag}", half, cuts.by_rows(inner))
    else:
        for part, name in zip(("gate", "up"), inputs, strict=True):
            projection(b, f"ffn_{part}{tag}", name, (inner,), h.hidden, bias=bias)
    projection_back(b, f"ffn_down{tag}", down, h.hidden, inner, bias=bias)


def fused_feed_forward(h: Decoder, b: Block) -> None:
    """A gated feed-forward layer that llama.cpp, too, keeps with gate and up in one matrix."""
    inner = cuts.channels(h.ffn)
    projection(b, "ffn_up", "mlp.gate_up_proj", (inner, inner), h.hidden)
    projection_back(b, "ffn_down", "mlp.down_proj", h.hidden, inner)
