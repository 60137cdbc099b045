"""The folder of a calibrated run: solved blocks, a file a layer, and the point to resume from."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ggufsmith import system
from ggufsmith.calibration.coverage import ExpertCoverage
from ggufsmith.calibration.solving import Blocks
from ggufsmith.errors import OutputError, UnsupportedError
from ggufsmith.output import atomic
from ggufsmith.quant import formats
from ggufsmith.source.gguf_tensors import BlockTensor
from ggufsmith.source.local import LocalFile

VERSION = 1
_JOURNAL = "journal.json"
_OURS = ("layer-*.blocks", "hidden-*.pt", _JOURNAL)

# A tensor's name and its type.
Key = tuple[str, str]


@dataclass
class Journal:
    """What is safely on disk. The output head counts as one more layer."""

    fingerprint: str
    layers: int = 0
    solved: list[str] = field(default_factory=list)
    coverage: list[ExpertCoverage] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)

    def text(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})


def parse_journal(text: bytes, where: Path) -> Journal | None:
    """None for a damaged one."""
    try:
        fields = json.loads(text)
        if (version := fields.pop("version")) > VERSION:
            raise UnsupportedError(
                f"{where} has version {version}, and this ggufsmith reads up to {VERSION}; "
                f"upgrade it, or delete {where.parent}"
            )
        coverage = [
            ExpertCoverage(c["layer"], tuple(c["routed"]), tuple(c["seen"])) for c in fields["coverage"]
        ]
        return Journal(**fields | {"coverage": coverage, "layers": int(fields["layers"])})
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


class Store:
    """`layers` lists what each layer's file holds, in order."""

    def __init__(self, folder: Path, layers: list[list[Key]], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.folder = folder
        self.sizes = [0] * len(layers)
        self._shapes = shapes
        self._places: dict[Key, tuple[int, int]] = {}
        for layer, keys in enumerate(layers):
            for name, kind in keys:
                self._places[name, kind] = layer, self.sizes[layer]
                self.sizes[layer] += formats.nbytes(kind, shapes[name])

    @contextmanager
    def locked(self) -> Iterator[None]:
        with atomic.writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = system.open_for_writing(self.folder / "lock")
        try:
            if not system.try_lock(descriptor):
                raise OutputError(
                    f"another run is working in {self.folder}; wait for it, or choose another output"
                )
            yield
        finally:
            os.close(descriptor)

    def resume(self, fingerprint: str, device: Any, notes: list[str]) -> tuple[Journal, list[Any] | None]:
        """The journal of an earlier run of this very job, and its last layer's results. Or a fresh start."""
        path = self.folder / _JOURNAL
        with atomic.writing_to(path):
            if path.exists():
                journal = parse_journal(path.read_bytes(), path)
                if journal is None or not fingerprint or journal.fingerprint != fingerprint:
                    notes.append("calibration starts afresh: its source, text, options or version changed")
                elif (results := self._results(journal, device)) is None:
                    notes.append(f"calibration starts afresh: the files in {self.folder} are damaged")
                else:
                    notes.append(
                        f"calibration resumed after {min(journal.layers, len(self.sizes) - 1)} layers"
                    )
                    return journal, results
            for pattern in reversed(_OURS):
                for stale in self.folder.glob(pattern):
                    stale.unlink()
        return Journal(fingerprint), None

    def write_layer(self, layer: int, solved: Iterable[Blocks]) -> None:
        path = self._blocks(layer)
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

    def commit(self, journal: Journal, results: list[Any]) -> None:
        with atomic.replacing(self._hidden(journal.layers)) as temporary, temporary.open("wb") as file:
            try:
                torch.save(results, file)
            except RuntimeError as error:
                # torch's writer reports a failed write as a failed check of its own.
                raise OutputError(f"cannot write in {self.folder}; is the disk full? ({error})") from error
        with atomic.replacing(self.folder / _JOURNAL) as temporary:
            temporary.write_text(journal.text(), encoding="utf-8")
        self._hidden(journal.layers - 1).unlink(missing_ok=True)

    def tensor(self, name: str, kind: str) -> BlockTensor:
        layer, offset = self._places[name, kind]
        return BlockTensor(LocalFile(self._blocks(layer)), offset, self._shapes[name], kind)

    def _results(self, journal: Journal, device: Any) -> list[Any] | None:
        try:
            sizes = [self._blocks(layer).stat().st_size for layer in range(journal.layers)]
            results: list[Any] = torch.load(
                self._hidden(journal.layers), map_location=device, weights_only=True
            )
        except Exception:
            # A damaged file makes torch raise almost anything.
            return None
        return results if sizes == self.sizes[: journal.layers] else None

    def _blocks(self, layer: int) -> Path:
        return self.folder / f"layer-{layer}.blocks"

    def _hidden(self, layers: int) -> Path:
        return self.folder / f"hidden-{layers}.pt"
