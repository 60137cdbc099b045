"""Writes sharded safetensors a slab at a time, where the safetensors library needs a shard in memory."""

import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggufsmith.archs.view import View
from ggufsmith.base import parallel, system
from ggufsmith.base.context import Context
from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import naming
from ggufsmith.quant import codec, formats
from ggufsmith.source.stored import Stored
from ggufsmith.source.tiles import TILE_ELEMENTS, Panel, slabs

INDEX = "model.safetensors.index.json"


class ShardTensor(NamedTuple):
    name: str
    view: View
    type: str
    # The bytes of a small tensor that is not read from the file.
    given: bytes = b""

    @property
    def nbytes(self) -> int:
        return len(self.given) or formats.nbytes(self.type, self.view.shape)


@dataclass(frozen=True)
class Shard:
    """`offsets` are those of `entries` in the file, and end with its size."""

    name: str
    header: bytes
    entries: list[ShardTensor]
    offsets: list[int]


def plan_shards(entries: Sequence[ShardTensor], most_bytes: int) -> list[Shard]:
    """Shards named as transformers names them. A tensor larger than `most_bytes` gets one to itself."""
    groups: list[list[ShardTensor]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.nbytes > most_bytes:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    if len(groups) == 1:
        return [_shard("model.safetensors", groups[0])]
    names = (f"model-{number:05d}-of-{len(groups):05d}.safetensors" for number in range(1, len(groups) + 1))
    return list(map(_shard, names, groups))


def _shard(name: str, entries: list[ShardTensor]) -> Shard:
    # The format allows no padding, so the wider type goes first to keep every tensor aligned.
    entries = sorted(entries, key=lambda entry: (entry.type != "i64", entry.type not in ("f32", "i32")))
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ends = [0]
    for entry in entries:
        ends.append(ends[-1] + entry.nbytes)
        table[entry.name] = {
            "dtype": entry.type.upper(),
            "shape": entry.view.shape,
            "data_offsets": ends[-2:],
        }
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return Shard(name, header, entries, [len(header) + end for end in ends])


def index_of(shards: Sequence[Shard]) -> dict[str, Any]:
    total = sum(entry.nbytes for shard in shards for entry in shard.entries)
    places = {entry.name: shard.name for shard in shards for entry in shard.entries}
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}


class ShardWriter:
    def __init__(self, stored: Mapping[str, Stored], ctx: Context) -> None:
        self._stored = stored
        self._ctx = ctx
        self._lock = threading.Lock()
        self._descriptor = -1
        self._done = 0

    def write(self, shards: Sequence[Shard], folder: Path) -> None:
        total = sum(entry.nbytes for shard in shards for entry in shard.entries if not entry.given)
        for shard in shards:
            self._descriptor = system.open_for_writing(folder / shard.name)
            try:
                system.reserve(self._descriptor, shard.offsets[-1])
                system.write_at(
                    self._descriptor, shard.header + b"".join(each.given for each in shard.entries), 0
                )
                parallel.run(
                    _pieces(shard),
                    self._write_slab,
                    self._ctx.threads,
                    tick=lambda: self._ctx.report("Restoring", self._done, total),
                )
            finally:
                os.close(self._descriptor)

    def _write_slab(self, item: tuple[ShardTensor, int, Panel], scratch: Scratch) -> None:
        entry, offset, slab = item
        row_bytes = formats.row_bytes(entry.type, entry.view.shape[-1])
        rows = scratch.empty((slab.rows[1] - slab.rows[0], row_bytes), np.uint8)
        for box, values in slab.read(entry.view, self._stored, scratch):
            start, stop = (formats.row_bytes(entry.type, column) for column in box[-1])
            with naming(f"{entry.view.sources()[0]} cannot be restored"):
                if entry.type == "i32":
                    rows[:, start:stop] = values.astype("<i4").view(np.uint8)
                else:
                    codec.pack_into(values, rows[:, start:stop], entry.type)
        position = offset + slab.rows[0] * row_bytes
        system.write_at(self._descriptor, rows, position)
        system.start_writeback(self._descriptor, position, rows.nbytes)
        with self._lock:
            self._done += rows.nbytes


def _pieces(shard: Shard) -> Iterator[tuple[ShardTensor, int, Panel]]:
    for entry, offset in zip(shard.entries, shard.offsets, strict=False):
        if entry.given:
            continue
        if entry.view.size <= TILE_ELEMENTS and len(entry.view.shape) != 2:
            # A convolution's kernel would otherwise be thousands of tiny matrices.
            entry = entry._replace(view=entry.view.reshape(1, -1))
        for slab in slabs(entry.view, formats.row_bytes(entry.type, entry.view.shape[-1])):
            yield entry, offset, slab
