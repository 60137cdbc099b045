"""What the rest of the package needs from a tensor, wherever it is kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch


class ByteFile(Protocol):
    """A local or remote file. Picklable, opened on first use, and safe to read from many threads."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises one of our errors."""

    def release(self, offset: int, length: int) -> None:
        """Says that these bytes will not be read again, so that no cache need keep them."""


class Span(NamedTuple):
    file: ByteFile
    offset: int
    length: int


class Stored(ABC):
    """A source tensor, read by rows. A row is a run along the last axis, counted over all other axes."""

    __slots__ = ()

    shape: tuple[int, ...]
    # What `read` gives: "f32", "f16" or "bf16" (as uint16). A decoder gives "f32".
    dtype: str

    @property
    def native(self) -> str | None:
        """The ggml block type that `read_blocks` gives without rounding, if there is one."""
        return None

    @abstractmethod
    def read(self, start: int, stop: int, scratch: Scratch) -> NDArray[Any]:
        """Rows `start` to `stop` as a [rows, shape[-1]] array, which the caller must not change."""

    def read_blocks(self, start: int, stop: int, scratch: Scratch) -> NDArray[np.uint8]:
        """The same rows as [rows, bytes] of `native` blocks."""
        raise TypeError(f"{type(self).__name__} holds no ggml blocks")

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """The bytes that reading these rows touches, for prefetching and for releasing the page cache."""
        return iter(())
