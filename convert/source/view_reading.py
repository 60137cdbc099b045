"""Reads any box of a view, touching only the source rows that the box needs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ggufsmith.archs.view import (
    Computed,
    Derived,
    Joined,
    Mapped,
    Permuted,
    Reshaped,
    Shape,
    Sliced,
    Source,
    View,
)
from ggufsmith.base.scratch import Scratch
from ggufsmith.quant import codec
from ggufsmith.source.stored import Span, Stored

# A start and a stop for each axis.
Box = tuple[tuple[int, int], ...]
RowReader = Callable[[Source, int, int], NDArray[Any]]


@dataclass(frozen=True, eq=False, slots=True)
class Strided(Derived):
    """Any window on a flat tensor, as torch may save one. The strides count elements."""

    strides: tuple[int, ...]


def whole(shape: Shape) -> Box:
    return tuple((0, extent) for extent in shape)


def extents(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def read(
    view: View, stored: Mapping[str, Stored], box: Box | None = None, scratch: Scratch | None = None
) -> NDArray[Any]:
    """The box in the source's float type (uint16 for bf16). It may be strided, and must not be changed."""
    arena = scratch or Scratch()
    return gather(view, box or whole(view.shape), lambda leaf, a, b: stored[leaf.name].read(a, b, arena))


def read_f32(
    view: View, stored: Mapping[str, Stored], box: Box | None = None, scratch: Scratch | None = None
) -> NDArray[np.float32]:
    return _widened(read(view, stored, box, scratch))


def spans(view: View, stored: Mapping[str, Stored], box: Box) -> Iterator[Span]:
    """The source bytes that reading the box touches, in the order that it touches them."""
    for name, start, stop in _source_rows(view, box):
        yield from stored[name].spans(start, stop)


def sources_of(view: View, box: Box) -> list[str]:
    return list(dict.fromkeys(name for name, _, _ in _source_rows(view, box)))


def gather(view: View, box: Box, rows: RowReader) -> NDArray[Any]:
    """Builds the box from whatever `rows` gives for each source."""
    if isinstance(view, Source):
        start, stop = _covering_rows(view.shape, box)
        flat = rows(view, start, stop).reshape(-1)
        return _picked(flat[box[-1][0] if box else 0 :], view.shape, box)
    if isinstance(view, Computed):
        return view.values[tuple(slice(*limits) for limits in box)]
    inner = _inner_boxes(view, box)
    arrays = [gather(part, part_box, rows) for part, part_box in inner]
    match view:
        case Permuted():
            return arrays[0].transpose(view.axes)
        case Sliced():
            return arrays[0][(*[slice(None)] * view.axis, slice(None, None, view.picked.step))]
        case Mapped():
            # The packers report what is not finite, with the tensor's name.
            with np.errstate(all="ignore"):
                return np.asarray(view.function(_widened(arrays[0])), np.float32)
        case Strided():
            window = as_strided(arrays[0], view.shape, [step * arrays[0].itemsize for step in view.strides])
            return window[tuple(slice(*limits) for limits in box)]
        case Reshaped():
            return _reshaped(view, box, inner[0][1], arrays[0])
    assert isinstance(view, Joined)
    if view.stacked:
        arrays = [array[np.newaxis] for array in arrays]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [_widened(array) for array in arrays]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, view.axis)


def is_transposed(view: View) -> bool:
    """Whether the source's rows run down the view's columns."""
    return len(view.shape) > 1 and _source_row_axis(view) == len(view.shape) - 2


def matrices(shape: Shape) -> Iterator[Box]:
    """The leading part of a box for each matrix of a tensor, in order."""
    for index in itertools.product(*map(range, shape[:-2])):
        yield tuple((position, position + 1) for position in index)


def _source_rows(view: View, box: Box) -> Iterator[tuple[str, int, int]]:
    if isinstance(view, Source):
        yield view.name, *_covering_rows(view.shape, box)
    for part, inner in _inner_boxes(view, box):
        yield from _source_rows(part, inner)


def _widened(array: NDArray[Any]) -> NDArray[np.float32]:
    return array if array.dtype == np.float32 else codec.to_f32(array)


