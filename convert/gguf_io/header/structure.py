"""What a header says about a file, and the limits on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufsmith.gguf_io.header.values import Metadata, MetaValue
from ggufsmith.quant import formats

MAGIC = b"GGUF"
VERSION = 3
DEFAULT_ALIGNMENT = 32

# ggml's own limits.
MAX_NAME_BYTES = 63
MAX_DIMENSIONS = 4
# Ours, far above any real file: Gemma 3 has 0.8 million strings in 16 MB, DeepSeek-V3 1,100 tensors.
MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 1 << 16
MAX_KEY_BYTES = (1 << 16) - 1
MAX_STRINGS = 1 << 23
MAX_TENSORS = 1 << 18
MAX_ALIGNMENT = 1 << 24


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in PyTorch's order, the reverse of the file's
    type: str
    offset: int  # from the start of the data

    @property
    def nbytes(self) -> int:
        return formats.nbytes(self.type, self.shape or (1,))


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: tuple[TensorInfo, ...]
    data_offset: int
    alignment: int
    big_endian: bool
    version: int
    file_size: int


def padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def alignment_of(metadata: Mapping[str, MetaValue]) -> int:
    """Raises ValueError where ggml would refuse the file."""
    value = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if isinstance(value, int | np.uint32) and not isinstance(value, bool):
        alignment = int(value)
        if 0 < alignment <= MAX_ALIGNMENT and alignment.bit_count() == 1:
            return alignment
    raise ValueError(f"general.alignment must be a u32 and a power of two up to {MAX_ALIGNMENT}")


def lay_out(
    tensors: Iterable[tuple[str, tuple[int, ...], str]], alignment: int
) -> tuple[list[TensorInfo], int]:
    """Places (name, shape, type)s one after another. Gives them and the padded size of their data."""
    infos = []
    offset = 0
    for name, shape, type in tensors:
        infos.append(TensorInfo(name, shape, type, offset))
        offset += padded(infos[-1].nbytes, alignment)
    return infos, offset
