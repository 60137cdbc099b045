"""Chosen levels and scales, laid out as ggml's blocks.

Every array here is [blocks, field, rows], the solver's own order, so that numpy's inner loops are long.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.quant.feedback.grids import UNEVEN_LEVELS

Bytes = NDArray[np.uint8]
# Bytes too, but numpy's annotations take any shift for a widening one.
_Bits = NDArray[np.integer[Any]]


class Fields(NamedTuple):
    """`levels`, `scales` and `offsets` count from the least that the type allows."""

    levels: Bytes
    unit: NDArray[np.float16]
    offset_unit: NDArray[np.float16]
    scales: Bytes
    offsets: Bytes


def _halves(values: NDArray[np.float16]) -> Bytes:
    bits = values.view(np.uint16)
    return np.concatenate([bits & 255, bits >> 8], axis=1).astype(np.uint8)


def _planes(values: _Bits, bits: int, run: int) -> _Bits:
    """The low `bits` of each value. A byte holds values that lie `run` apart, the first one lowest."""
    blocks, _, rows = values.shape
    parts = (values & (1 << bits) - 1).reshape(blocks, -1, 8 // bits, run, rows)
    packed = parts[:, :, 0].copy()
    for part in range(1, 8 // bits):
        packed |= parts[:, :, part] * np.uint8(1 << part * bits)
    return packed.reshape(blocks, -1, rows)


def _six_bit_pairs(f: Fields) -> list[_Bits]:
    early: list[_Bits] = [both[:, :4] | both[:, 4:] >> 4 << 6 for both in (f.scales, f.offsets)]
    return [_halves(f.unit), _halves(f.offset_unit), *early, f.scales[:, 4:] & 15 | f.offsets[:, 4:] << 4]


def _table_indices(levels: Bytes) -> _Bits:
    indices = np.zeros(256, np.uint8)
    indices[np.array(UNEVEN_LEVELS) - UNEVEN_LEVELS[0]] = range(16)
    return _planes(indices[levels], 4, 16)


def _five_bits(f: Fields) -> list[_Bits]:
    return [_planes(f.levels >> 4, 1, 1), _planes(f.levels, 4, 16)]


_LAYOUTS: dict[str, Callable[[Fields], list[_Bits]]] = {
    "q4_0": lambda f: [_halves(f.unit), _planes(f.levels, 4, 16)],
    "q4_1": lambda f: [_halves(f.unit), _halves(-f.offset_unit), _planes(f.levels, 4, 16)],
    "q5_0": lambda f: [_halves(f.unit), *_five_bits(f)],
    "q5_1": lambda f: [_halves(f.unit), _halves(-f.offset_unit), *_five_bits(f)],
    "q8_0": lambda f: [_halves(f.unit), f.levels - np.uint8(127)],
    "iq4_nl": lambda f: [_halves(f.unit), _table_indices(f.levels)],
    "q2_k": lambda f: [
        f.scales | f.offsets << 4,
        _planes(f.levels, 2, 32),
        _halves(f.unit),
        _halves(f.offset_unit),
    ],
    "q3_k": lambda f: [
        _planes(f.levels >> 2, 1, 32),
        _planes(f.levels, 2, 32),
        _planes(f.scales, 4, 8),
        _planes(f.scales >> 4, 2, 4),
        _halves(f.unit),
    ],
    "q4_k": lambda f: [*_six_bit_pairs(f), _planes(f.levels, 4, 32)],
    "q5_k": lambda f: [*_six_bit_pairs(f), _planes(f.levels >> 4, 1, 32), _planes(f.levels, 4, 32)],
    "q6_k": lambda f: [
        _planes(f.levels, 4, 64),
        _planes(f.levels >> 4, 2, 32),
        f.scales - np.uint8(128),
        _halves(f.unit),
    ],
    "iq4_xs": lambda f: [
        _halves(f.unit),
        _planes(f.scales >> 4, 2, 1),
        _planes(f.scales, 4, 1),
        _table_indices(f.levels),
    ],
}


def lay_out(fields: Fields, type: str) -> Bytes:
    """[rows, bytes of a row], as a transposed view."""
    blocks = np.concatenate(_LAYOUTS[type](fields), axis=1, dtype=np.uint8)
    return blocks.reshape(-1, blocks.shape[-1]).T
