"""Cuts a view into tiles: pieces of one matrix that are cheap to read from its source."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import Source, View
from ggufsmith.base.scratch import Scratch
from ggufsmith.source import view_reading
from ggufsmith.source.stored import Stored
from ggufsmith.source.view_reading import Box

TILE_ELEMENTS = 1 << 19
# A transposed source is read once for each slab of a matrix, so those slabs are as large as we can afford.
_TRANSPOSED_SLAB_BYTES = 48 << 20
_WIDEST_BLOCK = 256


class Panel(NamedTuple):
    """A box of one matrix, and the tiles, side by side, that make it up."""

    matrix: int
    # Counted over all the tensor's matrices.
    rows: tuple[int, int]
    box: Box
    tiles: list[Box]

    def read(
        self, view: View, stored: Mapping[str, Stored], scratch: Scratch
    ) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Each tile as a matrix, which is valid until the next one is read."""
        # The caller's scratch holds the panel, so it cannot be reset between tiles.
        arena = scratch if len(self.tiles) == 1 else Scratch()
        for box in self.tiles:
            if arena is not scratch:
                arena.reset()
            yield box, view_reading.read(view, stored, box, arena).reshape(self.rows[1] - self.rows[0], -1)


def panels(view: View, *, rows: int | None = None, columns: int | None = None) -> Iterator[Panel]:
    """Panels that cover the view, starting on even rows and on whole blocks of any type.

    A panel is usually one tile of whole rows. A transposed source is cheap to read only in bands of
    columns, so its panels hold many tiles, and have about `rows` and `columns` at most.
    """
    if len(view.shape) < 2:
        box = view_reading.whole(view.shape)
        yield Panel(0, (0, 1), box, [box])
        return
    height, width = view.shape[-2:]
    if view_reading.is_transposed(view):
        tile_columns = TILE_ELEMENTS // height
    else:
        rows, columns, tile_columns = TILE_ELEMENTS // width, width, width
    row_bands = _steps(0, height, height if rows is None else rows, 2)
    column_bands = {
        band: _steps(*band, tile_columns, _WIDEST_BLOCK)
        for band in _steps(0, width, width if columns is None else columns, _WIDEST_BLOCK)
    }
    for matrix, leading in enumerate(view_reading.matrices(view.shape)):
        for (start, stop), (band, parts) in itertools.product(row_bands, column_bands.items()):
            front, counted = (*leading, (start, stop)), (matrix * height + start, matrix * height + stop)
            yield Panel(matrix, counted, (*front, band), [(*front, part) for part in parts])


def slabs(view: View, row_bytes: int) -> Iterator[Panel]:
    """Panels of whole rows, which are contiguous in a file. One row will take `row_bytes` of memory."""
    return panels(view, rows=_TRANSPOSED_SLAB_BYTES // row_bytes)


def tiles(view: View) -> Iterator[Box]:
    if view.size <= TILE_ELEMENTS:
        return iter([view_reading.whole(view.shape)])
    return (tile for panel in panels(view) for tile in panel.tiles)


def same_values(first: Stored, second: Stored, *, glance: bool = False) -> bool:
    """Stops at the first tile that differs. A `glance` trusts the first tile."""
    if first is second or first.shape != second.shape:
        return first is second
    view = Source("tensor", first.shape)
    boxes = itertools.islice(tiles(view), 1 if glance else None)
    pairs = ([view_reading.read_f32(view, {view.name: one}, box) for one in (first, second)] for box in boxes)
    return all(np.array_equal(ours, theirs) for ours, theirs in pairs)


def _steps(start: int, stop: int, most: int, multiple: int) -> list[tuple[int, int]]:
    """Near-equal ranges up to `stop`, each a multiple of `multiple` long and about `most` at most."""
    count = -((start - stop) // max(most, 1))
    step = max(1, -((start - stop) // (max(count, 1) * multiple))) * multiple
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]
