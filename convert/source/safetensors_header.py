"""The header of a safetensors file, checked as a whole before any tensor is trusted."""

import math
import reprlib
from typing import Any

from ggufsmith.base.text import decode_json
from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.source.elements import CARRIERS
from ggufsmith.source.files import refuse_lfs_pointer
from ggufsmith.source.foreign_formats import refuse_foreign_start
from ggufsmith.source.raw import RawTensor, WeightFile, read_bytes_at

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_AXES = 8
MAX_AXIS_LENGTH = 1 << 40
MAX_NAME_LENGTH = 1024

_DTYPES = {name.upper(): (name, carrier.itemsize) for name, carrier in CARRIERS.items()}
_AGAIN = "copy or download it again"


def read_safetensors(file: WeightFile) -> tuple[dict[str, RawTensor], object]:
    """The tensors, and the framework that the header names as their `format`."""
    header, data_start = _read_header(file)
    metadata = header.pop("__metadata__", None)
    tensors: dict[str, RawTensor] = {}
    extents: list[tuple[int, int, str]] = []
    for name, entry in header.items():
        dtype, shape, begin, end = _check_entry(file, name, entry)
        tensors[name] = RawTensor(file, data_start + begin, shape, dtype)
        extents.append((begin, end, name))
    _check_coverage(file, extents, data_start)
    return tensors, metadata.get("format") if isinstance(metadata, dict) else None


def _read_header(file: WeightFile) -> tuple[dict[str, Any], int]:
    start = read_bytes_at(file, 0, min(file.size, 32))
    refuse_lfs_pointer(start, str(file))
    refuse_foreign_start(start, file)
    length = int.from_bytes(start[:8], "little")
    if file.size < 10:
        raise SourceError(f"{file} is truncated: it has only {file.size} bytes; {_AGAIN}")
    if length > MAX_HEADER_BYTES:
        raise SourceError(
            f"{file} is not a safetensors file: it starts with {start[:16]!r}, which claims a header of "
            f"{length:,} bytes (the limit is {MAX_HEADER_BYTES:,}); {_AGAIN}"
        )
    if 8 + length > file.size:
        raise SourceError(f"{file} is truncated: it ends inside its header of {length:,} bytes; {_AGAIN}")
    header = decode_json(read_bytes_at(file, 8, length), f"the header of {file}")
    if not isinstance(header, dict):
        raise SourceError(f"{file} is damaged: its header is not a JSON object; {_AGAIN}")
    return header, 8 + length


def _check_entry(file: WeightFile, name: str, entry: Any) -> tuple[str, tuple[int, ...], int, int]:
    try:
        spelling, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (TypeError, KeyError, ValueError):
        raise _damaged(file, name, "lacks a dtype, a shape or a pair of data_offsets") from None
    if len(name) > MAX_NAME_LENGTH:
        raise _damaged(file, name, f"has a name longer than the limit of {MAX_NAME_LENGTH} characters")
    if type(spelling) is not str or spelling not in _DTYPES:
        raise UnsupportedError(
            f"{file}: tensor {name} has the element type {reprlib.repr(spelling)}, which cannot be read; "
            "convert from a float checkpoint"
        )
    if not is_shape(shape):
        raise _damaged(file, name, f"has the impossible shape {reprlib.repr(shape)}")
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 63:
        raise _damaged(file, name, "has impossible data_offsets")
    dtype, width = _DTYPES[spelling]
    needed = math.prod(shape) * width
    if needed != end - begin:
        raise _damaged(file, name, f"has {end - begin:,} bytes, but {spelling} {shape} needs {needed:,}")
    return dtype, tuple(shape), begin, end


def is_shape(value: Any) -> bool:
    if type(value) not in (list, tuple) or len(value) > MAX_AXES:
        return False
    return all(type(length) is int and 0 <= length <= MAX_AXIS_LENGTH for length in value)


def _check_coverage(file: WeightFile, extents: list[tuple[int, int, str]], data_start: int) -> None:
    """The format allows no overlap, no hole and nothing after the last tensor."""
    position = 0
    for begin, end, name in sorted(extents):
        if begin != position:
            raise _damaged(file, name, "overlaps another" if begin < position else "follows unused bytes")
        position = end
    expected = data_start + position
    if expected != file.size:
        fault = "truncated" if file.size < expected else "too long"
        raise SourceError(
            f"{file} is {fault}: it has {file.size:,} bytes, and its header describes {expected:,}; {_AGAIN}"
        )


def _damaged(file: WeightFile, name: str, fault: str) -> SourceError:
    return SourceError(f"{file} is damaged: tensor {name[:200]} {fault}; {_AGAIN}")
