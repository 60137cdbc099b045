"""What `torch.save` writes, in its zip form and its older one, read without torch."""

import io
import math
import struct
import zipfile
from typing import IO, Any, NamedTuple

from ggufsmith.archs.view import Source
from ggufsmith.errors import SourceError, UnsupportedError
from ggufsmith.source.elements import CARRIERS, TORCH_NAMES
from ggufsmith.source.files import refuse_lfs_pointer
from ggufsmith.source.foreign_formats import refuse_foreign_start
from ggufsmith.source.prefetch import prefetching
from ggufsmith.source.raw import SMALL_READS_BUDGET, RawTensor, Viewed, WeightFile, Whole, read_bytes_at
from ggufsmith.source.safetensors_header import MAX_HEADER_BYTES, is_shape
from ggufsmith.source.stored import Span, Stored
from ggufsmith.source.unpickling import Name, Reference, WouldRunCode, unpickle
from ggufsmith.source.view_reading import Strided

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
# The older form does not say how long its index is. This holds about 25,000 tensors.
_OLD_FORM_INDEX_BYTES = 4 << 20
_ZIP_ENTRY = struct.Struct("<4s22xHH")
_STORAGES = {"Float": "f32", "Half": "f16", "BFloat16": "bf16", "Double": "f64", "Long": "i64", "Int": "i32"}
_STORAGES |= {"Short": "i16", "Char": "i8", "Byte": "u8", "Bool": "bool"}
_DTYPES = {
    **{f"torch.{kind}Storage": dtype for kind, dtype in _STORAGES.items()},
    **{f"torch.{name}": dtype for name, dtype in TORCH_NAMES.items()},
    "torch.storage.UntypedStorage": "u8",
}
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
# A tensor that was given a Python attribute, the classes that it may have, and what such attributes hold.
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_ATTRIBUTE_VALUES = {"torch.Size", "torch.device", "_codecs.encode"}
_ATTRIBUTE_VALUES |= {
    f"{home}.{kind}" for home in ("builtins", "__builtin__") for kind in ("set", "frozenset")
}
_KNOWN = {*_DTYPES, *_TENSORS, *_PARAMETERS, "collections.OrderedDict"}
_KNOWN |= {_WITH_ATTRIBUTES, *_CLASSES, *_ATTRIBUTE_VALUES}

# Where each storage's bytes start, and how many there are.
_Storages = dict[str, tuple[int, int]]


class _Layout(NamedTuple):
    """A tensor as a window on a storage. The offset and the strides count elements."""

    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_torch_file(file: WeightFile) -> dict[str, Stored]:
    start = read_bytes_at(file, 0, min(file.size, 32))
    refuse_lfs_pointer(start, str(file))
    refuse_foreign_start(start, file)
    try:
        state, storages = _read_zip(file) if start.startswith(b"PK") else _read_old_form(file)
        if not isinstance(state, dict) or not all(isinstance(value, _Layout) for value in state.values()):
            raise SourceError(f"{file} is not a state dict of tensors; save the model with `save_pretrained`")
        return {str(name): _tensor(file, str(name), layout, storages) for name, layout in state.items()}
    except WouldRunCode as named:
        raise SourceError(
            f"{file} is a pickle that would run code ({named!s:.100}), so it is not read. "
            "If you trust it, load it yourself and save it as safetensors"
        ) from None
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        NotImplementedError,
        zipfile.BadZipFile,
    ) as error:
        raise SourceError(
            f"{file} is truncated, damaged or not a PyTorch file ({error!s:.100}); copy or download it again"
        ) from error


