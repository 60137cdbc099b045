"""Reads a header, trusting none of its counts, lengths or offsets."""

import os
import stat
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.gguf_io.header import structure, values
from ggufsmith.gguf_io.header.structure import Header, TensorInfo
from ggufsmith.gguf_io.header.values import Metadata, MetaValue
from ggufsmith.quant import formats

_FIRST_READ = 1 << 16
_TYPES_BY_ID = {number: formats.FORMATS[name] for name, number in formats.GGML_IDS.items()}


class _DamageError(Exception):
    """What is wrong with the file, before its name and the remedy are added."""


def read_header(path: str | os.PathLike[str]) -> Header:
    """The header of one file, whose tensors are all known to lie inside it."""
    path = Path(path)
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise SourceError(f"{path} is not a file: give the path of a .gguf file")
        with path.open("rb") as stream:
            return _parse(_Cursor(stream, os.fstat(stream.fileno()).st_size), path)
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror or error}") from error
    except _DamageError as error:
        raise SourceError(f"{path} is damaged: {error}. Download or convert it again.") from None


class _Cursor:
    """A position in a file that is read only as far as it is needed."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.size = size
        self.position = 0
        self.order: values.ByteOrder = "<"
        self._stream = stream
        self._buffer = b""
        self._strings_left = structure.MAX_STRINGS

    def _reach(self, end: int) -> bytes:
        """The file's bytes, to `end` at least."""
        held = len(self._buffer)
        if end > held:
            if end <= self.size and end > structure.MAX_HEADER_BYTES:
                raise _DamageError(f"its header passes the limit of {structure.MAX_HEADER_BYTES:,} bytes")
            if end <= self.size:
                wanted = min(max(end, 2 * held, _FIRST_READ), structure.MAX_HEADER_BYTES)
                self._buffer += self._stream.read(wanted - held)
            if end > len(self._buffer):
                raise _DamageError(f"it ends after {self.size:,} bytes, inside its header")
        return self._buffer

    def take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        return self._reach(self.position)[start : self.position]

    def unpack(self, fields: str) -> tuple[Any, ...]:
        fields = self.order + fields
        return struct.unpack(fields, self.take(struct.calcsize(fields)))

    def name(self, limit: int, what: str) -> str:
        (length,) = self.unpack("Q")
        if not 0 < length <= limit:
            raise _DamageError(f"the name of {what} has {length:,} bytes, and GGUF allows 1 to {limit}")
        return self.take(length).decode("utf-8", values.TEXT_ERRORS)

    def text(self) -> str:
        return self.take(self.unpack("Q")[0]).decode("utf-8", values.TEXT_ERRORS)

    def texts(self, count: int) -> list[str]:
        """As `text`, unrolled: vocabularies make this the only loop whose speed counts."""
        self._strings_left -= count
        if self._strings_left < 0:
            raise _DamageError(f"its header passes the limit of {structure.MAX_STRINGS:,} strings")
        length_at = struct.Struct(self.order + "Q").unpack_from
        buffer, end, errors = self._buffer, self.position, values.TEXT_ERRORS
        held = len(buffer)
        texts = []
        for _ in range(count):
            start = end + 8
            if start > held:
                held = len(buffer := self._reach(start))
            end = start + length_at(buffer, end)[0]
            if end > held:
                held = len(buffer := self._reach(end))
            texts.append(buffer[start:end].decode("utf-8", errors))
        self.position = end
        return texts


def _parse(cursor: _Cursor, path: Path) -> Header:
    version = _read_version(cursor, path)
    tensor_count, key_count = cursor.unpack("QQ")
    for what, count, limit in (
        ("tensors", tensor_count, structure.MAX_TENSORS),
        ("keys", key_count, structure.MAX_KEYS),
    ):
        if count > limit:
            raise _DamageError(f"it claims {count:,} {what}, and the limit is {limit:,}")
    metadata: Metadata = {}
    for index in range(key_count):
        key = cursor.name(structure.MAX_KEY_BYTES, f"key {index}")
        if key in metadata:
            raise _DamageError(f"the key {key[:200]!r} appears twice")
        metadata[key] = _read_value(cursor, key[:200])
    try:
        alignment = structure.alignment_of(metadata)
    except ValueError as error:
        raise _DamageError(error) from None
    tensors = tuple(_read_tensor(cursor, index, path) for index in range(tensor_count))
    data_offset = structure.padded(cursor.position, alignment)
    _check_placement(tensors, alignment, data_offset, cursor.size)
    return Header(metadata, tensors, data_offset, alignment, cursor.order == ">", version, cursor.size)


