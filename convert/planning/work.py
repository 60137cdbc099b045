"""The planner's orders to the executor. They are frozen and picklable, and leave nothing to decide."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import Source, View
from ggufsmith.model.importance import Importance
from ggufsmith.source import view_reading
from ggufsmith.source.stored import Stored


@dataclass(frozen=True)
class Target:
    """A file to write. The splits of one model are published together, and share `first`."""

    path: Path
    first: Path
    header: bytes
    size: int


@dataclass(frozen=True)
class Place:
    """Where a packed tensor goes: a target's index, and the offset of each plane in that file."""

    target: int
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    """One packed form of a tensor. It is packed once, however many files hold it."""

    type: str
    places: tuple[Place, ...]
    # Set when the source holds this type already: the same tensor, with its rows counted in bytes.
    copy_of: View | None = None


@dataclass(frozen=True)
class ColumnWeights:
    """A tensor's importance weights. `cut` is the part of the whole tensor that a rank holds."""

    importance: Importance
    cut: View

    def of(self, box: view_reading.Box) -> NDArray[np.float32]:
        first_row = (*box[:-2], (box[-2][0], box[-2][0] + 1), box[-1])
        return np.ascontiguousarray(view_reading.gather(self.cut, first_row, self._rows)).reshape(-1)

    def _rows(self, tensor: Source, start: int, stop: int) -> NDArray[np.float32]:
        weights = self.importance.weights(tensor.name)
        assert weights is not None
        return weights[np.arange(start, stop) // tensor.shape[-2]]


@dataclass(frozen=True)
class Job:
    """One tensor, read once for all its encodings. Jobs are done in the order of their `index`."""

    index: int
    name: str
    view: View
    encodings: tuple[Encoding, ...]
    importance: ColumnWeights | None = None

    @property
    def targets(self) -> set[int]:
        return {place.target for encoding in self.encodings for place in encoding.places}

    def only(self, targets: Collection[int]) -> "Job":
        """This job without the places, and so the encodings, that only other targets need."""
        encodings = [
            replace(encoding, places=places)
            for encoding in self.encodings
            if (places := tuple(place for place in encoding.places if place.target in targets))
        ]
        return replace(self, encodings=tuple(encodings))


@dataclass(frozen=True)
class Work:
    targets: Mapping[int, Target]
    jobs: tuple[Job, ...]
    stored: Mapping[str, Stored]
    # Names all that the bytes depend on, so that a partial file is only ever continued by its own run.
    key: bytes
    resumable: bool
    keep_grid: bool = False
    big_endian: bool = False

    def by_target(self) -> Iterator["Work"]:
        """The part that writes each file, with just the source tensors that it reads."""
        jobs: dict[int, list[Job]] = {index: [] for index in self.targets}
        for job in self.jobs:
            for index in job.targets:
                jobs[index].append(job.only((index,)))
        for index, own in jobs.items():
            stored = {name: self.stored[name] for job in own for name in job.view.sources()}
            yield replace(self, targets={index: self.targets[index]}, jobs=tuple(own), stored=stored)
