"""The error that each type allows.

Errors are sums of squares over runs of 32 weights. A block type spreads its levels over the largest magnitude
in a run, so its step is that magnitude over `Grid.steps`. Rounding to the nearest level leaves an error that
is uniform over one step, which is 0.29 steps RMS. The bounds are stated in the same unit.
"""

import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.gguf_io.header import MetaValue
from ggufsmith.quant.formats import FORMATS

Sums = NDArray[Any]

RUN = 32
ROUNDING_KEY = "ggufsmith.rounding"
# Half the spacing of the smallest f16 numbers, which is how far a tiny scale may be off.
_F16_GRAIN = 2.0**-25


class Rounding(enum.Enum):
    """How a file's weights were rounded, which decides how far they may lie from the source's."""

    NEAREST = "nearest"
    IMPORTANCE = "importance"
    ERROR_FEEDBACK = "error-feedback"


def rounding_of(metadata: Mapping[str, MetaValue]) -> Rounding:
    stated = metadata.get(ROUNDING_KEY)
    if isinstance(stated, str) and stated == Rounding.ERROR_FEEDBACK.value:
        return Rounding.ERROR_FEEDBACK
    weighted = any(key.startswith("quantize.imatrix.") for key in metadata)
    return Rounding.IMPORTANCE if weighted else Rounding.NEAREST


class Grid(NamedTuple):
    """A type whose weights each round to one of a block's levels."""

    steps: float  # between zero and the largest magnitude
    shared: int  # weights that share one set of levels
    reach: int  # the largest multiple of an f16 scale that a weight can be


GRIDS = {
    "q8_0": Grid(127, 32, 127),
    "q8align": Grid(127, 32, 0),
    "q6_k": Grid(32, 16, 32 * 128),
    "q5_0": Grid(16, 32, 16),
    "q5_1": Grid(15.5, 32, 32),
    "q5_k": Grid(15.5, 32, 32 * 63),
    "q4_0": Grid(8, 32, 8),
    "q4_1": Grid(7.5, 32, 16),
    "q4_k": Grid(7.5, 32, 16 * 63),
    # Their levels are uneven, so these three are the steps of an even grid with the same error.
    "iq4_nl": Grid(8, 32, 127),
    "iq4_xs": Grid(8, 32, 127 * 32),
    "mxfp4": Grid(4.5, 32, 0),
    "q3_k": Grid(4, 16, 4 * 32),
    "q2_k": Grid(1.8, 16, 4 * 15),
    "tq1_0": Grid(0.7, 256, 1),
    "tq2_0": Grid(0.7, 256, 1),
}

# A float type's error, relative and absolute: half a unit in the last place. f32 leaves room for a sum, such
# as a LoRA merge, that was taken in another order.
FLOAT_ERRORS = {"f32": (2.0**-20, 0.0), "f16": (2.0**-11, _F16_GRAIN), "bf16": (2.0**-8, 0.0)}


class Limit(NamedTuple):
    """An RMS error, in steps and as a share of the source's RMS. Both must hold."""

    steps: float
    share: float

    def of(self, grid: Grid, peak_squares: Sums, energy: Sums) -> Sums:
        """The squared error allowed, given sums of the runs' squared peaks and of the squared weights."""
        limit: Sums = np.minimum(
            peak_squares * (RUN * (self.steps / grid.steps) ** 2), energy * self.share**2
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
_EVEN_GRIDS = ("q4_0", "q5_0", "q3_k", "q6_k")
_WEIGHTED_BLOCK_SHARE = {True: 0.9, False: 8.0}
_WEIGHTED_MATRIX_SHARE = 0.3
TERNARY_TYPES = ("tq1_0", "tq2_0")
_IGNORING_IMPORTANCE = ("q8_0", "q8align", *TERNARY_TYPES)
# Data that suits a type badly passes if our own encoder does about as badly on it.
OWN_ENCODING_MARGIN = 1.1
# Error feedback and codebook types keep no order and no bound on one block, so there a run is wrong only if
# its squared error is this many times the energy of itself and of an average run together.
WILD_RUN = 4.0


def block_limit(type: str, rounding: Rounding, peak_squares: Sums, energy: Sums, size: int) -> Sums:
    """The squared error allowed to blocks of `size` weights that kept their order."""
    grid = GRIDS[type]
    # A tiny scale is one that f16 cannot hold precisely.
    grain = size * (grid.reach * _F16_GRAIN) ** 2
    if rounding is Rounding.IMPORTANCE and type not in _IGNORING_IMPORTANCE:
        return grain + energy * _WEIGHTED_BLOCK_SHARE[type in _EVEN_GRIDS] ** 2
    return grain + _ORDERED_BLOCK.of(grid, peak_squares, energy)


def matrix_limit(type: str, rounding: Rounding, peak_squares: float, energy: float) -> float:
    """The squared error allowed to a whole matrix."""
    if type in FLOAT_ERRORS or type in TERNARY_TYPES:
        return math.inf  # the check of each block is already as tight as it can be
    if type not in GRIDS:
        # No code of Gaussian weights has a relative error under 2 ** -bits, and ggml's have about twice that.
        return energy * min(0.95, 3 * math.pow(2, -FORMATS[type].bits_per_weight)) ** 2
    limit = _FEEDBACK_MATRIX if rounding is Rounding.ERROR_FEEDBACK else _MATRIX
    allowed = float(limit.of(GRIDS[type], np.array(peak_squares), np.array(energy)))
    if rounding is not Rounding.NEAREST and type not in _IGNORING_IMPORTANCE:
        allowed += energy * _WEIGHTED_MATRIX_SHARE**2
    return allowed
