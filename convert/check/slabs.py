"""Cuts a view into pieces that are cheap to read from its source and contiguous in a row-major file."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ggufsmith import reading
from ggufsmith.archs.view import View
from ggufsmith.reading import Box

# A transposed source is read once for each slab of a matrix, so those slabs are as large as we can afford.
_TRANSPOSED_SLAB_BYTES = 48 << 20
_WIDEST_BLOCK = 256


class Slab(NamedTuple):
    """Whole rows of one matrix, and the boxes of the view, side by side, that make them up."""

    matrix: int
    # Counted over all the tensor's matrices.
    rows: tuple[int, int]
    boxes: list[Box]


def slabs(view: View, row_bytes: int) -> Iterator[Slab]:
    """`row_bytes` is the memory that one row of a slab will take. Slabs start on even rows of their matrix."""
    if len(view.shape) < 2:
        yield Slab(0, (0, 1), [reading.whole(view.shape)])
        return
    height, width = view.shape[-2:]
    if reading.is_transposed(view):
        row_bands = reading.steps(height, _TRANSPOSED_SLAB_BYTES // row_bytes, 2)
        column_bands = reading.steps(width, reading.TILE_ELEMENTS // height, _WIDEST_BLOCK)
    else:
        row_bands = reading.steps(height, reading.TILE_ELEMENTS // width, 2)
        column_bands = [(0, width)]
    for matrix, leading in enumerate(reading.matrices(view.shape)):
        for start, stop in row_bands:
            boxes = [(*leading, (start, stop), columns) for columns in column_bands]
            yield Slab(matrix, (matrix * height + start, matrix * height + stop), boxes)


def matrix_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-2])
