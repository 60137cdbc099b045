"""PEFT's trainable tokens: whole rows of an embedding or a head, which replace the base's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggufsmith.base.scratch import Scratch
from ggufsmith.source.elements import Floats, to_floats
from ggufsmith.source.raw import Whole, read_floats
from ggufsmith.source.stored import Span, Stored


class TokenRows(NamedTuple):
    ids: list[int]
    values: Stored


class WithTokenRows(Stored):
    """Ids past the end of the base add rows."""

    dtype = "f32"

    def __init__(self, base: Stored, rows: TokenRows) -> None:
        self.shape = (max(base.shape[0], max(rows.ids) + 1), base.shape[1])
        self._base = base
        self._ids = np.array(rows.ids)
        self._values = Whole(rows.values)

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        values = scratch.empty((stop - start, self.shape[1]), np.float32)
        if start < (last := min(stop, self._base.shape[0])):
            values[: last - start] = read_floats(self._base, start, last, scratch)
        if (inside := (start <= self._ids) & (self._ids < stop)).any():
            trained = self._values.array()[inside]
            values[self._ids[inside] - start] = to_floats(trained, self._values.stored.dtype, scratch)
        return values

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        if start < (last := min(stop, self._base.shape[0])):
            yield from self._base.spans(start, last)
        yield from self._values.spans(start)
