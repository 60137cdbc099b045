"""Tensors as they lie in a file, and the simplest things made of them."""

import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import Source, View
from ggufsmith.base.bounded_cache import Allowance, Kept
from ggufsmith.base.scratch import Scratch
from ggufsmith.source import view_reading
from ggufsmith.source.elements import CARRIERS, Floats, row_count, row_length, to_floats
from ggufsmith.source.prefetch import prefetching
from ggufsmith.source.stored import ByteFile, Span, Stored

SMALL_READS_BUDGET = 16 << 20
_WHOLE_TENSORS = Allowance(48 << 20)


class WeightFile(ByteFile, Protocol):
    """A `ByteFile` of known size, whose `str` names it in messages."""

    @property
    def size(self) -> int: ...


class RawTensor(Stored):
    """Contiguous elements of any type in `elements.CARRIERS`. Only float ones leave this package."""

    __slots__ = ("dtype", "file", "offset", "shape")

    def __init__(self, file: ByteFile, offset: int, shape: tuple[int, ...], dtype: str) -> None:
        self.file = file
        self.offset = offset
        self.shape = shape
        self.dtype = dtype

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return RawTensor, (self.file, self.offset, self.shape, self.dtype)

    def read(self, start: int, stop: int, scratch: Scratch) -> NDArray[Any]:
        carrier, columns = CARRIERS[self.dtype], row_length(self.shape)
        rows = scratch.empty((stop - start, columns), carrier)
        if rows.size:
            self.file.read_into(self.offset + start * columns * carrier.itemsize, rows.data.cast("B"))
        return rows

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        row_bytes = row_length(self.shape) * CARRIERS[self.dtype].itemsize
        yield Span(self.file, self.offset + start * row_bytes, (stop - start) * row_bytes)


class Widened(Stored):
    """A tensor of an unusual element type, as f32."""

    dtype = "f32"

    def __init__(self, inner: Stored) -> None:
        self.inner = inner
        self.shape = inner.shape

    def read(self, start: int, stop: int, scratch: Scratch) -> Floats:
        return read_floats(self.inner, start, stop, scratch)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        return self.inner.spans(start, stop)


class Indices(Widened):
    """Whole numbers that a file holds as i32."""

    @property
    def native(self) -> str:
        return "i32"

    def read_blocks(self, start: int, stop: int, scratch: Scratch) -> NDArray[np.uint8]:
        return self.read(start, stop, scratch).astype("<i4").view(np.uint8)


class Whole:
    """A tensor that every tile of another needs a part of, so it is read once and kept for a while."""

    __slots__ = ("_kept", "stored")

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._kept: Kept[NDArray[Any]] = Kept()

    def array(self) -> NDArray[Any]:
        """[rows, row length], in the tensor's own element type."""
        size = math.prod(self.stored.shape) * CARRIERS[self.stored.dtype].itemsize
        return self._kept.get(lambda: read_all(self.stored), _WHOLE_TENSORS, size + 1024)

    def spans(self, start: int) -> Iterator[Span]:
        """The tile that starts at row 0 is the one that pays for the read."""
        return self.stored.spans(0, row_count(self.stored.shape)) if start == 0 else iter(())


class Viewed(Stored):
    """A view of one stored tensor, as a tensor. Give a `Whole` if each row of the view needs all of it."""

    __slots__ = ("_base", "_rows", "dtype", "shape")

    def __init__(self, view: View, base: Stored | Whole) -> None:
        self.shape = view.shape
        self.dtype = (base.stored if isinstance(base, Whole) else base).dtype
        self._rows = view.reshape(row_count(view.shape), row_length(view.shape))
        self._base = base

    def read(self, start: int, stop: int, scratch: Scratch) -> NDArray[Any]:
        base, box = self._base, ((start, stop), (0, self._rows.shape[1]))
        rows = scratch.empty(view_reading.extents(box), CARRIERS[self.dtype])
        rows[...] = view_reading.gather(
            self._rows,
            box,
            lambda _, a, b: base.array()[a:b] if isinstance(base, Whole) else base.read(a, b, scratch),
        )
        return rows

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        if isinstance(self._base, Whole):
            return self._base.spans(start)
        return view_reading.spans(self._rows, {"": self._base}, ((start, stop), (0, self._rows.shape[1])))


def transposed(matrix: Stored) -> Stored:
    return Viewed(_transposed_view(matrix.shape), Whole(matrix))


# A checkpoint may have 100,000 such tensors, of a few shapes.
@functools.lru_cache(maxsize=64)
def _transposed_view(shape: tuple[int, ...]) -> View:
    return Source("", shape).transposed()


def rows_from(tensor: Stored, first: int, shape: tuple[int, ...]) -> Stored:
    rows = Source("", (row_count(tensor.shape), row_length(tensor.shape)))
    return Viewed(rows.slice(0, first, first + row_count(shape)).reshape(*shape), tensor)


def read_floats(tensor: Stored, start: int, stop: int, scratch: Scratch) -> Floats:
    """Rows as f32, in an array that the caller may change."""
    return to_floats(tensor.read(start, stop, scratch), tensor.dtype, scratch)


def read_all(tensor: Stored) -> NDArray[Any]:
    return tensor.read(0, row_count(tensor.shape), Scratch())


def read_many(tensors: Sequence[Stored]) -> Generator[NDArray[Any]]:
    """Small tensors in turn, with few requests if they are remote."""
    spans = (span for tensor in tensors for span in tensor.spans(0, row_count(tensor.shape)))
    with prefetching(spans, SMALL_READS_BUDGET):
        yield from map(read_all, tensors)


def read_bytes_at(file: ByteFile, offset: int, length: int) -> bytes:
    buffer = np.empty(length, np.uint8)
    file.read_into(offset, buffer.data)
    return buffer.tobytes()
