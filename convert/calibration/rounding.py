"""Turns each layer's Hessians into solved blocks on disk."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ggufsmith import reading
from ggufsmith.calibration.coverage import Tally
from ggufsmith.calibration.feeds import Wiring
from ggufsmith.calibration.live import LayerStream
from ggufsmith.calibration.solving import EMBEDDING, Blocks, Job, Rows, run_job
from ggufsmith.calibration.statistics import Statistic, layer_statistics
from ggufsmith.calibration.store import Journal, Store
from ggufsmith.choosing import model_count
from ggufsmith.quant.feedback.factoring import factor
from ggufsmith.quant.feedback.grids import GRIDS

SolveMap = Callable[[Callable[[Job], list[Blocks]], Iterable[Job]], Iterable[list[Blocks]]]

# Beyond this many weights a matrix is cut into jobs that share one factor.
_JOB_WEIGHTS = 1 << 22
_LEAST_JOB_ROWS = 512


def damping_for(statistic: Statistic) -> float:
    """The fewer the tokens, the less their chance correlations are to be trusted."""
    if statistic.feed.tensors == (EMBEDDING,):
        # A tied head is also looked up, and there every direction of error counts.
        return 0.3
    return 0.01 + 0.25 * len(statistic.moments) / statistic.tokens


class Rounder:
    """`wanted` has the types to give each tensor."""

    def __init__(
        self,
        stream: LayerStream,
        store: Store,
        wanted: Mapping[str, tuple[str, ...]],
        coverage: str,
        solve_map: Any,
    ) -> None:
        self._stream = stream
        self._store = store
        self._wanted = wanted
        self._coverage = coverage
        self._solve_map: SolveMap = solve_map or stream.workers.map
        self._model = stream.skeleton.model
        self._wiring = Wiring(stream.skeleton)

    def round_layer(self, journal: Journal) -> None:
        layer = self._stream.next_layer
        tally = Tally(model_count(self._model, "expert_count"))
        self._store.write_layer(layer, self._solved(self._jobs(tally), journal))
        journal.layers = layer + 1
        journal.coverage += tally.result(layer)
        self._store.commit(journal, self._stream.results)

    def _solved(self, jobs: Iterable[Job], journal: Journal) -> Iterator[Blocks]:
        for solved in self._solve_map(run_job, jobs):
            for blocks in solved:
                if blocks.tensor not in journal.solved:
                    journal.solved.append(blocks.tensor)
                if (
                    blocks.fallback
                    and (said := f"{blocks.tensor}: {blocks.fallback}") not in journal.fallbacks
                ):
                    journal.fallbacks.append(said)
                yield blocks

    def _jobs(self, tally: Tally) -> Iterator[Job]:
        reached: dict[str, set[int]] = {}
        for statistic in layer_statistics(self._stream, self._wiring, self._coverage, hessians=True):
            tally.count(statistic.feed.tensors[0], statistic.feed.matrix, statistic.routed, statistic.tokens)
            tensors = [name for name in statistic.feed.tensors if name in self._wanted]
            for name in tensors:
                reached.setdefault(name, set()).add(statistic.feed.matrix)
            if tensors:
                yield from self._jobs_for(
                    tensors, statistic.feed.matrix, statistic.moments, damping_for(statistic)
                )
        # With the coverage `routed`, an expert may have seen nothing. All its columns then count the same.
        for name, matrices in reached.items():
            shape = self._model.tensors[name].shape
            for matrix in sorted(set(range(math.prod(shape[:-2]))) - matrices):
                yield from self._jobs_for([name], matrix, np.eye(shape[-1], dtype=np.float32), 0)

    def _jobs_for(self, tensors: list[str], matrix: int, hessian: Any, damping: float) -> Iterator[Job]:
        importance = hessian.diagonal().copy()
        heights = {name: self._model.tensors[name].shape[-2] for name in tensors}
        if sum(heights.values()) * len(hessian) <= _JOB_WEIGHTS:
            rows = [self._rows(name, matrix, (0, height)) for name, height in heights.items()]
            yield Job(rows, hessian, importance, damping, {})
            return
        groups = sorted(
            {GRIDS[kind].group for name in tensors for kind in self._wanted[name] if kind in GRIDS}
        )
        made = self._stream.workers.map(functools.partial(factor, hessian, damping=damping), groups)
        factors = dict(zip(groups, made, strict=True))
        for name, height in heights.items():
            for band in reading.steps(height, max(_JOB_WEIGHTS // len(hessian), _LEAST_JOB_ROWS), 64):
                yield Job([self._rows(name, matrix, band)], None, importance, damping, factors)

    def _rows(self, name: str, matrix: int, band: tuple[int, int]) -> Rows:
        view = self._model.tensors[name]
        box = (*[(matrix, matrix + 1)] * (len(view.shape) - 2), band, (0, view.shape[-1]))
        weights = reading.read_f32(view, self._model.stored, box).reshape(-1, view.shape[-1])
        return Rows(name, matrix * view.shape[-2] + band[0], weights, self._wanted[name])
