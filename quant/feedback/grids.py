"""The values that each block type can hold, and which scales to try for it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# The fields of `Trial` in csrc/feedback/group.h.
_Trial = tuple[float, float, float, float, float]

SUPER_BLOCK = 256
UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, eq=False)
class Grid:
    """A weight is `scale * level - offset`, with one scale and offset for each `group` columns of a row.

    With a `scale_range`, those are integers in it, times a unit that 256 columns share.
    `reach` is the largest scale that the unit allows, relative to the one that spans the widest group.
    """

    group: int
    lowest: int
    highest: int
    trials: Floats
    scale_range: tuple[int, int] | None = None
    reach: float = 1.0

    @property
    def has_offset(self) -> bool:
        return self.lowest == 0

    @property
    def uneven(self) -> bool:
        return (self.lowest, self.highest) == (UNEVEN_LEVELS[0], UNEVEN_LEVELS[-1])


def _signed(share: float, steps: range, flipped: range = range(0), refine: bool = True) -> Floats:
    trials: list[_Trial] = [(step, share, 0, 0, 0) for step in steps]
    trials += [(step, share, 1, 0, 0) for step in flipped]
    if refine:
        trials += [(step, share / 3, 0, 0, step == -1) for step in (-1, 1)]
    return np.array(trials, np.float32)


def _with_offset(share: float, steps: range, shifts: tuple[float, ...], shift: float) -> Floats:
    trials: list[_Trial] = [(step, share, moved, shift, 0) for step in steps for moved in shifts]
    around = [(step, moved) for step in (-1, 0, 1) for moved in (-1, 0, 1) if step or moved]
    trials += [(step, share / 2, moved, shift / 2, not i) for i, (step, moved) in enumerate(around)]
    return np.array(trials, np.float32)


_NEAR = (-1.0, 0.0, 1.0)
_WIDE = (-1.5, -0.5, 0.5, 1.5)
GRIDS = {
    "q4_0": Grid(32, -8, 7, _signed(0.018, range(-7, 8), range(3, 9))),
    "q5_0": Grid(32, -16, 15, _signed(0.009, range(-5, 10), range(4, 10))),
    "q8_0": Grid(32, -127, 127, _signed(0.002, range(8), refine=False)),
    "q4_1": Grid(32, 0, 15, _with_offset(0.022, range(-5, 2), _WIDE, 0.2)),
    "q5_1": Grid(32, 0, 31, _with_offset(0.011, range(-4, 3), _WIDE, 0.2)),
    "iq4_nl": Grid(32, -127, 113, _signed(0.022, range(-5, 9), range(2, 10))),
    "q2_k": Grid(16, 0, 3, _with_offset(0.08, range(-4, 1), _NEAR, 0.15), (0, 15), 0.9),
    "q3_k": Grid(16, -4, 3, _signed(0.04, range(-5, 5), range(2, 8), refine=False), (-32, 31), 1.04),
    "q4_k": Grid(32, 0, 15, _with_offset(0.022, range(-4, 3), _WIDE, 0.2), (0, 63), 1.03),
    "q5_k": Grid(32, 0, 31, _with_offset(0.011, range(-2, 4), _WIDE, 0.2), (0, 63), 1.04),
    "q6_k": Grid(16, -32, 31, _signed(0.004, range(-1, 15), range(3, 11), refine=False), (-128, 127), 1.08),
    "iq4_xs": Grid(32, -127, 113, _signed(0.022, range(-4, 7), range(1, 8), refine=False), (-32, 31), 1.1),
}
