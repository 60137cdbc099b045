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
_BATCH = 8
# Rounding shrinks weights. The plain encoder undoes this share of that. Error feedback counts the squared
# error along the target this much extra, which with a type's `stretch` also undoes about half.
_RESTORED = 0.5
_SHRINKAGE_COST = 1.0
_building = threading.Lock()


class Signs(IntEnum):
    """As in csrc/codebooks/codebooks.h."""

    FREE = 0
    EVEN = 1
    GROUP_SHIFT = 2
    OCTET_SHIFT = 3


class Cells(NamedTuple):
    """Each weight of a codeword falls into one of a few bins, and together they name a cell."""

    bins: int  # evenly spaced, with their middles from the lowest level to the highest
    listed: int  # codewords in a cell's shortlist, a multiple of 8; the plain encoder scores only 16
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
    # How many stored scales error feedback tries, and what it multiplies targets by to choose codewords.
    feedback_trials: int
    stretch: float
    # The largest scale that error feedback's unit allows, relative to the widest group's likely one.
    reach: float = 1.2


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
        "=13i9f24s",
        *(ggml_id, gguf.GGML_QUANT_SIZES[type][1], size, book.group, book.signs, book.top_scale, count),
        *(cells.bins, cells.bins**size, cells.listed, cells.quick, book.trials, book.feedback_trials),
        *(book.gain, levels[0], (levels[-2] - levels[0]) / (len(levels) - 2)),
        (cells.bins - 1) / (len(levels) - 1),
        *(book.usual_level, book.trial_ratio, _RESTORED, book.stretch, _SHRINKAGE_COST),
        levels.astype(np.int8).tobytes(),
    )
    return b"".join(
        (head, codewords.tobytes(), indices.tobytes(), words[_shortlists(ranks, cells)].tobytes())
    )


def _shortlists(ranks: NDArray[np.intp], cells: Cells) -> NDArray[np.int32]:
    """For each cell, the codewords nearest to its middle, in order. Integers, so all machines agree."""
    count, size = ranks.shape
    middles = (16 * ranks.max() * np.arange(cells.bins) // (cells.bins - 1)).astype(np.int32)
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
    return (nearest % np.int32(count)).reshape(-1, cells.listed // _BATCH, _BATCH).swapaxes(0, 1)
