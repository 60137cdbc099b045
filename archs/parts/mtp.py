"""Multi-token-prediction (MTP) layers. transformers drops them on saving, so we count their tensors."""

from collections.abc import Callable, Iterator
from typing import Protocol

from ggufsmith.archs import kinds
from ggufsmith.archs.builder import Block, Builder
from ggufsmith.archs.config import ABSENT
from ggufsmith.archs.parts.dense import norms
from ggufsmith.archs.parts.fields import Decoder
from ggufsmith.archs.settings import Field

_OWN_TABLES = {
    "nextn.embed_tokens": "embed_tokens.weight",
    "nextn.shared_head_head": "shared_head.head.weight",
}
UNUSED_MTP = "llama.cpp does not load this architecture's multi-token-prediction layers"
UNWANTED_MTP = "the multi-token-prediction layers were not wanted"


class Mtp(Decoder, Protocol):
    """What `mtp_count` adds."""

    mtp: int


class AppendedMtp(Mtp, Protocol):
    """What APPENDED_MTP adds."""

    mtp_tables: bool


def mtp_count(*spellings: str, default: int) -> Field:
    """Gives `h.mtp`, which counts only when there are no tensors to look at."""
    return Field(
        "mtp",
        spellings,
        kinds.layer_index,
        default,
        null=0,
        from_file=lambda f: f.key("nextn_predict_layers", 0),
    )


APPENDED_MTP = (
    mtp_count("num_nextn_predict_layers", "num_mtp_layers", default=1),
    # Not a key of transformers': it lets a restored config say what GLM-4.5 has and its successors lack.
    Field(
        "mtp_tables",
        "mtp_has_own_embeddings",
        kinds.flag,
        False,
        from_file=lambda file: file.has("nextn.embed_tokens.weight") or ABSENT,
    ),
)


def count_mtp_layers(h: Mtp, m: Builder, is_stored: Callable[[int], bool]) -> int:
    if m.usage.shapes is None:
        return int(h.mtp)
    return next((count for count in range(kinds.MAX_LAYERS) if not is_stored(count)), kinds.MAX_LAYERS)


def add_mtp_blocks(h: Mtp, m: Builder, count: int) -> None:
    if count:
        m.keys.update(block_count=h.layers + count, nextn_predict_layers=count)


def blocks_with_mtp(h: AppendedMtp, m: Builder, *, loaded: bool = True) -> Iterator[Block]:
    """The layers of a model that numbers its MTP layers after the others, as DeepSeek-V3 does."""
    yield from m.blocks("model.layers", h.layers)
    marks = ("eh_proj", "enorm", "hnorm")
    count = count_mtp_layers(
        h, m, lambda n: any(m.has(f"model.layers.{h.layers + n}.{mark}.weight") for mark in marks)
    )
    if not (loaded and m.mtp):
        m.drop_layers(
            "model.layers", range(h.layers, h.layers + count), UNWANTED_MTP if loaded else UNUSED_MTP
        )
        return
    add_mtp_blocks(h, m, count)
    for b in m.blocks("model.layers", count, start=h.layers):
        yield b
        b["nextn.eh_proj"] = b.take("eh_proj.weight", h.hidden, 2 * h.hidden)
        norms(
            h,
            b,
            **{"nextn.enorm": "enorm", "nextn.hnorm": "hnorm", "nextn.shared_head_norm": "shared_head.norm"},
        )
        for name, source in _OWN_TABLES.items():
            if b.has(source, published=h.mtp_tables):
                b[name] = b.take(source, h.vocab, h.hidden)
