"""The error that each type allows.

Errors are sums of squares over runs of 32 weights. A block type spreads its levels over the largest magnitude
in a run, so its step is that magnitude over `Levels.steps`. Rounding to the nearest level leaves an error
that is uniform over one step, which is 0.29 steps RMS. The bounds are stated in the same unit.
"""

import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.gguf_io import keys
from ggufsmith.gguf_io.header import MetaValue
from ggufsmith.quant.formats import F16_GRAIN, FORMATS, Format, Levels

Sums = NDArray[Any]

RUN = 32


class Rounding(enum.Enum):
    """How a file's weights were rounded, which decides how far they may lie from the source's."""

    NEAREST = "nearest"
    IMPORTANCE = "importance"
    ERROR_FEEDBACK = keys.ERROR_FEEDBACK
    # By error feedback, with a record of the result that stands in for every bound.
    RECORDED = "recorded"


def rounding_of(metadata: Mapping[str, MetaValue], *, calibrated: bool) -> Rounding:
    """For a tensor of this file. `calibrated` is whether a calibration would have solved it."""
    stated = metadata.get(keys.ROUNDING)
    if calibrated and isinstance(stated, str) and stated == Rounding.ERROR_FEEDBACK.value:
        return Rounding.ERROR_FEEDBACK
    weighted = any(key.startswith("quantize.imatrix.") for key in metadata)
    return Rounding.IMPORTANCE if weighted else Rounding.NEAREST


class Limit(NamedTuple):
    """An RMS error, in steps and as a share of the source's RMS. Both must hold."""

    steps: float
    share: float

    def of(self, levels: Levels, peak_squares: Sums, energy: Sums) -> Sums:
        """The squared error allowed, given sums of the runs' squared peaks and of the squared weights."""
        limit: Sums = np.minimum(
            peak_squares * (RUN * (self.steps / levels.steps) ** 2), energy * self.share**2
        )
        return limit


# A run inside this limit passes at once. The few others are examined with their whole block.
ORDINARY_RUN = Limit(0.45, 0.6)
# A block that is examined, and whose weights kept their order. q4_0 clips its top level by a whole step.
_ORDERED_BLOCK = Limit(1.0, 0.8)
_MATRIX = Limit(0.36, 0.85)
_FEEDBACK_MATRIX = Limit(2.0, 0.95)
# Where one column matters a million times more than the rest, as happens, an encoder fits a block's scale to
# that weight alone. On an even grid around zero that moves the scale by half at most, on others by more.
_WEIGHTED_BLOCK_SHARE = {True: 0.9, False: 8.0}
_WEIGHTED_MATRIX_SHARE = 0.3
# Data that suits a type badly passes if our own encoder does about as badly on it.
OWN_ENCODING_MARGIN = 1.1
# Error feedback and codebook types keep no order and no bound on one block, so there a run is wrong only if
# its squared error is this many times the energy of itself and of an average run together.
WILD_RUN = 4.0
# Or this many times their expected error, which is the lower limit from 6 bits up.
WILD_RUN_ERRORS = 24.0**2
# In squared peaks, the error of a run of a codebook type whose weights all became about as large as its peak.
STRETCHED_RUN = 1.25 * RUN
_UNIFORM_ERROR = Limit(12**-0.5, 0.7)
# q4_0's squared error on Gaussian weights, which is the unit of `Format.gaussian_error`.
_Q4_0_ERROR = 0.0074
# `Levels.reach` for the types that have no levels.
_CODEBOOK_REACH = 512
# The most that a codebook's RMS error in a matrix may be over the expected one.
_CODEBOOK_MARGIN = 1.7
# With importance a codebook gives up the columns that hardly count, which in some experts are many.
_WEIGHTED_CODEBOOK_SHARE = 0.4


def expected_error(entry: Format, peak_squares: Sums, energy: Sums) -> Sums:
    """About the squared error that plain rounding leaves."""
    if entry.levels is not None:
        return _UNIFORM_ERROR.of(entry.levels, peak_squares, energy)
    if math.isfinite(entry.gaussian_error):
        return energy * (entry.gaussian_error * _Q4_0_ERROR)
    # No code of Gaussian weights has a relative error under 2 ** -bits, and ggml's have about 1.8 times that.
    return energy * min(0.7, 1.8 * math.pow(2, -entry.bits_per_weight)) ** 2


def grain(entry: Format) -> float:
    """How far a weight may be off because its scale is too small for f16 to hold precisely."""
    return (_CODEBOOK_REACH if entry.levels is None else entry.levels.reach) * F16_GRAIN


def block_limit(levels: Levels, weighted: bool, peak_squares: Sums, energy: Sums, size: int) -> Sums:
    """The squared error allowed to blocks of `size` weights that kept their order."""
    slack = size * (levels.reach * F16_GRAIN) ** 2
    if weighted:
        return slack + energy * _WEIGHTED_BLOCK_SHARE[levels.even] ** 2
    return slack + _ORDERED_BLOCK.of(levels, peak_squares, energy)


def matrix_limit(type: str, rounding: Rounding, peak_squares: float, energy: float) -> float:
    """The squared error allowed to a whole matrix."""
    entry = FORMATS[type]
    if entry.float_error or entry.ternary:
        return math.inf  # the check of each block is already as tight as it can be
    if entry.levels is None:
        expected = float(expected_error(entry, np.array(peak_squares), np.array(energy)))
        given_up = 0 if rounding is Rounding.NEAREST else _WEIGHTED_CODEBOOK_SHARE**2 * energy
        return min(0.95**2 * energy, _CODEBOOK_MARGIN**2 * expected + given_up)
    limit = _FEEDBACK_MATRIX if rounding is Rounding.ERROR_FEEDBACK else _MATRIX
    allowed = float(limit.of(entry.levels, np.array(peak_squares), np.array(energy)))
    if rounding is not Rounding.NEAREST and entry.uses_importance:
        allowed += energy * _WEIGHTED_MATRIX_SHARE**2
    return allowed
