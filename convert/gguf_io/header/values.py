"""Metadata values. Each carries its GGUF type, so one that is read is written back as it was."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A plain int is a u32 and a plain float an f32. Numpy scalars and arrays have their own types.
MetaValue: TypeAlias = str | bool | int | float | np.generic | list[str] | NDArray[Any]
Metadata: TypeAlias = dict[str, MetaValue]
ByteOrder: TypeAlias = Literal["<", ">"]

STRING_ID = 8
ARRAY_ID = 9
# Bytes that are not UTF-8 are held as lone surrogates, which turn back into the same bytes.
TEXT_ERRORS = "surrogateescape"

_NUMBERS = (
    (0, "u8", np.uint8),
    (1, "i8", np.int8),
    (2, "u16", np.uint16),
    (3, "i16", np.int16),
    (4, "u32", np.uint32),
    (5, "i32", np.int32),
    (6, "f32", np.float32),
    (7, "bool", np.bool_),
    (10, "u64", np.uint64),
    (11, "i64", np.int64),
    (12, "f64", np.float64),
)
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for _, name, kind in _NUMBERS}
TYPE_IDS = {name: number for number, name, _ in _NUMBERS} | {"str": STRING_ID}
TYPE_NAMES = {number: name for name, number in TYPE_IDS.items()}
_BY_DTYPE = {dtype: name for name, dtype in DTYPES.items()}


def element_type(value: MetaValue) -> str:
    """The type of a scalar or of an array's items: "str", "bool", "u32", "f32" and so on."""
    if isinstance(value, str | list):
        return "str"
    if isinstance(value, np.generic | np.ndarray):
        name = _BY_DTYPE.get(value.dtype.newbyteorder("="))
        if name is None:
            raise TypeError(f"GGUF metadata cannot hold {value.dtype}")
        return name
    for kind, name in ((bool, "bool"), (int, "u32"), (float, "f32")):
        if isinstance(value, kind):
            return name
    raise TypeError(f"GGUF metadata cannot hold a {type(value).__name__}")


def is_array(value: MetaValue) -> bool:
    return isinstance(value, list | np.ndarray)


def type_name(value: MetaValue) -> str:
    """As `element_type`, with "[]" after it for an array."""
    return element_type(value) + ("[]" if is_array(value) else "")


def plain(value: MetaValue) -> Any:
    """The value in built-in types alone. A lone f32 becomes the shortest decimal that names it."""
    if type_name(value) == "f32":
        with np.errstate(over="ignore"):
            return float(str(np.asarray(value, np.float32)))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def brief(value: Any, width: int = 60) -> str:
    """A plain value on one short line."""
    if isinstance(value, list):
        items = ", ".join(brief(item, width // 3) for item in value[:4])
        return f"[{items}, ...] ({len(value):,} items)" if len(value) > 4 else f"[{items}]"
    if isinstance(value, str) and len(value) > width:
        return f"{value[:width]!r}... ({len(value):,} characters)"
    return repr(value)
