"""How a type's record tells the solver which values a block can hold, and which scales to try."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
# The fields of `Trial` in csrc/feedback/group.h.
_Trial = tuple[float, float, float, float, float]

SUPER_BLOCK = 256
UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Shifts of the offset to try.
NEAR = (-1.0, 0.0, 1.0)
WIDE = (-1.5, -0.5, 0.5, 1.5)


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


def signed(share: float, steps: range, flipped: range = range(0), refine: bool = True) -> Floats:
    trials: list[_Trial] = [(step, share, 0, 0, 0) for step in steps]
    trials += [(step, share, 1, 0, 0) for step in flipped]
    if refine:
        trials += [(step, share / 3, 0, 0, step == -1) for step in (-1, 1)]
    return np.array(trials, np.float32)


def with_offset(share: float, steps: range, shifts: tuple[float, ...], shift: float) -> Floats:
    trials: list[_Trial] = [(step, share, moved, shift, 0) for step in steps for moved in shifts]
    around = [(step, moved) for step in (-1, 0, 1) for moved in (-1, 0, 1) if step or moved]
    trials += [(step, share / 2, moved, shift / 2, not i) for i, (step, moved) in enumerate(around)]
    return np.array(trials, np.float32)
