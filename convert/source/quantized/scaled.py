"""Weights stored as small numbers, with a scale and maybe a zero for each block. Most formats are this."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import WeightError
from ggufsmith.quant import _lookup, codec
from ggufsmith.source.elements import Floats, byte_values, row_count, row_length, to_floats
from ggufsmith.source.quantized.weight_parts import AGAIN, Parts, blocks_in
from ggufsmith.source.raw import Whole
from ggufsmith.source.stored import Span, Stored

Block = tuple[int, int]


class Grid:
    """One number for each block of a tensor's matrices. Blocks at the edges may be partial."""

    __slots__ = ("_columns", "_dtype", "_rows", "block", "numbers")

    def __init__(
        self, numbers: Stored, shape: tuple[int, ...], block: Block, dtype: str | None = None
    ) -> None:
        self.numbers = numbers
        self.block = block
        self._dtype = dtype or numbers.dtype
        self._rows = max(shape[-2], block[0])
        self._columns = blocks_in(shape[-1], block[1])

    def read(self, start: int, stop: int, scratch: Scratch) -> tuple[Floats, int]:
        """[rows, runs in a row] for these rows of the tensor, and the length of a run."""
        first, last = self._stored_rows(start, stop)
        lines = to_floats(self.numbers.read(first, last, scratch), self._dtype, scratch)
        skipped = first * row_length(self.numbers.shape) // self._columns
        return lines.reshape(-1, self._columns)[self._line_of(np.arange(start, stop)) - skipped], self.block[
            1
        ]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        return self.numbers.spans(*self._stored_rows(start, stop))

    def _line_of(self, row: Any) -> Any:
        matrix, within = divmod(row, self._rows)
        return matrix * blocks_in(self._rows, self.block[0]) + within // self.block[0]

    def _stored_rows(self, start: int, stop: int) -> tuple[int, int]:
        if row_length(self.numbers.shape) != self._columns:
            return 0, row_count(self.numbers.shape)
        return self._line_of(start), self._line_of(stop - 1) + 1


