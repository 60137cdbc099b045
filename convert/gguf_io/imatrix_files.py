"""llama.cpp's two forms of importance matrix on disk: GGUF, and the legacy one before it."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base.atomic import replacing
from ggufsmith.errors import SourceError, reported_as
from ggufsmith.gguf_io.header import Metadata, encode_header, lay_out, read_header
from ggufsmith.gguf_io.header.structure import DEFAULT_ALIGNMENT

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_TEXT = 4096


class Run(NamedTuple):
    """Where some float32 values lie in the file."""

    offset: int
    length: int


class InputSquares(NamedTuple):
    """One tensor's sums of squared inputs. The legacy form has one count for all its experts."""

    sums: Run
    counts: Run | int


@dataclass(frozen=True)
class ImatrixFile:
    path: Path
    entries: dict[str, InputSquares]
    dataset: str = ""
    chunks: int = 0
    # Multi-token-prediction layers on top of the model's own, which a conversion may have dropped.
    extra_layers: int = 0
    byte_order: str = "<"

    def read(self, run: Run) -> NDArray[np.float32]:
        with reported_as(SourceError, OSError, about=f"cannot read the importance matrix {self.path}"):
            values = np.fromfile(self.path, f"{self.byte_order}f4", run.length, offset=run.offset)
        if values.size < run.length:
            raise SourceError(f"{self.path} was cut short while in use; run the command again")
        return values.astype(np.float32, copy=False)


def open_imatrix(path: Path) -> ImatrixFile:
    """Finds the entries and reads none: those of the largest models take a gigabyte."""
    about = f"cannot read the importance matrix {path}"
    with reported_as(SourceError, OSError, about=about), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return _open_gguf(path)
        try:
            return _open_legacy(path, file)
        except (struct.error, ValueError) as error:
            raise SourceError(
                f"{path} is cut short, or is no importance matrix in GGUF or legacy form; "
                "make one with `ggufsmith calibrate` or llama-imatrix"
            ) from error


def _open_gguf(path: Path) -> ImatrixFile:
    header = read_header(path)
    runs = {
        info.name: Run(header.data_offset + info.offset, math.prod(info.shape))
        for info in header.tensors
        if info.type == "f32"
    }
    names = dict.fromkeys(
        info.name.rpartition(".")[0] for info in header.tensors if info.name.endswith((_SUMS, _COUNTS))
    )
    if not names:
        raise SourceError(f"{path} is a GGUF, but no importance matrix; make one with `ggufsmith calibrate`")
    if broken := [name for name in names if name + _SUMS not in runs or name + _COUNTS not in runs]:
        raise SourceError(f"{path} is damaged: {broken[0]} lacks its F32 sums or counts; make it again")

    def count(key: str) -> int:
        value = header.metadata.get(key)
        return int(value) if isinstance(value, int | np.integer) and 0 <= value < 2**32 else 0

    datasets = header.metadata.get("imatrix.datasets")
    return ImatrixFile(
        path,
        {name: InputSquares(runs[name + _SUMS], runs[name + _COUNTS]) for name in names},
        dataset=str(datasets[0]) if isinstance(datasets, list) and datasets else "",
        chunks=count("imatrix.chunk_count"),
        extra_layers=count("imatrix.n_layer_nextn"),
        byte_order=">" if header.big_endian else "<",
    )


def _open_legacy(path: Path, file: BinaryIO) -> ImatrixFile:
    size = file.seek(0, 2)
    file.seek(0)

    def number(least: int, most: int = 2**31) -> int:
        value: int = struct.unpack("<i", file.read(4))[0]
        if not least <= value <= most:
            raise ValueError(value)
        return value

    def text(least: int) -> str:
        return file.read(number(least, _LONGEST_TEXT)).decode(errors="replace")

    entries = {}
    for _ in range(number(1)):
        name, calls = text(1), number(0)
        length = number(1, (size - file.tell() - 4) // 4)
        entries[name] = InputSquares(Run(file.tell(), length), max(calls, 1))
        file.seek(4 * length, 1)
    chunks = number(0) if file.tell() < size else 0
    return ImatrixFile(path, entries, dataset=text(0) if file.tell() < size else "", chunks=chunks)


def write_imatrix(
    path: Path,
    entries: Mapping[str, tuple[NDArray[Any], NDArray[Any]]],
    *,
    datasets: Sequence[str],
    chunks: int,
    chunk_size: int,
) -> None:
    """Writes the GGUF form. An entry is (sums of squared inputs [matrices, columns], tokens [matrices])."""
    arrays = {}
    for name, (sums, counts) in sorted(entries.items()):
        arrays[name + _SUMS] = np.reshape(sums, (np.size(counts), -1))
        arrays[name + _COUNTS] = np.reshape(counts, (-1, 1))
    metadata: Metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": list(datasets),
        "imatrix.chunk_count": int(chunks),
        "imatrix.chunk_size": int(chunk_size),
    }
    infos, _ = lay_out(((name, array.shape, "f32") for name, array in arrays.items()), DEFAULT_ALIGNMENT)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(encode_header(metadata, infos))
        for array in arrays.values():
            data = array.astype("<f4").tobytes()
            file.write(data + bytes(-len(data) % DEFAULT_ALIGNMENT))
