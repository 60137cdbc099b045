"""Cuts a view into pieces that are cheap to read from its source and contiguous in a row-major file."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ggufsmith.archs.view import View
from ggufsmith.base.scratch import Scratch
from ggufsmith.source import view_reading
from ggufsmith.source.stored import Stored
from ggufsmith.source.view_reading import Box

# A transposed source is read once for each slab of a matrix, so those slabs are as large as we can afford.
_TRANSPOSED_SLAB_BYTES = 48 << 20
_WIDEST_BLOCK = 256


class Slab(NamedTuple):
    """Whole rows of one matrix, and the boxes of the view, side by side, that make them up."""

    matrix: int
    # Counted over all the tensor's matrices.
    rows: tuple[int, int]
    boxes: list[Box]

    def read(
        self, view: View, stored: Mapping[str, Stored], scratch: Scratch
    ) -> Iterator[tuple[Box, NDArray[Any]]]:
        """Each box as a matrix, which is valid until the next one is read."""
        # The caller's scratch holds the slab, so it cannot be reset between boxes.
        arena = scratch if len(self.boxes) == 1 else Scratch()
        for box in self.boxes:
            if arena is not scratch:
                arena.reset()
            yield box, view_reading.read(view, stored, box, arena).reshape(self.rows[1] - self.rows[0], -1)


def slabs(view: View, row_bytes: int) -> Iterator[Slab]:
    """`row_bytes` is the memory that one row of a slab will take. Slabs start on even rows."""
    if len(view.shape) < 2:
        yield Slab(0, (0, 1), [view_reading.whole(view.shape)])
        return
    height, width = view.shape[-2:]
    if view_reading.is_transposed(view):
        row_bands = view_reading.steps(height, _TRANSPOSED_SLAB_BYTES // row_bytes, 2)
        column_bands = view_reading.steps(width, view_reading.TILE_ELEMENTS // height, _WIDEST_BLOCK)
    else:
        row_bands = view_reading.steps(height, view_reading.TILE_ELEMENTS // width, 2)
        column_bands = [(0, width)]
    for matrix, leading in enumerate(view_reading.matrices(view.shape)):
        for start, stop in row_bands:
            boxes = [(*leading, (start, stop), columns) for columns in column_bands]
            yield Slab(matrix, (matrix * height + start, matrix * height + stop), boxes)


def matrix_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-2])
