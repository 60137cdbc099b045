"""Qwen's n-gram embedding: a huge table, whose rows one layer picks by hashes of the last few tokens."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block
from ggufsmith.archs.facts import FileFacts
from ggufsmith.archs.parts.arithmetic import plus_one
from ggufsmith.archs.parts.fields import Decoder
from ggufsmith.archs.settings import Field, Limit, Rule
from ggufsmith.archs.view import View, concat

_TABLE = "per_layer_token_embd"
# llama.cpp's limits.
_LONGEST, _MOST_HEADS, _MOST_ROWS = 8, 64, 2**31 - 1
_PUBLISHED_PARTS = 128
_WORD = 2**64


class Ngrams(Decoder, Protocol):
    """What NGRAM_FIELDS add. The family gives `layer_types`, and `streams` of hidden states."""

    layer_types: tuple[str, ...]
    streams: int
    ngram_layers: tuple[int, ...]
    ngram_width: int
    ngram_kernel: int
    ngram: int
    heads_per_ngram: int
    least_rows: int
    row_multiple: int
    table_parts: int
    seed: int
    multipliers: tuple[int, ...]
    ngram_eos: int | None


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(max(2, start)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _splitmix64(seed: int) -> Iterator[int]:
    while True:
        z = seed = (seed + 0x9E3779B97F4A7C15) % _WORD
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            z = (z ^ z >> shift) * factor % _WORD
        yield z ^ z >> 31


def _multipliers(h: Ngrams) -> tuple[int, ...]:
    """Odd, and small enough that the product with any token's id fits an int64."""
    half = (2**63 - 1) // h.vocab // 2
    return tuple(2 * (draw % half) + 1 for draw in itertools.islice(_splitmix64(h.seed), 1, 1 + h.ngram))


def _first_id(value: Any) -> Any:
    return kinds.size_or_zero(value[0] if isinstance(value, list) and value else value)


def _heads(h: Ngrams) -> int:
    return (h.ngram - 1) * h.heads_per_ngram


def _fault(h: Ngrams) -> str | None:
    if any(h.layer_types[layer - 1 : layer] != ("linear_attention",) for layer in h.ngram_layers):
        return "ple_layer_ids must number layers of linear attention, from 1"
    if h.ngram_layers and (h.ngram_eos is None or h.ngram_width % _heads(h) or len(h.multipliers) != h.ngram):
        return "the n-gram embedding needs an eos_token_id, and a ple_embed_dim that its heads share evenly"
    return None


def _misfit(h: Ngrams) -> str | None:
    if len(set(h.ngram_layers)) > 1 or (h.ngram_layers and h.ngram_width != h.hidden):
        return "llama.cpp has one n-gram embedding at most (ple_layer_ids), as wide as the hidden state"
    if h.ngram_layers and (_heads(h) > _MOST_HEADS or _heads(h) * h.least_rows > 0.99 * _MOST_ROWS):
        return f"llama.cpp's n-gram table has at most {_MOST_HEADS} heads and {_MOST_ROWS:,} rows"
    return None


def _rows(file: FileFacts) -> int:
    return file.shapes.get(f"{_TABLE}.weight", (_PUBLISHED_PARTS,))[0]


NGRAM_FIELDS = (
    Field(
        "ngram_layers",
        "ple_layer_ids",
        kinds.list_of(kinds.layer_count),
        (),
        null=(),
        from_file=lambda file: [layer + 1 for layer in file.key("ple.layers", [])],
    ),
    Field("ngram_width", "ple_embed_dim", kinds.size, lambda h: h.hidden),
    Field("ngram_kernel", "ple_conv_kernel_size", kinds.head_size, 4, gguf="ple.conv_kernel"),
    Field("ngram", "ngram_size", kinds.integer(2, _LONGEST), 3, gguf="ple.ngram_size"),
    Field("heads_per_ngram", "heads_per_ngram", kinds.head_size, 8, gguf="ple.heads_per_ngram"),
    Field(
        "least_rows",
        "ngram_vocab_size_base",
        kinds.length,
        20_000_000,
        from_file=lambda file: file.key("ple.head_vocab_sizes", [1])[0],
    ),
    # All of the table's rows are a multiple that pads it as it was.
    Field("row_multiple", "make_ngram_vocab_size_divisible_by", kinds.length, 128, from_file=_rows),
    Field(
        "table_parts",
        "split_ngram_parts",
        kinds.head_size,
        512,
        from_file=lambda file: math.gcd(_rows(file), _PUBLISHED_PARTS),
    ),
    Field("seed", "seed", kinds.integer(0, _WORD), 1234),
    # Not a key of transformers': a file has the multipliers, and not the seed that they came from.
    Field(
        "multipliers",
        "ngram_multipliers",
        kinds.list_of(kinds.integer(1, 2**63 - 1)),
        _multipliers,
        from_file=lambda file: file.key("ple.layer_multipliers"),
    ),
    Field("ngram_eos", "eos_token_id", _first_id, None, gguf="ple.eos_token_id"),
    Field("image_token", "image_token_id", kinds.size_or_zero, None, gguf="ple.image_token_id"),
    Rule("n-grams are possible", _fault),
    Limit("n-grams fit", _misfit),
)


def ngram_embedding(h: Ngrams, b: Block) -> None:
    """`b` is the module of the layer that has it."""
    m, wide = b.model, h.streams * h.hidden
    sizes = list(itertools.islice(_primes_from(h.least_rows), _heads(h)))
    offsets = list(itertools.accumulate(sizes[:-1], initial=0))
    for key, name, values in (
        ("layer_multipliers", "layer_multipliers", h.multipliers),
        ("head_offsets", "ngram_heads_offsets", offsets),
        ("head_vocab_sizes", "ngram_heads_vocab_sizes", sizes),
    ):
        m.keys[f"ple.{key}"] = np.array(values, np.uint64)
        b.constant(f"ple_embedding.{name}", np.array(values, np.int64))
    m.keys["ple.layers"] = np.array([b.index], np.int32)
    width = m.keys["embedding_length_per_layer_input"] = h.hidden // _heads(h)
    rows = -(-sum(sizes) // h.row_multiple) * h.row_multiple
    m[_TABLE] = _table(b.within("ple_embedding.ngram_embedding"), rows, width, h.table_parts)
    b["ple_key"] = b.take("key_proj.weight", wide, h.hidden)
    b["ple_value"] = b.take("value_proj.weight", h.hidden, h.hidden)
    for part in "key", "query", "conv":
        b[f"ple_norm_{part}"] = plus_one(b.take(f"norm_{part}.weight", wide))
    b.put("ple_conv1d", b.take("conv1d.weight", wide, 1, h.ngram_kernel).reshape(wide, -1), f32=True)


def _table(b: Block, rows: int, width: int, parts: int) -> View:
    if b.has("weight"):
        return b.take("weight", rows, width)
    step = -(-rows // parts)
    starts = enumerate(range(0, rows, step))
    return concat([b.take(f"shard_{n}.weight", min(step, rows - start), width) for n, start in starts])
