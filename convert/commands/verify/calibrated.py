"""The checks of a matrix that was rounded with error feedback, which may move any one weight far."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.commands.verify import bounds
from ggufsmith.commands.verify.blocks import Tally, own_sums
from ggufsmith.quant import codec
from ggufsmith.quant.formats import FORMATS
from ggufsmith.source.gguf_tensors import GgufTensor

_CHECKED_BYTES = 1 << 22
# The source's weights may be off by this share of themselves: by a sum that was taken in another order, as
# in a LoRA merge, or by being saved in bf16.
SUMMING, SAVING = 2.0**-20, 2.0**-9
# The rows that `calmest_error` needs, and takes at most.
LEAST_ROWS, MOST_ROWS = 32, 512
CALMEST_LIMIT = 1.25


def checksum(tensor: GgufTensor, start: int, stop: int) -> int:
    """The CRC-32 of these rows' bytes."""
    step, scratch, crc = max(1, _CHECKED_BYTES * math.prod(tensor.shape[:-1]) // tensor.nbytes), Scratch(), 0
    for first in range(start, stop, step):
        scratch.reset()
        crc = zlib.crc32(tensor.read_blocks(first, min(first + step, stop), scratch).data, crc)
    return crc


def has_recorded_error(tally: Tally, recorded: float, precision: float) -> bool:
    """Whether the source is, to this precision, the one that the error was measured against."""
    by_chance = 12 * precision * math.sqrt(tally.totals.variance)
    return abs(tally.error - recorded) <= precision**2 * tally.energy + by_chance + 1e-6 * recorded


def calmest_error(blocks: NDArray[np.uint8], type: str, source: NDArray[Any], *, coupled: bool) -> float:
    """The error where it is least, as a multiple of plain rounding's. It is for files with no record.

    The columns that were rounded first took on no errors of others, so theirs is near 1, whatever became of
    the rest. If rows were `coupled`, that holds for the first rows only. A source that differs throughout,
    as by a LoRA, adds to the error there as anywhere.
    """
    own = own_sums(source, type)
    if own is None:
        return 1.0
    error, energy, peak = codec.compare(blocks, type, source)
    least = 0.1 * bounds.expected_error(FORMATS[type], peak * peak, energy) + np.finfo(np.float32).tiny
    ratios = np.log(np.maximum(error, least) / np.maximum(own[0], least))
    if coupled:
        ratios = ratios[np.argsort(ratios.mean(axis=1))[: len(ratios) // 4]]
    return math.exp(ratios.mean(axis=0).min() / 2)
