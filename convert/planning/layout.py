"""Lays a typed model out in files: splits, headers and offsets."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggufsmith.errors import UsageError
from ggufsmith.gguf_io.header import MetaValue, alignment_of, encode_header, lay_out
from ggufsmith.gguf_io.planes import planes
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
    splits = list(_splits(tensors, model.split_starts, options)) if tensors else [[]]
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
        keys = {key: value for key, value in metadata.items() if index == 0 or key == _ALIGNMENT_KEY}
        keys["split.no"] = np.uint16(index)
        keys["split.count"] = np.uint16(len(splits))
        keys["split.tensors.count"] = np.int32(count)
        files.append(_file(paths[index], paths[0], choice, keys, split, options))
    return files


def _splits(
    tensors: Sequence[PlannedTensor], starts: Collection[str], options: LayoutOptions
) -> Iterator[list[PlannedTensor]]:
    """Cuts where llama.cpp's converter does: the limit counts tensor data, and a tensor is never cut."""
    if options.no_tensor_first_split:
        yield []
    size_limit = options.size_of("split_max_size")
    split: list[PlannedTensor] = []
    size = 0
    for tensor in tensors:
        full = len(split) == options.split_max_tensors or (size_limit and size + tensor.size > size_limit)
        if split and (full or tensor.name in starts):
            yield split
            split, size = [], 0
        split.append(tensor)
        size += tensor.size
    yield split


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
