"""The size of every ggml tensor type.

The table is written out because gguf's is slow to import, lags ggml, and is wrong for q8_1.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ggufsmith.quant.errors import QuantError


class Format(NamedTuple):
    name: str
    ggml_id: int
    # Weights in one block, and the bytes that they take.
    block: int
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block


FORMATS: Mapping[str, Format] = {
    entry.name: entry
    for entry in (
        Format("f32", 0, 1, 4),
        Format("f16", 1, 1, 2),
        Format("q4_0", 2, 32, 18),
        Format("q4_1", 3, 32, 20),
        Format("q5_0", 6, 32, 22),
        Format("q5_1", 7, 32, 24),
        Format("q8_0", 8, 32, 34),
        Format("q8_1", 9, 32, 36),
        Format("q2_k", 10, 256, 84),
        Format("q3_k", 11, 256, 110),
        Format("q4_k", 12, 256, 144),
        Format("q5_k", 13, 256, 176),
        Format("q6_k", 14, 256, 210),
        Format("q8_k", 15, 256, 292),
        Format("iq2_xxs", 16, 256, 66),
        Format("iq2_xs", 17, 256, 74),
        Format("iq3_xxs", 18, 256, 98),
        Format("iq1_s", 19, 256, 50),
        Format("iq4_nl", 20, 32, 18),
        Format("iq3_s", 21, 256, 110),
        Format("iq2_s", 22, 256, 82),
        Format("iq4_xs", 23, 256, 136),
        Format("i8", 24, 1, 1),
        Format("i16", 25, 1, 2),
        Format("i32", 26, 1, 4),
        Format("i64", 27, 1, 8),
        Format("f64", 28, 1, 8),
        Format("iq1_m", 29, 256, 56),
        Format("bf16", 30, 1, 2),
        Format("tq1_0", 34, 256, 54),
        Format("tq2_0", 35, 256, 66),
        Format("mxfp4", 39, 32, 17),
        Format("nvfp4", 40, 64, 36),
        Format("q1_0", 41, 128, 18),
        Format("q2_0", 42, 64, 18),
        Format("f8_e4m3", 43, 1, 1),
    )
}
_BY_ID = {entry.ggml_id: entry for entry in FORMATS.values()}

FLOAT_TYPES = ("f32", "f16", "bf16")
# Block types that our own kernels write and read.
KERNEL_TYPES = (
    *("q8_0", "q4_0", "q4_1", "q5_0", "q5_1"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs", "mxfp4"),
)
ENCODABLE = (*FLOAT_TYPES, *KERNEL_TYPES, "tq1_0", "tq2_0")


def by_name(type: str) -> Format:
    if type not in FORMATS:
        raise QuantError(f"{type!r} is not a ggml type; the known ones are {', '.join(FORMATS)}")
    return FORMATS[type]


def by_id(ggml_id: int) -> Format:
    if ggml_id not in _BY_ID:
        raise QuantError(f"ggml type number {ggml_id} is unknown: it was retired, or is newer than ggufsmith")
    return _BY_ID[ggml_id]


def row_bytes(type: str, cols: int) -> int:
    entry = by_name(type)
    if cols % entry.block:
        raise QuantError(f"rows of {cols} values do not divide into {type}'s blocks of {entry.block}")
    return cols // entry.block * entry.block_bytes


def row_length(type: str, size: int) -> int:
    """How many values a row of `size` bytes holds."""
    entry = by_name(type)
    if size % entry.block_bytes:
        raise QuantError(f"rows of {size} bytes do not divide into {type}'s blocks of {entry.block_bytes}")
    return size // entry.block_bytes * entry.block


def nbytes(type: str, shape: Sequence[int]) -> int:
    return math.prod(shape[:-1]) * row_bytes(type, shape[-1] if shape else 1)
