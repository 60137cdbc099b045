"""The solved blocks of a calibrated run, on disk until the output is written."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from ggufsmith.archs.view import Source
from ggufsmith.base import atomic, system
from ggufsmith.calibration.solving import Blocks
from ggufsmith.model.loading import Model
from ggufsmith.quant import formats
from ggufsmith.source.gguf_tensors import BlockTensor
from ggufsmith.source.local import LocalFile


class BlockFiles:
    """Solved blocks, one file per layer. `layers` lists each file's tensors with their types, in order."""

    def __init__(
        self, folder: Path, layers: list[list[tuple[str, str]]], shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.sizes = [0] * len(layers)
        self._paths = [folder / f"layer-{layer}.blocks" for layer in range(len(layers))]
        self._shapes = shapes
        self._places: dict[tuple[str, str], tuple[int, int]] = {}
        for layer, keys in enumerate(layers):
            for name, kind in keys:
                self._places[name, kind] = layer, self.sizes[layer]
                self.sizes[layer] += formats.nbytes(kind, shapes[name])

    def write_layer(self, layer: int, solved: Iterable[Blocks]) -> None:
        path = self._paths[layer]
        with atomic.writing_to(path):
            descriptor = system.open_for_writing(path)
        try:
            with atomic.writing_to(path):
                system.reserve(descriptor, self.sizes[layer])
            for blocks in solved:
                offset = self._places[blocks.tensor, blocks.type][1] + blocks.first * blocks.data.shape[1]
                with atomic.writing_to(path):
                    system.write_at(descriptor, blocks.data, offset)
            with atomic.writing_to(path):
                system.sync(descriptor)
        finally:
            os.close(descriptor)

    def check_finished(self, layers: int) -> None:
        if [path.stat().st_size for path in self._paths[:layers]] != self.sizes[:layers]:
            raise ValueError("a file of blocks has the wrong size")

    def in_place_of(self, model: Model, types: Mapping[str, str], solved: Iterable[str]) -> Model:
        """The model that reads each of the `solved` tensors from its blocks, if there are any of its type."""
        tensors, stored = dict(model.tensors), dict(model.stored)
        for name in solved:
            if place := self._places.get((name, types.get(name, ""))):
                path, offset = self._paths[place[0]], place[1]
                tensors[name] = Source(key := f"{path}:{offset}", self._shapes[name])
                stored[key] = BlockTensor(LocalFile(path), offset, self._shapes[name], types[name])
        return replace(model, tensors=tensors, stored=stored)