class _Stream(io.RawIOBase):
    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise ValueError("it points before its own start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        count = left if size < 0 else min(size, left)
        if count > MAX_HEADER_BYTES:
            raise ValueError(f"its index is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
        self._position += count
        return read_bytes_at(self._file, self._position - count, count) if count else b""


def _read_zip(file: WeightFile) -> tuple[Any, _Storages]:
    with zipfile.ZipFile(_Stream(file)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise UnsupportedError(f"{file} was compressed after saving; load it and save it as safetensors")
    heads = (Span(file, entry.header_offset, _ZIP_ENTRY.size) for entry in entries.values())
    with prefetching(heads, SMALL_READS_BUDGET):
        places = {name: (_data_offset(file, entry), entry.file_size) for name, entry in entries.items()}
    if "byteorder" in places and read_bytes_at(file, places["byteorder"][0], 3) == b"big":
        raise UnsupportedError(f"{file} is big-endian; load it and save it as safetensors")
    stream = _Stream(file)
    stream.seek(places["data.pkl"][0])
    state = _load(io.BytesIO(stream.read(places["data.pkl"][1])), {})
    return state, {name.removeprefix("data/"): place for name, place in places.items()}


def _data_offset(file: WeightFile, entry: zipfile.ZipInfo) -> int:
    if not 0 <= entry.header_offset <= file.size - _ZIP_ENTRY.size - entry.file_size:
        raise ValueError("an entry lies outside it")
    magic, name_length, extra_length = _ZIP_ENTRY.unpack(
        read_bytes_at(file, entry.header_offset, _ZIP_ENTRY.size)
    )
    if magic != b"PK\x03\x04":
        raise ValueError("an entry is not where its directory says")
    return int(entry.header_offset + _ZIP_ENTRY.size + name_length + extra_length)


def _read_old_form(file: WeightFile) -> tuple[Any, _Storages]:
    """Five pickles, then each storage after a count of its elements."""
    stream = io.BytesIO(read_bytes_at(file, 0, min(file.size, _OLD_FORM_INDEX_BYTES)))
    sizes: dict[str, int] = {}
    if _load(stream, sizes) != _OLD_MAGIC:
        raise ValueError("it is a pickle that torch did not write")
    _version, _system, state, order = (_load(stream, sizes) for _ in range(4))
    storages, position = {}, stream.tell()
    for key in order:
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        storages[key] = (position + 8, sizes[key])
        position += 8 + sizes[key]
    return state, storages


def _load(stream: IO[bytes], sizes: dict[str, int]) -> Any:
    """Also notes in `sizes` how many bytes each storage claims."""

    def call(name: str, arguments: Any) -> Any:
        if name in _PARAMETERS:
            return arguments[0]
        if name == "collections.OrderedDict" and not arguments:
            return {}
        if name in _ATTRIBUTE_VALUES:
            return None
        match arguments:
            case (Name(rebuild), Name(kind), inner, _) if name == _WITH_ATTRIBUTES:
                if rebuild in _TENSORS and kind in _CLASSES:
                    return call(rebuild, inner)
            case (
                Reference(("storage", Name(kind), str(key), _, int(count), *view)),
                int(offset),
                shape,
                strides,
                *more,
            ):
                if name in _TENSORS and is_shape(shape) and is_shape(strides) and min(offset, count) >= 0:
                    if (
                        any(view)
                        or len(shape) != len(strides)
                        or any(isinstance(m, dict) and m for m in more)
                    ):
                        raise ValueError("a tensor is a lazy view of another")
                    sizes[key] = count * CARRIERS[_DTYPES[kind]].itemsize
                    dtype = next((m.dotted for m in more if isinstance(m, Name)), kind)
                    return _Layout(key, _DTYPES[dtype], offset, tuple(shape), tuple(strides))
        raise ValueError(f"{name} has impossible arguments")

    return unpickle(stream, _KNOWN.__contains__, call)


def _tensor(file: WeightFile, name: str, layout: _Layout, storages: _Storages) -> Stored:
    shape, strides, width = layout.shape, layout.strides, CARRIERS[layout.dtype].itemsize
    start, size = storages[layout.storage]
    extent = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if extent and ((layout.offset + extent) * width > size or start + size > file.size):
        raise ValueError(f"tensor {name} reaches beyond the stored bytes")
    offset = start + layout.offset * width
    if all(shape[axis] < 2 or strides[axis] == math.prod(shape[axis + 1 :]) for axis in range(len(shape))):
        return RawTensor(file, offset, shape, layout.dtype)
    flat = RawTensor(file, offset, (extent,), layout.dtype)
    return Viewed(Strided(shape, Source("", flat.shape), strides), Whole(flat))
