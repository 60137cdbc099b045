"""How a codebook type's record describes it, and the tables that its kernels search.

The codewords come from the gguf package. The tables are made from them when a type is first used.
"""

import functools
import struct
import threading
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Weights that share a byte of signs, and are rounded together: one codeword of 8, or two of 4.
OCTET = 8
_WORD_BITS = 16
_building = threading.Lock()


class Signs(IntEnum):
    """As in csrc/codebooks/codebooks.h."""

    FREE = 0
    EVEN = 1
    GROUP_SHIFT = 2
    OCTET_SHIFT = 3


class Cells(NamedTuple):
    """Each weight of a codeword falls into one of a few bins, and together they name a cell."""

    bins: int
    # The middle of the first bin and the bins' width, where the levels are 0, 1, 2 and so on.
    first: float
    width: float
    listed: int  # codewords in a cell's shortlist, a multiple of 16
    quick: int  # how many of them are scored to compare scales, a multiple of 4


@dataclass(frozen=True, eq=False)
class Codebook:
    """A weight is `d * gain * (2 * scale + 1) * level`. A block has an f16 d, and each `group` a scale."""

    group: int
    top_scale: int
    gain: float
    signs: Signs
    cells: Cells
    # The level on which the root of a group's sum(x^4) / sum(x^2) usually lands at the best scale.
    usual_level: float
    # The plain encoder's scales: how many it tries, and the ratio between neighbours.
    trials: int
    trial_ratio: float
    # The share of least squares' shrinkage that the plain encoder undoes.
    restored: float
    # Error feedback tries this many stored scales quickly, and the best few again on whole shortlists.
    feedback_trials: int
    finalists: int = 2
    # The largest scale that error feedback's unit allows, relative to the widest group's likely one.
    reach: float = 1.0


def tables(book: Codebook, ggml_id: int) -> bytes:
    """`Codebook` of csrc/codebooks/codebooks.h, and the arrays that follow it."""
    with _building:
        return _tables(book, ggml_id)


@functools.cache
def _tables(book: Codebook, ggml_id: int) -> bytes:
    import gguf

    type = gguf.GGMLQuantizationType(ggml_id)
    holder = getattr(gguf.quants, type.name)
    holder.init_grid()
    codewords = holder.grid.reshape(holder.grid_shape).astype(np.float32)
    count, size = codewords.shape
    levels = np.unique(codewords)
    ranks = np.searchsorted(levels, codewords)
    words = (ranks << _WORD_BITS // size * np.arange(size)).sum(axis=1).astype(np.uint16)
    indices = np.zeros(1 << _WORD_BITS, np.uint16)
    indices[words] = np.arange(count)
    cells = book.cells
    head = struct.pack(
        "=11i8f16s",
        *(ggml_id, gguf.GGML_QUANT_SIZES[type][1], size, book.group, book.signs, book.top_scale, count),
        *(cells.bins, cells.listed, book.trials, cells.quick),
        *(book.gain, levels[0], (levels[-2] - levels[0]) / (len(levels) - 2)),
        *(1 / cells.width, -cells.first / cells.width),
        *(book.usual_level, book.trial_ratio, book.restored),
        levels.astype(np.int8).tobytes(),
    )
    return b"".join(
        (head, codewords.tobytes(), indices.tobytes(), words[_shortlists(ranks, cells)].tobytes())
    )


def _shortlists(ranks: NDArray[np.intp], cells: Cells) -> NDArray[np.int32]:
    """For each cell, the codewords nearest to its middle, in order. Integers, so all machines agree."""
    count, size = ranks.shape
    middles = np.rint(16 * (cells.first + cells.width * np.arange(cells.bins))).astype(np.int32)
    # A distance is kept above the codeword's index, so that no two are equal.
    apart = np.square(middles[:, None] - 16 * ranks.T[:, None].astype(np.int32)) * np.int32(count)
    apart[0] += np.arange(count, dtype=np.int32)
    leading, trailing = (
        functools.reduce(lambda sums, more: (sums[:, None] + more).reshape(-1, count), half)
        for half in (apart[: size // 2], apart[size // 2 :])
    )
    nearest = np.empty((len(leading), len(trailing), cells.listed), np.int32)
    for start, lists in zip(leading, nearest, strict=True):
        lists[...] = np.partition(start + trailing, cells.listed - 1)[:, : cells.listed]
    nearest.sort()
    return nearest % np.int32(count)
