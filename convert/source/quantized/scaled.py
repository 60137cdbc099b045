"""Weights stored as small numbers times a scale for each block: FP8 and int8 in all their dialects."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.scratch import Scratch
from ggufsmith.source.elements import Floats, row_count, row_length, to_floats
from ggufsmith.source.quantized.parts import Parts, blocks_in
from ggufsmith.source.raw import read_floats
from ggufsmith.source.stored import Span, Stored


class Grid:
    """One number for each block of a tensor's matrices. Blocks at the edges may be partial."""

    __slots__ = ("_block_rows", "_columns", "_rows", "block_columns", "numbers")

    def __init__(self, numbers: Stored, shape: tuple[int, ...], block: tuple[int, int]) -> None:
        self.numbers = numbers
        self._block_rows, self.block_columns = block
        self._rows = max(shape[-2], self._block_rows)
        self._columns = blocks_in(shape[-1], self.block_columns)

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        """[rows, blocks in a row] for these rows of the tensor."""
        first, last = self._stored_rows(start, stop)
        bits = self.numbers.read(first, last, scratch)
        lines = to_floats(bits, self.numbers.dtype, scratch).reshape(-1, self._columns)
        skipped = first * row_length(self.numbers.shape) // self._columns
        chosen: Floats = lines[self._line_of(np.arange(start, stop)) - skipped]
        return chosen

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        return self.numbers.spans(*self._stored_rows(start, stop))

    def _line_of(self, row: Any) -> Any:
        matrix, within = divmod(row, self._rows)
        return matrix * blocks_in(self._rows, self._block_rows) + within // self._block_rows

    def _stored_rows(self, start: int, stop: int) -> tuple[int, int]:
        if row_length(self.numbers.shape) != self._columns:
            return 0, row_count(self.numbers.shape)
        return self._line_of(start), self._line_of(stop - 1) + 1


def apply_by_block(operation: np.ufunc, values: Floats, numbers: NDArray[Any], block: int) -> None:
    """In place: each run of `block` values in a row meets its one of `numbers`."""
    whole = values.shape[1] // block
    runs = np.lib.stride_tricks.as_strided(
        values, (len(values), whole, block), (values.strides[0], 4 * block, 4)
    )
    # The packer reports what is not finite, with the tensor's name.
    with np.errstate(all="ignore"):
        operation(runs, numbers[:, :whole, None], out=runs)
        edge = values[:, whole * block :]
        if edge.size:
            operation(edge, numbers[:, whole:], out=edge)


class ScaledTensor(Stored):
    """(values - zero) * scale / divisor."""

    __slots__ = ("_divisor", "_scale", "_values", "_zero", "shape")
    dtype = "f32"

    def __init__(self, values: Stored, scale: Grid, zero: Grid | None = None, divisor: float = 1.0) -> None:
        self.shape = values.shape
        self._values = values
        self._scale = scale
        self._zero = zero
        self._divisor = divisor

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        values = read_floats(self._values, start, stop, scratch)
        if self._zero is not None:
            apply_by_block(
                np.subtract, values, self._zero.read(start, stop, scratch), self._zero.block_columns
            )
        scales = self._scale.read(start, stop, scratch)
        if self._divisor != 1:
            scales /= np.float32(self._divisor)
        apply_by_block(np.multiply, values, scales, self._scale.block_columns)
        return values

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        yield from self._values.spans(start, stop)
        if self._zero is not None:
            yield from self._zero.spans(start, stop)
        yield from self._scale.spans(start, stop)


def take_grid(parts: Parts, suffix: str, shape: tuple[int, ...], stated: list[tuple[int, int]]) -> Grid:
    """The scales or zeros of a weight. `stated` holds the block shapes that the config names."""
    numbers = parts.take(suffix)
    block = _block_of(shape, numbers.shape, stated) if len(shape) > 1 and 0 not in shape else None
    if block is None:
        named = f" with blocks of {stated[0][0]} x {stated[0][1]}" if stated else ""
        raise parts.fault(suffix, f"has the shape {list(numbers.shape)}, unfit for {list(shape)}{named}")
    return Grid(numbers, shape, block)


def _block_of(
    shape: tuple[int, ...], grid: tuple[int, ...], stated: list[tuple[int, int]]
) -> tuple[int, int] | None:
    *outer, rows, columns = shape
    if math.prod(grid) == 1 and (not stated or len(grid) < 2):
        return row_count(shape), columns
    for block in stated:
        if grid == (*outer, blocks_in(rows, block[0]), blocks_in(columns, block[1])):
            return min(block[0], rows), min(block[1], columns)
    if grid in ((*outer, rows), (*outer, rows, 1)):
        return 1, columns
    if stated:
        return (row_count(shape), columns) if math.prod(grid) == 1 and stated[0][0] == 1 else None
    if grid in ((*outer,), (*outer, 1), (*outer, 1, 1)):
        return rows, columns
    # With partial blocks the grid's shape would not tell their size.
    if len(grid) == len(shape) and grid[:-2] == shape[:-2] and not (rows % grid[-2] or columns % grid[-1]):
        return rows // grid[-2], columns // grid[-1]
    return None
