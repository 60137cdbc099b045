"""Codes of 1 to 8 bits, packed into 32-bit words from the lowest bit up."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.source.quantized.weight_parts import blocks_in
from ggufsmith.source.stored import Span, Stored

Codes = NDArray[np.uint8]


def unpack_bits(words: NDArray[Any], bits: int) -> Codes:
    """Each row of `words` as one stream of bits, cut into codes."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        wide = stream.astype("<u2")
        wide |= wide << 4
        wide &= 0x0F0F
        return wide.view(np.uint8)
    count = stream.shape[1] * 8 // bits
    single = np.unpackbits(stream, axis=1, count=count * bits, bitorder="little")
    codes = np.zeros((len(stream), count), np.uint8)
    for place in range(bits):
        codes |= single[:, place::bits] << place
    return codes


class PackedInRows(Stored):
    """Neighbours in a row share a word."""

    __slots__ = ("_bits", "_words", "shape")
    dtype = "u8"

    def __init__(self, words: Stored, bits: int, columns: int) -> None:
        self.shape = (*words.shape[:-1], columns)
        self._words = words
        self._bits = bits

    def read(self, start: int, stop: int, scratch: Scratch) -> Codes:
        return unpack_bits(self._words.read(start, stop, scratch), self._bits)[:, : self.shape[-1]]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        return self._words.spans(start, stop)


class PackedInColumns(Stored):
    """A matrix whose neighbours in a column share a word. Each 32 rows fill `bits` rows of words."""

    __slots__ = ("_bits", "_words", "shape")
    dtype = "u8"

    def __init__(self, words: Stored, bits: int, rows: int) -> None:
        self.shape = (rows, words.shape[1])
        self._words = words
        self._bits = bits

    def read(self, start: int, stop: int, scratch: Scratch) -> Codes:
        codes = self._unpack(self._words.read(*self._word_rows(start, stop), scratch))
        return codes[start % 32 : start % 32 + stop - start]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        return self._words.spans(*self._word_rows(start, stop))

    def _unpack(self, words: NDArray[Any]) -> Codes:
        return unpack_bits(words.T, self._bits).T

    def _word_rows(self, start: int, stop: int) -> tuple[int, int]:
        return start // 32 * self._bits, min(blocks_in(stop, 32) * self._bits, self._words.shape[0])
