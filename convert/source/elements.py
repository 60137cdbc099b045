"""The element types that checkpoints hold, and their values as f32."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.quant import codec

Floats = NDArray[np.float32]

PLAIN_FLOATS = ("f32", "f16", "bf16")
FP8 = ("f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz")

# numpy lacks bf16 and the 8-bit floats, so those are carried as their bits.
CARRIERS: dict[str, np.dtype[Any]] = {
    **{f"f{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{sign}{bits}": np.dtype(f"<{sign}{bits // 8}") for sign in "iu" for bits in (8, 16, 32, 64)},
    **dict.fromkeys((*FP8, "f8_e8m0", "bool"), np.dtype("u1")),
    "bf16": np.dtype("<u2"),
}

TORCH_NAMES = {
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "bf16",
    "bool": "bool",
    "float8_e4m3fn": "f8_e4m3",
    "float8_e5m2": "f8_e5m2",
    "float8_e4m3fnuz": "f8_e4m3fnuz",
    "float8_e5m2fnuz": "f8_e5m2fnuz",
    "float8_e8m0fnu": "f8_e8m0",
}

# The sixteen values of a 4-bit float, as MXFP4 and NVFP4 number them.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

# `take` first widens its indices to 64 bits; this many stay in the cache.
_LOOKUP_STEP = 1 << 15


def row_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1])


def row_length(shape: tuple[int, ...]) -> int:
    return shape[-1] if shape else 1


def to_floats(bits: NDArray[Any], dtype: str, scratch: Scratch) -> Floats:
    """A new contiguous f32 array with the values of `bits`, which the caller may change."""
    out = scratch.empty(bits.shape, np.float32)
    if dtype in PLAIN_FLOATS:
        codec.to_f32(bits, out=out)
    elif not dtype.startswith("f8"):
        with np.errstate(over="ignore"):
            np.copyto(out, bits, casting="unsafe")
    else:
        byte_values(dtype).take(bits, out=out, mode="clip")
    return out


def nibble_values(packed: NDArray[np.uint8], values: Floats, scratch: Scratch, *, high_first: bool) -> Floats:
    """`values` at each half of each byte, so the last axis doubles."""
    byte = np.arange(256)
    halves = [values[byte >> 4], values[byte & 15]] if high_first else [values[byte & 15], values[byte >> 4]]
    out = scratch.empty((*packed.shape[:-1], 2 * packed.shape[-1]), np.float32)
    table = np.stack(halves, axis=1).view(np.uint64).reshape(-1)
    codes, pairs = packed.reshape(-1), out.reshape(-1).view(np.uint64)
    for start in range(0, codes.size, _LOOKUP_STEP):
        part = slice(start, start + _LOOKUP_STEP)
        table.take(codes[part], out=pairs[part], mode="clip")
    return out


@cache
def byte_values(dtype: str) -> Floats:
    """What each of the 256 bytes stands for, in a type of one byte."""
    if not dtype.startswith("f8"):
        return np.arange(256, dtype=np.uint8).view(CARRIERS[dtype]).astype(np.float32)
    code = np.arange(256)
    if dtype == "f8_e8m0":
        return np.append(np.ldexp(1.0, code[:255] - 127), np.nan).astype(np.float32)
    mantissa_bits = 3 if "e4m3" in dtype else 2
    unsigned_zero = dtype.endswith("fnuz")
    bias = (1 << (6 - mantissa_bits)) - 1 + unsigned_zero
    exponent, mantissa = (code & 127) >> mantissa_bits, code % (1 << mantissa_bits)
    values = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    if unsigned_zero:
        values[128] = np.nan
    elif mantissa_bits == 3:
        values[code & 127 == 127] = np.nan
    else:
        values[exponent == 31] = np.where(mantissa[exponent == 31], np.nan, np.inf)
    signed: Floats = np.where(code > 127, -values, values).astype(np.float32)
    return signed
