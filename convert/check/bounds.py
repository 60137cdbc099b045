"""The error that each type allows.

Errors are sums of squares over runs of 32 weights. A block type spreads its levels over the largest magnitude
in a run, so its step is that magnitude over `Grid.steps`. Rounding to the nearest level leaves an error that
is uniform over one step, which is 0.29 steps RMS. The bounds are stated in the same unit.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.header import MetaValue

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

    def of(self, grid: Grid, peak_squares: NDArray[Any], energy: NDArray[Any]) -> NDArray[Any]:
        """The squared error allowed, given sums of the runs' squared peaks and of the squared weights."""
        limit: NDArray[Any] = np.minimum(
            peak_squares * (RUN * (self.steps / grid.steps) ** 2), energy * self.share**2
        )
        return limit


# A run inside this limit passes at once. The few others are examined with their whole block.
ORDINARY_RUN = Limit(0.45, 0.6)
# A block that is examined, and whose weights kept their order. Importance weights let an encoder give up the
# columns that matter little.
ORDERED_BLOCK = {Rounding.NEAREST: Limit(1.0, 0.8), Rounding.IMPORTANCE: Limit(4.0, 0.95)}
MATRIX = {
    Rounding.NEAREST: Limit(0.36, 0.85),
    Rounding.IMPORTANCE: Limit(0.6, 0.85),
    Rounding.ERROR_FEEDBACK: Limit(2.0, 0.95),
}
# Data that suits a type badly passes if our own encoder does about as badly on it.
OWN_ENCODING_MARGIN = 1.1
# Error feedback and codebook types keep no order and no bound on one block, so there a run is wrong only if
# its squared error is this many times the energy of itself and of an average run together.
WILD_RUN = 4.0


def scale_grain(grid: Grid) -> float:
    """The error of a weight whose scale is too small for f16 to hold precisely."""
    return grid.reach * _F16_GRAIN


def codebook_share(bits_per_weight: float) -> float:
    """The relative RMS error allowed to a matrix of a type without a grid, such as IQ2_XS.

    No code of Gaussian weights does better than 2 ** -bits, and ggml's come within twice that.
    """
    return min(0.95, 3 * 2**-bits_per_weight)
