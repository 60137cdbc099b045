"""Packing into any type, q8align too. A line is a row's bytes in one plane, or those of interleaved rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.quant import codec, q8align
from ggufsmith.quant.formats import FORMATS


def pack_into(
    values: NDArray[Any],
    planes: Sequence[NDArray[np.uint8]],
    type: str,
    importance: NDArray[Any] | None,
    keep_grid: bool,
    scratch: Scratch,
) -> None:
    """As `codec.pack_into`, with an array of [lines, bytes] for each of the type's planes."""
    if FORMATS[type].encoder != "engine":
        codec.pack_into(values, planes[0], type, importance, keep_grid)
        return
    whole = [plane if plane.flags.c_contiguous else scratch.empty(plane.shape, np.uint8) for plane in planes]
    rows = len(values)
    q8align.pack_into(values, whole[0].reshape(rows, -1), whole[1].view(np.float32).reshape(rows, -1))
    for plane, filled in zip(planes, whole, strict=True):
        if plane is not filled:
            plane[:] = filled


def round_trip(rows: NDArray[Any], type: str) -> NDArray[np.float32]:
    """The values that any number of rows would have once stored."""
    if FORMATS[type].encoder != "engine":
        return codec.unpack(codec.pack(rows, type), type)
    return q8align.unpack(*q8align.pack(np.repeat(rows, 2, axis=0)))[::2]