class IndexedGrid(Grid):
    """A grid in which each column names its group, as after GPTQ's reordering by activation."""

    __slots__ = ("_groups", "_name")

    def __init__(self, grid: Grid, shape: tuple[int, ...], groups: Stored, name: str) -> None:
        super().__init__(grid.numbers, shape, grid.block)
        self._groups = Whole(groups)
        self._name = name

    def read(self, start: int, stop: int, scratch: Scratch) -> tuple[Floats, int]:
        numbers, run = super().read(start, stop, scratch)
        groups = self._groups.array()[0]
        if np.array_equal(groups, np.arange(len(groups)) // run):
            return numbers, run
        if groups.min() < 0 or groups.max() >= numbers.shape[1]:
            raise WeightError(f"tensor {self._name} names a group that has no scale; {AGAIN}")
        spread = scratch.empty((len(numbers), len(groups)), np.float32)
        return numbers.take(groups, axis=1, out=spread, mode="clip"), 1

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        yield from super().spans(start, stop)
        yield from self._groups.spans(start)


def apply_by_run(operation: np.ufunc, values: Floats, numbers: NDArray[Any], run: int) -> None:
    """In place: each `run` values of a row meet their one of `numbers`."""
    whole = values.shape[1] // run
    runs = values[:, : whole * run].reshape(len(values), whole, run)
    edge = values[:, whole * run :]
    # The packer reports what is not finite, with the tensor's name.
    with np.errstate(all="ignore"):
        operation(runs, numbers[:, :whole, None], out=runs)
        if edge.size:
            operation(edge, numbers[:, whole:], out=edge)


class ScaledTensor(Stored):
    """(values - zero) * (scale / divisor), with a zero for each scale.

    The values are one-byte codes, or f32 that a decoder has just made and that have no zero.
    """

    __slots__ = ("_divisor", "_scale", "_values", "_zero", "shape")
    dtype = "f32"

    def __init__(self, values: Stored, scale: Grid, zero: Grid | int = 0, divisor: Grid | int = 1) -> None:
        self.shape = values.shape
        self._values = values
        self._scale = scale
        self._zero = zero
        self._divisor = divisor

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        scales, run = self._scale.read(start, stop, scratch)
        if isinstance(self._divisor, Grid):
            apply_by_run(np.divide, scales, *self._divisor.read(start, stop, scratch))
        elif self._divisor != 1:
            scales /= self._divisor
        if isinstance(self._zero, Grid):
            zeros, _ = self._zero.read(start, stop, scratch)
        else:
            zeros = np.full(scales.shape if self._zero else 0, self._zero, np.float32)
        codes = self._values.read(start, stop, scratch)
        if codes.itemsize > 1:
            apply_by_run(np.multiply, codes, scales, run)
            return codes
        values = scratch.empty(codes.shape, np.float32)
        table = byte_values(self._values.dtype)
        _lookup.decode(np.ascontiguousarray(codes), table, zeros, scales, values, self.shape[-1], run)
        return values

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        for part in (self._values, self._zero, self._scale, self._divisor):
            if not isinstance(part, int):
                yield from part.spans(start, stop)


class SymmetricInt4(ScaledTensor):
    """Codes 0 to 15 around a zero of 8, in groups of 32 or a multiple: q4_0 in another arrangement."""

    __slots__ = ()

    @property
    def native(self) -> str:
        return "q4_0"

    def read_blocks(self, start: int, stop: int, scratch: Scratch) -> NDArray[np.uint8]:
        scales, run = self._scale.read(start, stop, scratch)
        zeros = self._zero.read(start, stop, scratch)[0] if isinstance(self._zero, Grid) else self._zero
        if run % 32 or np.any(zeros != 8) or not np.all(np.abs(scales) <= np.finfo(np.float16).max):
            # The config promised more than these rows keep.
            return codec.pack(self.read(start, stop, scratch), "q4_0")
        count = self.shape[-1] // 32
        blocks = scratch.empty((stop - start, count, 18), np.uint8)
        blocks.view("<f2")[:, :, 0] = scales.astype(np.float16)[:, np.arange(count) * 32 // run]
        join_halves(self._values.read(start, stop, scratch), blocks[:, :, 2:])
        return blocks.reshape(stop - start, -1)


def join_halves(codes: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    """ggml's order for 32 codes of 4 bits: the first sixteen in the low nibbles, the rest in the high."""
    words = codes.reshape(-1, 32).view(np.uint64)
    joined = np.empty((len(words), 2), np.uint64)
    for half in (0, 1):
        joined[:, half] = words[:, half] | words[:, 2 + half] << 4
    out.view("V16")[...] = joined.view("V16").reshape(*out.shape[:-1], 1)


def integer_tensor(codes: Stored, scale: Grid, zero: Grid | int, *, symmetric_int4: bool) -> ScaledTensor:
    fits = symmetric_int4 and scale.block[1] % 32 == 0 and codes.shape[-1] % 32 == 0
    return (SymmetricInt4 if fits else ScaledTensor)(codes, scale, zero)


def take_grid(
    parts: Parts,
    suffix: str,
    shape: tuple[int, ...],
    stated: Sequence[Block] = (),
    *,
    of_exponents: bool = False,
) -> Grid:
    """The scales or zeros of a weight. `stated` holds the block shapes that the config names.

    With `of_exponents`, bytes stand for powers of two, as in the MX formats.
    """
    numbers = parts.take(suffix)
    block = _block_of(shape, numbers.shape, stated) if len(shape) > 1 and 0 not in shape else None
    if block is None:
        named = f" in blocks of {stated[0][0]} x {stated[0][1]}" if stated else ""
        raise parts.fault(
            suffix, f"has the shape {list(numbers.shape)}, which does not fit {list(shape)}{named}"
        )
    return Grid(numbers, shape, block, "f8_e8m0" if of_exponents and numbers.dtype == "u8" else None)


def _block_of(shape: tuple[int, ...], grid: tuple[int, ...], stated: Sequence[Block]) -> Block | None:
    """Blocks may be partial, so their size must come from the config: the grid's shape cannot tell it."""
    *outer, rows, columns = shape
    for block in stated:
        if grid == (*outer, blocks_in(rows, block[0]), blocks_in(columns, block[1])):
            return min(block[0], rows), min(block[1], columns)
    if math.prod(grid) == 1:
        return row_count(shape), columns
    if grid in ((*outer, rows), (*outer, rows, 1)):
        return 1, columns
    if grid in ((*outer,), (*outer, 1), (*outer, 1, 1)):
        return rows, columns
    return (rows, 1) if grid == (*outer, 1, columns) else None
