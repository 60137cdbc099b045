"""Low-rank updates, and tensors with them added, computed a few rows at a time in f32."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufsmith.base.scratch import Scratch
from ggufsmith.source.elements import Floats, to_floats
from ggufsmith.source.raw import Whole, read_floats
from ggufsmith.source.stored import Span, Stored


@dataclass(frozen=True)
class Update:
    """`scaling` * B @ A for each matrix, or its transpose.

    A is [matrices * rank, in], a matrix at a time. B is [out, rank * matrices], interleaved.
    """

    a: Whole
    b: Whole
    scaling: float
    matrices: int
    transposed: bool
    # DoRA's length for each row of the sum.
    lengths: Whole | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        sides = (self.b.stored.shape[0], self.a.stored.shape[1])
        return (self.matrices, *(sides[::-1] if self.transposed else sides))

    @property
    def rank(self) -> int:
        return self.a.stored.shape[0] // self.matrices

    def add_to(self, values: Floats, start: int, scratch: Scratch) -> None:
        """`values` are the rows from `start` on, counted over all matrices."""
        _, height, _ = self.shape
        done = 0
        while done < len(values):
            matrix, first = divmod(start + done, height)
            part = values[done : done + height - first]
            left, right = self.factors(matrix, slice(first, first + len(part)), scratch)
            product = np.matmul(left, right, out=scratch.empty(part.shape, np.float32))
            product *= np.float32(self.scaling)
            part += product
            done += len(part)
        if self.lengths is not None:
            lengths = self.lengths.array().reshape(-1, 1)[start : start + len(values)]
            norms = np.linalg.norm(values, axis=1, keepdims=True)
            values *= to_floats(lengths, self.lengths.stored.dtype, scratch) / norms

    def spans(self, start: int) -> Iterator[Span]:
        for whole in (self.a, self.b, self.lengths):
            if whole is not None:
                yield from whole.spans(start)

    def factors(self, matrix: int, rows: slice, scratch: Scratch) -> tuple[Floats, Floats]:
        """Two matrices whose product is these rows of one matrix, before scaling."""
        rank = self.rank
        a = self.a.array()[matrix * rank : (matrix + 1) * rank]
        b = self.b.array()[:, matrix :: self.matrices]
        a_type, b_type = self.a.stored.dtype, self.b.stored.dtype
        if self.transposed:
            return to_floats(a.T[rows], a_type, scratch), to_floats(b.T, b_type, scratch)
        return to_floats(b[rows], b_type, scratch), to_floats(a, a_type, scratch)


class Patch(NamedTuple):
    """An update's share of a tensor: row r of the tensor, if in `rows`, gets its row r + `shift`."""

    update: Update
    rows: range
    shift: int


class MergedTensor(Stored):
    dtype = "f32"

    def __init__(self, base: Stored, patches: list[Patch]) -> None:
        self.shape = base.shape
        self._base = base
        self._patches = patches

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        values = read_floats(self._base, start, stop, scratch)
        # The packer reports what is not finite, with the tensor's name.
        with np.errstate(all="ignore"):
            for patch, first, last in self._touched(start, stop):
                patch.update.add_to(values[first - start : last - start], first + patch.shift, scratch)
        return values

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        yield from self._base.spans(start, stop)
        for patch, first, _ in self._touched(start, stop):
            yield from patch.update.spans(first + patch.shift)

    def _touched(self, start: int, stop: int) -> Iterator[tuple[Patch, int, int]]:
        for patch in self._patches:
            first, last = max(start, patch.rows.start), min(stop, patch.rows.stop)
            if first < last:
                yield patch, first, last
