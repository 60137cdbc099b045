"""What becomes of tensors whose rows do not divide into their type's blocks, and what that costs."""

from collections import Counter
from collections.abc import Iterator, Mapping

from ggufsmith.base.sizes import format_size
from ggufsmith.model.loading import Model
from ggufsmith.quant.formats import FORMATS, fitting_type

# The one type of under four bits whose blocks are shorter than 256.
SMALL_FALLBACK = "q2_0"
SMALL_FALLBACK_FLAG = f"--fallback-type {SMALL_FALLBACK}, which needs a newer llama.cpp,"


def fitted_type(wanted: str, columns: int, offered: str | None) -> str:
    """As `fitting_type`, but the `offered` type stands in where its size is nearer to the wanted one's."""
    usual = fitting_type(wanted, columns)
    if offered is None or columns % FORMATS[offered].block:
        return usual
    bits = FORMATS[wanted].bits_per_weight
    return min(usual, offered, key=lambda kind: abs(FORMATS[kind].bits_per_weight - bits))


def added_bytes(model: Model, types: Mapping[str, str], fallbacks: Mapping[str, str]) -> int:
    """How much larger the tensors in `fallbacks` are than in the types that they were meant to have."""
    bits = sum(
        model.tensors[name].size * (FORMATS[types[name]].bits_per_weight - FORMATS[wanted].bits_per_weight)
        for name, wanted in fallbacks.items()
    )
    return round(bits / 8)


def small_fallback_saving(model: Model, types: Mapping[str, str], fallbacks: Mapping[str, str]) -> int:
    smaller = {
        name: SMALL_FALLBACK
        for name, wanted in fallbacks.items()
        if fitted_type(wanted, model.tensors[name].shape[-1], SMALL_FALLBACK) == SMALL_FALLBACK
    }
    return added_bytes(model, types, smaller)


def fallback_notes(
    label: str, model: Model, types: Mapping[str, str], fallbacks: Mapping[str, str]
) -> Iterator[str]:
    """`label` tells apart the files of one run."""
    if not fallbacks:
        return
    changes = Counter(f"{kind} -> {types[name]}" for name, kind in fallbacks.items())
    listed = ", ".join(f"{count} x {change}" for change, count in changes.items())
    added = added_bytes(model, types, fallbacks)
    cost = f", which adds {format_size(added)}" if added > 0 else ""
    where = f"in the {label} file"
    yield f"{where} some rows do not divide into whole blocks, so their tensors fall back: {listed}{cost}"
    if saving := small_fallback_saving(model, types, fallbacks):
        yield f"{where} {SMALL_FALLBACK_FLAG} would save {format_size(saving)} at some loss of quality"
