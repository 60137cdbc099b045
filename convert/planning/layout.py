"""Lays a typed model out in files: splits, headers and offsets."""

import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggufsmith.base.context import Context
from ggufsmith.base.sizes import format_size
from ggufsmith.errors import UsageError
from ggufsmith.gguf_io.header import MetaValue, alignment_of, encode_header, lay_out
from ggufsmith.gguf_io.planes import Plane, planes
from ggufsmith.gguf_io.splits import part_paths
from ggufsmith.model.loading import Model
from ggufsmith.planning.options import LayoutOptions
from ggufsmith.planning.plans import PlannedFile, PlannedTensor
from ggufsmith.planning.tensor_types import Choice
from ggufsmith.planning.work import Target
from ggufsmith.quant.formats import FORMATS

_ALIGNMENT_KEY = "general.alignment"
_QUANTIZATION_VERSION = 2
_MAX_SPLITS = 0xFFFF


class LaidOut(NamedTuple):
    file: PlannedFile
    target: Target
    # The offset in the file of each plane of each tensor.
    offsets: dict[str, tuple[int, ...]]


def lay_out_files(model: Model, choice: Choice, path: Path, options: LayoutOptions) -> list[LaidOut]:
    tensors = [
        PlannedTensor(
            name,
            view.shape,
            choice.types[name],
            sum(plane.size for plane in planes(name, view.shape, choice.types[name])),
            choice.fallbacks.get(name),
        )
        for name, view in model.tensors.items()
    ]
    metadata = dict(model.metadata)
    # The model has these only if the user has overridden them.
    metadata.setdefault("general.file_type", choice.file_type)
    metadata.setdefault("general.quantization_version", _QUANTIZATION_VERSION)
    for kind in sorted(set(choice.types.values())):
        metadata |= FORMATS[kind].metadata
    splits = _splits(tensors, model.split_starts, metadata, options) if tensors else [[]]
    if len(splits) == 1:
        return [_file(path, path, choice, metadata, tensors, options)]
    if len(splits) > _MAX_SPLITS:
        raise UsageError(
            f"That makes {len(splits)} splits, and GGUF counts to {_MAX_SPLITS}. Make them larger."
        )

    count = sum(len(planes(tensor.name, tensor.shape, tensor.type)) for tensor in tensors)
    paths = part_paths(path, len(splits))
    files = []
    for index, split in enumerate(splits):
        keys = _split_keys(metadata, index, len(splits), count)
        files.append(_file(paths[index], paths[0], choice, keys, split, options))
    return files


def note_oversized(files: Sequence[LaidOut], options: LayoutOptions, ctx: Context) -> None:
    limit = options.size_of("split_max_size")
    if over := [each.file for each in files if limit and each.file.size > limit]:
        largest = max(over, key=lambda file: file.size)
        cause = largest.tensors[0].name if largest.tensors else "the metadata"
        ctx.note(
            f"{len(over)} of the files exceed --split-max-size, as a tensor or the metadata cannot be cut. "
            f"The largest is {largest.path.name}, which takes {format_size(largest.size)} for {cause}."
        )


def _split_keys(
    metadata: dict[str, MetaValue], index: int, splits: int, tensors: int
) -> dict[str, MetaValue]:
    keys = {key: value for key, value in metadata.items() if index == 0 or key == _ALIGNMENT_KEY}
    keys["split.no"] = np.uint16(index)
    keys["split.count"] = np.uint16(splits)
    keys["split.tensors.count"] = np.int32(tensors)
    return keys


def _splits(
    tensors: Sequence[PlannedTensor],
    starts: Collection[str],
    metadata: dict[str, MetaValue],
    options: LayoutOptions,
) -> list[list[PlannedTensor]]:
    """The size limit is on the whole file. A tensor is never cut, so one that exceeds it stands alone."""
    limit, alignment = options.size_of("split_max_size"), alignment_of(metadata)

    def room_after(keys: dict[str, MetaValue]) -> float:
        # The tensors' entries come before the header's padding, which may then be longer.
        return limit - len(encode_header(keys, [])) - alignment if limit else math.inf

    sizes = [_bytes_in_file(tensor, alignment) if limit else 0 for tensor in tensors]
    room, later_room = (room_after(_split_keys(metadata, index, 0, 0)) for index in (0, 1))
    if limit and sum(sizes) <= limit and not options.no_tensor_first_split:
        # One file needs no keys about splits, and may fit exactly.
        infos, data_size = lay_out((plane for each in tensors for plane in _planes(each)), alignment)
        needs_one = len(tensors) <= (options.split_max_tensors or len(tensors)) and not starts
        if needs_one and len(encode_header(metadata, infos)) + data_size <= limit:
            return [list(tensors)]
    splits: list[list[PlannedTensor]] = [[]]
    if options.no_tensor_first_split or room < sizes[0] <= later_room:
        splits.append([])
        room = later_room
    for tensor, size in zip(tensors, sizes, strict=True):
        full = len(splits[-1]) == options.split_max_tensors or size > room
        if splits[-1] and (full or tensor.name in starts):
            splits.append([])
            room = later_room
        splits[-1].append(tensor)
        room -= size
    return splits


def _planes(tensor: PlannedTensor) -> list[Plane]:
    return planes(tensor.name, tensor.shape, tensor.type)


def _bytes_in_file(tensor: PlannedTensor, alignment: int) -> int:
    infos, data_size = lay_out(_planes(tensor), alignment)
    # An entry has the name after its length, the extents after their count, the type and the offset.
    return data_size + sum(8 + len(info.name.encode()) + 4 + 8 * len(info.shape) + 4 + 8 for info in infos)


def _file(
    path: Path,
    first: Path,
    choice: Choice,
    metadata: dict[str, MetaValue],
    tensors: Sequence[PlannedTensor],
    options: LayoutOptions,
) -> LaidOut:
    grouped = {tensor.name: planes(tensor.name, tensor.shape, tensor.type) for tensor in tensors}
    infos, data_size = lay_out(itertools.chain.from_iterable(grouped.values()), alignment_of(metadata))
    header = encode_header(metadata, infos, big_endian=options.bigendian)
    offsets = {info.name: len(header) + info.offset for info in infos}
    size = len(header) + data_size
    return LaidOut(
        PlannedFile(path, choice.label.lower(), size, tuple(tensors)),
        Target(path.absolute(), first.absolute(), header, size),
        {name: tuple(offsets[plane.name] for plane in group) for name, group in grouped.items()},
    )
