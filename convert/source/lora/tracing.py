"""Follows a low-rank update through a view. A view that moves whole rows and columns keeps it low-rank."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import Joined, Mapped, Permuted, Reshaped, Sliced, Source, View
from ggufsmith.source.lora.updates import Patch, Update

Indices = NDArray[np.intp]
# By the names of the source tensors that they change.
Patches = Mapping[str, Sequence[Patch]]

_UPDATE, _MATRIX, _ROW, _COLUMN = range(4)
_UNTOUCHED = -1


class NotLowRank(Exception):
    """The view does more to an update than to pick and scale its rows and columns."""


class Term(NamedTuple):
    """What one matrix of an update adds to `rows` of one matrix of a view.

    `down` and `across` are the update's rows and columns that land there; if `turned`, its columns and rows.
    """

    update: Update
    matrix: int
    rows: Indices
    down: Indices
    across: Indices
    turned: bool
    gain: float


def terms_of(view: View, matrix: int, patches: Patches) -> list[Term]:
    """Reads the terms off the matrix's first column and one row of each, and checks them on a diagonal."""
    height, width = view.shape[-2:]
    scaled: list[tuple[Update, float]] = []

    def origins(rows: Indices, columns: Indices) -> Indices:
        return _origins(view, (matrix * height + rows) * width + columns, patches, scaled)

    steps = np.arange(max(height, width))
    rows, columns = steps % height, steps % width
    first = origins(steps[:height], steps[:1])
    expected, unseen = first[:, rows], first[_UPDATE] != _UNTOUCHED
    terms = []
    while unseen.any():
        top = int(unseen.argmax())
        number, part, row, _ = first[:, top].tolist()
        own = (first[_UPDATE] == number) & (first[_MATRIX] == part)
        unseen &= ~own
        line = origins(steps[top : top + 1], steps[:width])
        turned = bool((line[_ROW] != row).any())
        down, across = (_COLUMN, _ROW) if turned else (_ROW, _COLUMN)
        np.copyto(expected[across], line[across][columns], where=own[rows])
        update, gain = scaled[number]
        terms.append(Term(update, part, own.nonzero()[0], first[down][own], line[across], turned, gain))
    if not np.array_equal(origins(rows, columns), expected):
        raise NotLowRank
    return terms


def _origins(view: View, elements: Indices, patches: Patches, scaled: list[tuple[Update, float]]) -> Indices:
    """[4, elements]: the update, its matrix, row and column that are added to each element.

    An update is given by its place in `scaled`, where it is put with what the view multiplies it by.
    """
    found = np.full((4, len(elements)), _UNTOUCHED, np.intp)
    for leaf, places, inner, gain in _traced(view, elements, np.arange(len(elements)), 1.0):
        rows, columns = np.divmod(inner, leaf.shape[-1])
        for update, held, shift in patches.get(leaf.name, ()):
            if (update, gain) not in scaled:
                scaled.append((update, gain))
            inside = (held.start <= rows) & (rows < held.stop)
            at = places[inside]
            found[_UPDATE, at], found[_COLUMN, at] = scaled.index((update, gain)), columns[inside]
            found[_MATRIX, at], found[_ROW, at] = np.divmod(rows[inside] + shift, update.shape[1])
    return found


def _traced(
    view: View, elements: Indices, places: Indices, gain: float
) -> Iterator[tuple[Source, Indices, Indices, float]]:
    """For each source: the `places` of the elements that come from it, which they are there, and a factor."""
    match view:
        case Source():
            yield view, places, elements, gain
        case Reshaped():
            yield from _traced(view.base, elements, places, gain)
        case Mapped():
            yield from _traced(view.base, elements, places, gain * _slope(view))
        case Permuted():
            index = np.unravel_index(elements, view.shape)
            inner = [index[view.axes.index(axis)] for axis in range(len(index))]
            yield from _traced(view.base, np.ravel_multi_index(inner, view.base.shape), places, gain)
        case Sliced():
            inner = list(np.unravel_index(elements, view.shape))
            inner[view.axis] = view.picked.start + view.picked.step * inner[view.axis]
            yield from _traced(view.base, np.ravel_multi_index(inner, view.base.shape), places, gain)
        case Joined(stacked=True):
            numbers, rest = np.divmod(elements, view.parts[0].size)
            for number in range(numbers.min(), numbers.max() + 1):
                if (own := numbers == number).any():
                    yield from _traced(view.parts[number], rest[own], places[own], gain)
        case Joined():
            run = math.prod(view.shape[view.axis + 1 :])
            outer, rest = np.divmod(elements, run * view.shape[view.axis])
            for part in view.parts:
                length = run * part.shape[view.axis]
                if (own := (rest >= 0) & (rest < length)).any():
                    yield from _traced(part, outer[own] * length + rest[own], places[own], gain)
                rest = rest - length


def _slope(view: Mapped) -> float:
    probes = np.array([0, 1, -2], np.float32)
    values = view.function(probes)
    if not np.allclose(values - values[0], probes * (values[1] - values[0])):
        raise NotLowRank
    return float(values[1] - values[0])