def _inner_boxes(view: View, box: Box) -> list[tuple[View, Box]]:
    """The boxes of the view's inputs that cover `box`."""
    match view:
        case Permuted():
            return [(view.base, tuple(box[view.axes.index(axis)] for axis in range(len(box))))]
        case Sliced():
            picked = view.picked[slice(*box[view.axis])]
            return [(view.base, _with_limits(box, view.axis, picked[0], picked[-1] + 1))]
        case Mapped():
            return [(view.base, box)]
        case Strided():
            return [(view.base, whole(view.base.shape))]
        case Reshaped():
            inner: list[tuple[int, int]] = []
            for outer, base in _axis_groups(view.shape, view.base.shape):
                inner += _covering_box(view.base.shape[base], *_flat_range(view.shape[outer], box[outer]))
            return [(view.base, tuple(inner))]
        case Joined(stacked=True):
            return [(part, box[1:]) for part in view.parts[slice(*box[0])]]
        case Joined():
            start, stop = box[view.axis]
            found = []
            for part in view.parts:
                extent = part.shape[view.axis]
                if start < extent and stop > 0:
                    found.append((part, _with_limits(box, view.axis, max(start, 0), min(stop, extent))))
                start, stop = start - extent, stop - extent
            return found
    return []


def _reshaped(view: Reshaped, box: Box, inner: Box, array: NDArray[Any]) -> NDArray[Any]:
    if array.size == math.prod(extents(box)):
        return array.reshape(extents(box))
    # More was read than asked for: flatten each group of axes, then step through it as the view does.
    groups = _axis_groups(view.shape, view.base.shape)
    flat = array.reshape([math.prod(extents(inner[base])) for _, base in groups])
    skips = []
    strides: list[int] = []
    for (outer, base), stride in zip(groups, flat.strides, strict=True):
        wanted = _flat_range(view.shape[outer], box[outer])[0]
        skips.append(slice(wanted - _flat_range(view.base.shape[base], inner[base])[0], None))
        strides += [stride * step for step in _element_strides(view.shape[outer])]
    return as_strided(flat[tuple(skips)], extents(box), strides, writeable=False)


def _picked(flat: NDArray[Any], shape: Shape, box: Box) -> NDArray[Any]:
    """The box of a row-major tensor, from its elements that start at the box's first."""
    wanted = extents(box)
    if flat.size == math.prod(wanted):
        return flat.reshape(wanted)
    strides = [flat.strides[0] * step for step in _element_strides(shape)]
    return as_strided(flat, wanted, strides, writeable=False)


@functools.lru_cache(maxsize=1024)
def _axis_groups(outer: Shape, base: Shape) -> list[tuple[slice, slice]]:
    """Pairs the shortest runs of axes that hold the same number of elements in both shapes."""
    groups = []
    i = j = 0
    while i < len(outer) or j < len(base):
        first_i, first_j = i, j
        if outer[i : i + 1] == (1,):
            i += 1
        elif base[j : j + 1] == (1,):
            j += 1
        else:
            i, j = i + 1, j + 1
            while (excess := math.prod(outer[first_i:i]) - math.prod(base[first_j:j])) != 0:
                i, j = (i, j + 1) if excess > 0 else (i + 1, j)
        groups.append((slice(first_i, i), slice(first_j, j)))
    return groups


def _element_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _flat_range(shape: Shape, box: Box) -> tuple[int, int]:
    first = last = 0
    for extent, (start, stop) in zip(shape, box, strict=True):
        first, last = first * extent + start, last * extent + stop - 1
    return first, last + 1


def _covering_rows(shape: Shape, box: Box) -> tuple[int, int]:
    return _flat_range(shape[:-1], box[:-1])


def _covering_box(shape: Shape, start: int, stop: int) -> Box:
    """The smallest box that is contiguous and holds the flat range."""
    if not shape:
        return ()
    stride = math.prod(shape[1:])
    first, last = start // stride, (stop - 1) // stride
    if first != last:
        return ((first, last + 1), *whole(shape[1:]))
    return ((first, first + 1), *_covering_box(shape[1:], start - first * stride, stop - first * stride))


def _with_limits(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def _source_row_axis(view: View) -> int:
    """The axis of the view along which its source's elements lie next to each other."""
    if not view.inputs:
        return len(view.shape) - 1
    axis = _source_row_axis(view.inputs[0])
    match view:
        case Permuted():
            return view.axes.index(axis)
        case Joined(stacked=True):
            return axis + 1
        case Reshaped():
            groups = _axis_groups(view.shape, view.base.shape)
            holding = (outer for outer, base in groups if base.start <= axis < base.stop)
            return max(0, int(next(holding, slice(0, 0)).stop) - 1)
    return axis
