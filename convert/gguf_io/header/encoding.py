"""Writes a header, in the same bytes as gguf's writer."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from ggufsmith.errors import UnsupportedError, reported_as
from ggufsmith.gguf_io.header import structure, values
from ggufsmith.gguf_io.header.structure import TensorInfo
from ggufsmith.gguf_io.header.values import ByteOrder, MetaValue
from ggufsmith.quant import formats

_JOINED = 1024


def encode_header(
    metadata: Mapping[str, MetaValue], infos: Sequence[TensorInfo], big_endian: bool = False
) -> bytes:
    """Everything before the first tensor's data, padding included. Refuses what could not be read back."""
    order: ByteOrder = ">" if big_endian else "<"
    with reported_as(UnsupportedError, ValueError):
        alignment = structure.alignment_of(metadata)
    parts = [structure.MAGIC, struct.pack(order + "IQQ", structure.VERSION, len(infos), len(metadata))]
    problems = []
    for key, value in metadata.items():
        try:
            parts += _name(key, structure.MAX_KEY_BYTES, order), _value(value, order)
        except (TypeError, ValueError, OverflowError) as error:
            problems.append(f"metadata key {key[:200]!r} cannot be written: {error}")
    for info in infos:
        try:
            parts += _name(info.name, structure.MAX_NAME_BYTES, order), _placement(info, order)
        except ValueError as error:
            problems.append(f"tensor {info.name[:200]!r} cannot be written: {error}")
    size = sum(map(len, parts))
    strings = sum(len(value) for value in metadata.values() if isinstance(value, list))
    for what, count, limit in (
        ("bytes", size, structure.MAX_HEADER_BYTES),
        ("keys", len(metadata), structure.MAX_KEYS),
        ("strings", strings, structure.MAX_STRINGS),
        ("tensors", len(infos), structure.MAX_TENSORS),
    ):
        if count > limit:
            problems.append(f"the GGUF header would hold {count:,} {what}, and the limit is {limit:,}")
    if problems:
        raise UnsupportedError(*problems)
    parts.append(bytes(-size % alignment))
    return b"".join(parts)


def _name(name: str, limit: int, order: ByteOrder) -> bytes:
    raw = name.encode("utf-8", values.TEXT_ERRORS)
    if not 0 < len(raw) <= limit:
        raise ValueError(f"its name has {len(raw)} bytes, and GGUF allows 1 to {limit}")
    return struct.pack(order + "Q", len(raw)) + raw


def _strings(texts: Sequence[str], order: ByteOrder) -> bytes:
    """Each text after its length. A vocabulary is long, so no loop here runs in Python."""
    try:
        raws = list(map(str.encode, texts))
    except UnicodeEncodeError:
        raws = [str.encode(text, "utf-8", values.TEXT_ERRORS) for text in texts]
    lengths = list(map(len, raws))
    prefixes = {length: struct.pack(order + "Q", length) for length in set(lengths)}
    parts = raws * 2
    parts[::2], parts[1::2] = map(prefixes.__getitem__, lengths), raws
    # One join of them all would need 80 bytes of bookkeeping for each.
    return b"".join(b"".join(parts[start : start + _JOINED]) for start in range(0, len(parts), _JOINED))


def _value(value: MetaValue, order: ByteOrder) -> bytes:
    element = values.element_type(value)
    type_id = values.TYPE_IDS[element]
    if isinstance(value, str):
        return struct.pack(order + "I", type_id) + _strings([value], order)
    if isinstance(value, list):
        return struct.pack(order + "IIQ", values.ARRAY_ID, type_id, len(value)) + _strings(value, order)
    try:
        with np.errstate(over="raise"):
            raw = np.asarray(value, values.DTYPES[element].newbyteorder(order)).tobytes()
    except (OverflowError, FloatingPointError):
        raise ValueError(f"{value} does not fit the type {element}") from None
    if not isinstance(value, np.ndarray):
        return struct.pack(order + "I", type_id) + raw
    if value.ndim != 1:
        raise ValueError(f"an array must have one axis, not {value.ndim}")
    return struct.pack(order + "IIQ", values.ARRAY_ID, type_id, value.size) + raw


def _placement(info: TensorInfo, order: ByteOrder) -> bytes:
    axes = len(info.shape)
    if axes > structure.MAX_DIMENSIONS:
        raise ValueError(f"it has {axes} axes, and ggml allows {structure.MAX_DIMENSIONS}")
    type_id = formats.GGML_IDS[info.type]
    return struct.pack(f"{order}I{axes}QIQ", axes, *reversed(info.shape), type_id, info.offset)
