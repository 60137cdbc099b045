"""Finds the tensors whose source already holds the wanted blocks, so that they are moved and not rounded."""

from collections.abc import Mapping
from dataclasses import replace

from ggufsmith.archs.view import Joined, Permuted, Reshaped, Sliced, Source, View
from ggufsmith.quant import formats
from ggufsmith.source.stored import Stored


def as_blocks(view: View, stored: Mapping[str, Stored], type: str) -> View | None:
    """The same view over rows of `type` blocks, counted in bytes. None if the blocks cannot be kept whole."""
    if all(stored[leaf.name].native == type for leaf in view.leaves()):
        return _in_bytes(view, formats.by_name(type)) if type in formats.FORMATS else None
    return None


def _in_bytes(view: View, block: formats.Format) -> View | None:
    last = len(view.shape) - 1
    if view.shape[last] % block.block:
        return None
    shape = (*view.shape[:last], formats.row_bytes(block.name, view.shape[last]))
    parts = [moved for part in view.inputs if (moved := _in_bytes(part, block))]
    if len(parts) < len(view.inputs):
        return None
    match view:
        case Source():
            return Source(view.name, shape)
        case Joined():
            return replace(view, shape=shape, parts=tuple(parts))
        case Sliced() if view.axis == last:
            if view.picked.step != 1 or view.picked.start % block.block:
                return None
            start = formats.row_bytes(block.name, view.picked.start)
            return parts[0].slice(last, start, start + shape[last])
        case Permuted() if view.axes[last] != last:
            return None
        case Sliced() | Permuted() | Reshaped():
            return replace(view, shape=shape, base=parts[0])
    return None