def _read_version(cursor: _Cursor, path: Path) -> int:
    magic = cursor.take(min(len(structure.MAGIC), cursor.size))
    if magic == b"vers":
        raise SourceError(f"{path} looks like a git-lfs pointer, not a GGUF file: run `git lfs pull`")
    if magic != structure.MAGIC:
        found = f"it starts with {magic!r}" if magic else "it is empty"
        raise SourceError(f"{path} is not a GGUF file: {found}")
    raw = cursor.take(4)
    # Nothing else marks the byte order.
    big_endian = raw[:2] == b"\0\0"
    cursor.order = ">" if big_endian else "<"
    version = int.from_bytes(raw, "big" if big_endian else "little")
    if version not in (2, 3):
        remedy = "convert the model again" if version < 2 else "a later ggufsmith may read it"
        raise UnsupportedError(f"{path} has GGUF version {version}, and we read 2 and 3: {remedy}")
    return version


def _read_value(cursor: _Cursor, key: str) -> MetaValue:
    (type_id,) = cursor.unpack("I")
    count = None
    if type_id == values.ARRAY_ID:
        type_id, count = cursor.unpack("IQ")
        if type_id == values.ARRAY_ID:
            raise _DamageError(f"the key {key!r} holds nested arrays, which ggml does not read")
    element = values.TYPE_NAMES.get(type_id)
    if element is None:
        raise _DamageError(f"the key {key!r} has the unknown value type {type_id}")
    if element == "str":
        return cursor.text() if count is None else cursor.texts(count)
    dtype = values.DTYPES[element]
    raw = cursor.take(dtype.itemsize * (1 if count is None else count))
    # ggml takes any byte but zero as true.
    stored = np.dtype(np.uint8) if element == "bool" else dtype.newbyteorder(cursor.order)
    numbers = np.frombuffer(raw, stored).astype(dtype)
    if count is not None:
        return numbers
    scalar: MetaValue = numbers.item() if element in ("u32", "f32", "bool") else numbers[0]
    return scalar


def _read_tensor(cursor: _Cursor, index: int, path: Path) -> TensorInfo:
    name = cursor.name(structure.MAX_NAME_BYTES, f"tensor {index}")
    (axes,) = cursor.unpack("I")
    if axes > structure.MAX_DIMENSIONS:
        raise _DamageError(f"tensor {name!r} has {axes} axes, and ggml allows {structure.MAX_DIMENSIONS}")
    *sizes, type_id, offset = cursor.unpack(f"{axes}QIQ")
    format = _TYPES_BY_ID.get(type_id)
    if format is None:
        raise UnsupportedError(
            f"{path}: tensor {name!r} has the unknown ggml type {type_id}. "
            "The file is damaged, or comes from a later llama.cpp or a fork of it."
        )
    if 0 in sizes:
        raise _DamageError(f"tensor {name!r} has no elements")
    row = sizes[0] if sizes else 1
    if row % format.block:
        raise _DamageError(f"tensor {name!r} has rows of {row}, which {format.name} blocks do not fill")
    return TensorInfo(name, tuple(reversed(sizes)), format.name, offset)


def _check_placement(tensors: tuple[TensorInfo, ...], alignment: int, data_offset: int, size: int) -> None:
    names = set()
    end = 0
    for info in sorted(tensors, key=lambda info: info.offset):
        if info.name in names:
            raise _DamageError(f"tensor {info.name!r} appears twice")
        names.add(info.name)
        if info.offset % alignment:
            raise _DamageError(f"tensor {info.name!r} is not aligned to {alignment} bytes")
        if info.offset < end:
            raise _DamageError(f"tensor {info.name!r} overlaps the one before it")
        end = info.offset + info.nbytes
    if tensors and data_offset + end > size:
        raise _DamageError(f"it ends after {size:,} bytes, and its tensors need {data_offset + end:,}")
