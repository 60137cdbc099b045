"""What rounding a band of rows takes in every type. A band is held transposed, as [columns, rows]."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.quant.errors import RangeError
from ggufsmith.quant.feedback.factoring import Factor
from ggufsmith.quant.feedback.grids import Floats

PANEL = 128
_F16_MAX = 65504.0
_F16_LEAST = 2.0**-24


class Band(NamedTuple):
    blocks: NDArray[np.uint8]
    # [columns in rounding order, rows]
    errors: Floats
    loss: Floats


def to_f16(values: Floats) -> NDArray[np.float16]:
    if not (np.abs(values) <= _F16_MAX).all():
        raise RangeError("a block's scale overflows f16")
    return values.astype(np.float16)


def storable_units(units: Floats) -> Floats:
    """A subnormal f16 is coarse, and rounding it down would clip the largest weights."""
    raised = np.copysign(np.ceil(np.abs(units) / _F16_LEAST), units) * _F16_LEAST
    return to_f16(np.where(np.abs(units) < 1024 * _F16_LEAST, raised, units)).astype(np.float32)


def carried_errors(factor: Factor, errors: Floats) -> Iterator[tuple[slice, Floats]]:
    """Each group, and what earlier groups pass on to it. The caller fills in its `errors` before the next."""
    for panel in range(0, len(errors), PANEL):
        from_earlier = factor.shares[panel : panel + PANEL, :panel] @ errors[:panel]
        for start in range(panel, min(panel + PANEL, len(errors)), factor.group):
            group = slice(start, start + factor.group)
            carried = from_earlier[start - panel : group.stop - panel]
            if start > panel:
                carried += factor.shares[group, panel:start] @ errors[panel:start]
            yield group, carried
