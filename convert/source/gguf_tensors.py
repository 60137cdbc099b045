"""The tensors of a GGUF file, read by rows."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import SourceError, UnsupportedError, naming
from ggufsmith.gguf_io.header import MetaValue
from ggufsmith.quant import codec, formats, q8align
from ggufsmith.source.stored import ByteFile, Span, Stored

_AS_STORED = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16}
_AS_NUMBERS = {"f64": np.float64, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}


class GgufTensor(Stored):
    """A tensor that knows its type, which is a ggml type or "q8align", and its size in the file."""

    __slots__ = ("dtype", "nbytes", "shape", "type")

    type: str
    nbytes: int


class BlockTensor(GgufTensor):
    """Rows of one ggml type, float types included. What it reads is always little-endian."""

    __slots__ = ("big_endian", "file", "offset", "row_bytes")

    def __init__(
        self, file: ByteFile, offset: int, shape: tuple[int, ...], type: str, big_endian: bool = False
    ) -> None:
        self.file = file
        self.offset = offset
        self.shape = shape
        self.type = type
        self.big_endian = big_endian
        self.dtype = type if type in _AS_STORED else "f32"
        self.row_bytes = formats.row_bytes(type, shape[-1])
        self.nbytes = formats.nbytes(type, shape)

    @property
    def native(self) -> str:
        return self.type

    def read_blocks(self, start: int, stop: int, scratch: Scratch) -> NDArray[np.uint8]:
        blocks = scratch.empty((stop - start, self.row_bytes), np.uint8)
        self.file.read_into(self.offset + start * self.row_bytes, blocks.reshape(-1).data)
        if self.big_endian:
            blocks.view(f"u{self._word_size()}").byteswap(inplace=True)
        return blocks

    def read(self, start: int, stop: int, scratch: Scratch) -> NDArray[Any]:
        blocks = self.read_blocks(start, stop, scratch)
        if self.type in _AS_STORED:
            return blocks.view(_AS_STORED[self.type])
        values = scratch.empty((stop - start, self.shape[-1]), np.float32)
        if self.type in _AS_NUMBERS:
            with np.errstate(all="ignore"):
                values[...] = blocks.view(_AS_NUMBERS[self.type])
            return values
        return codec.unpack(blocks, self.type, out=values)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        yield Span(self.file, self.offset + start * self.row_bytes, (stop - start) * self.row_bytes)

    def _word_size(self) -> int:
        if self.type not in ("f32", "f16", *_AS_NUMBERS):
            raise UnsupportedError(
                f"cannot read {self.type} tensors from a big-endian file: llama.cpp's tools disagree on "
                "which of their bytes are swapped. Use a little-endian file, or one in f32 or f16."
            )
        return formats.FORMATS[self.type].block_bytes


class Q8AlignTensor(GgufTensor):
    """A value plane and a scale plane, read as the weights that they stand for."""

    __slots__ = ("scales", "values")

    def __init__(self, values: BlockTensor, scales: BlockTensor) -> None:
        self.values = values
        self.scales = scales
        self.shape = values.shape
        self.type = q8align.NAME
        self.dtype = "f32"
        self.nbytes = values.nbytes + scales.nbytes

    def read_planes(
        self, start: int, stop: int, scratch: Scratch
    ) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
        """The planes of the row pairs that hold rows `start` to `stop`."""
        rows = _whole_pairs(start, stop)
        return self.values.read_blocks(*rows, scratch).view(np.int8), self.scales.read(*rows, scratch)

    def read(self, start: int, stop: int, scratch: Scratch) -> NDArray[Any]:
        return q8align.unpack(*self.read_planes(start, stop, scratch))[start % 2 :][: stop - start]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        for plane in (self.values, self.scales):
            yield from plane.spans(*_whole_pairs(start, stop))


def _whole_pairs(start: int, stop: int) -> tuple[int, int]:
    return start - start % 2, stop + stop % 2


def join_planes(
    tensors: Mapping[str, BlockTensor], metadata: Mapping[str, MetaValue], path: Path
) -> dict[str, GgufTensor]:
    """The same tensors, with each pair of q8align planes as one tensor under its usual name."""
    with naming(str(path)):
        if not q8align.check_version(metadata):
            return dict(tensors)
    joined: dict[str, GgufTensor] = {}
    for name, tensor in tensors.items():
        usual = q8align.joined_name(name)
        if usual is None:
            joined[name] = tensor
        elif usual not in joined or usual in tensors:
            joined[usual] = _paired(usual, tensors, path)
    return joined


def _paired(name: str, tensors: Mapping[str, BlockTensor], path: Path) -> Q8AlignTensor:
    values, scales = map(tensors.get, q8align.plane_names(name))
    if name in tensors:
        fault = "is stored both plainly and as q8align planes"
    elif values is None or scales is None:
        fault = "lacks one of its two q8align planes"
    elif (values.type, scales.type) != ("i8", "f32"):
        fault = f"has q8align planes of {values.type} and {scales.type}, not i8 and f32"
    elif len(values.shape) < 2 or values.shape[-2] % 2 or values.shape[-1] % q8align.BLOCK:
        fault = f"has the shape {values.shape}, but q8align needs pairs of rows and blocks of 32 columns"
    elif scales.shape != q8align.plane_shapes(values.shape)[1]:
        fault = f"has q8align scales of shape {scales.shape} for values of shape {values.shape}"
    else:
        return Q8AlignTensor(values, scales)
    raise SourceError(f"{path} is damaged: tensor {name!r} {fault}. Download or convert it again.")
