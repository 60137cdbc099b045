"""Compares a file's tensors with their source, matrix by matrix, in tiles on all cores."""

import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.archs.view import View
from ggufsmith.base import parallel
from ggufsmith.base.context import Context
from ggufsmith.base.scratch import Scratch
from ggufsmith.commands.verify import blocks, bounds
from ggufsmith.commands.verify.blocks import Tally
from ggufsmith.commands.verify.bounds import Rounding
from ggufsmith.commands.verify.verdict import TensorCheck
from ggufsmith.errors import naming
from ggufsmith.quant import codec, formats
from ggufsmith.quant.tensor_names import is_routed
from ggufsmith.source import view_reading
from ggufsmith.source.gguf_tensors import GgufTensor, Q8AlignTensor
from ggufsmith.source.stored import Stored
from ggufsmith.source.tiles import Panel, slabs

_DESCRIBED_MATRICES = 3
_PROBE_ROWS, _PROBE_COLUMNS = 4, 64


@dataclass
class Pair:
    """A tensor of the file, the view that it should hold, and what is known so far of each matrix."""

    name: str
    tensor: GgufTensor
    view: View
    tallies: list[Tally] = field(init=False)

    def __post_init__(self) -> None:
        self.tallies = [Tally() for _ in range(math.prod(self.view.shape[:-2]))]

    def slabs(self) -> Iterator[Panel]:
        return slabs(self.view, self.tensor.nbytes // math.prod(self.view.shape[:-1]))


class WeightComparison:
    def __init__(self, stored: Mapping[str, Stored], rounding: Rounding, ctx: Context) -> None:
        self._stored = stored
        self._rounding = rounding
        self._ctx = ctx
        self._lock = threading.Lock()
        self._done = 0

    def run(self, pairs: list[Pair]) -> tuple[list[TensorCheck], list[str]]:
        """A verdict on each tensor, and what is wrong with those that fail."""
        total = sum(pair.tensor.nbytes for pair in pairs)
        work = ((pair, slab) for pair in pairs for slab in pair.slabs())
        parallel.run(
            work,
            self._compare,
            self._ctx.threads,
            tick=lambda: self._ctx.report("Verifying", self._done, total),
        )
        checks, problems = [], []
        for pair in pairs:
            with np.errstate(all="ignore"):
                failed = self._failed_matrices(pair)
                problems += [self._describe(pair, matrix) for matrix in failed[:_DESCRIBED_MATRICES]]
            if len(failed) > _DESCRIBED_MATRICES:
                problems[-1] += f" ({len(failed)} of its {len(pair.tallies)} matrices fail)"
            error = max(map(_relative_error, pair.tallies))
            checks.append(TensorCheck(name=pair.name, type=pair.tensor.type, error=error, ok=not failed))
        return checks, problems

    def _compare(self, item: tuple[Pair, Panel], scratch: Scratch) -> None:
        pair, slab = item
        tensor, height = pair.tensor, slab.rows[1] - slab.rows[0]
        if isinstance(tensor, Q8AlignTensor):
            planes = tensor.read_planes(*slab.rows, scratch)
        else:
            packed = tensor.read_blocks(*slab.rows, scratch)
        tally = Tally()
        for box, source in slab.read(pair.view, self._stored, scratch):
            start, stop = box[-1]
            with np.errstate(all="ignore"), naming(pair.name):
                if isinstance(tensor, Q8AlignTensor):
                    values, scales = (_band(plane, start, stop, tensor.shape[-1]) for plane in planes)
                    found = blocks.compare_planes(values, scales, source)
                else:
                    band = slice(formats.row_bytes(tensor.type, start), formats.row_bytes(tensor.type, stop))
                    found = blocks.compare_blocks(packed[:, band], tensor.type, source, self._rounding)
            tally.add(found, box[-2][0] if len(box) > 1 else 0, start)
        with self._lock:
            pair.tallies[slab.matrix].add(tally)
            self._done += tensor.nbytes * height // math.prod(pair.view.shape[:-1])

    def _failed_matrices(self, pair: Pair) -> list[int]:
        failed = {matrix for matrix, tally in enumerate(pair.tallies) if tally.bad_blocks}
        errors = {
            matrix: tally.error
            for matrix, tally in enumerate(pair.tallies)
            if matrix not in failed and not tally.error <= self._allowed(pair.tensor.type, tally)
        }
        if errors:
            own = self._own_errors(pair, set(errors))
            margin = bounds.OWN_ENCODING_MARGIN**2
            failed.update(matrix for matrix, error in errors.items() if not error <= margin * own[matrix])
        return sorted(failed)

    def _allowed(self, type: str, tally: Tally) -> float:
        return bounds.matrix_limit(type, self._rounding, tally.peak_squares, tally.energy)

    def _own_errors(self, pair: Pair, matrices: set[int]) -> dict[int, float]:
        """What our own encoder loses on these matrices, for weights that suit their type badly."""
        errors = dict.fromkeys(matrices, 0.0)

        def measure(item: tuple[int, view_reading.Box], scratch: Scratch) -> None:
            matrix, box = item
            source = view_reading.read(pair.view, self._stored, box, scratch)
            with np.errstate(all="ignore"):
                error = blocks.own_error(source.reshape(-1, source.shape[-1]), pair.tensor.type).sum()
            with self._lock:
                errors[matrix] += float(error)

        boxes = ((slab.matrix, box) for slab in pair.slabs() if slab.matrix in errors for box in slab.tiles)
        parallel.run(boxes, measure, self._ctx.threads)
        return errors

    def _describe(self, pair: Pair, matrix: int) -> str:
        tally, type = pair.tallies[matrix], pair.tensor.type
        noun = "expert" if is_routed(pair.name) else "matrix"
        where = pair.name if len(pair.tallies) == 1 else f"{pair.name}, {noun} {matrix}"
        error = _relative_error(tally)
        if error > 0.5 and len(pair.tallies) > 1 and (other := self._lookalike(pair, matrix)) is not None:
            return f"{where}: holds the source's {noun} {other}"
        if not math.isfinite(tally.energy) and not math.isfinite(tally.error):
            return f"{where}: the source holds a NaN, an infinity or a value too large to compare"
        size = f"its relative error is {error:.3g}" if math.isfinite(error) else "it holds an absurd value"
        if tally.first_bad is None:
            allowed = math.sqrt(self._allowed(type, tally) / (tally.energy or 1))
            return f"{where}: {size}, and {type} allows {allowed:.3g}"
        count = "1 block is" if tally.bad_blocks == 1 else f"{tally.bad_blocks:,} blocks are"
        row, column = tally.first_bad
        return f"{where}: {count} off by more than {type} allows, from row {row}, column {column}; {size}"

    def _lookalike(self, pair: Pair, matrix: int) -> int | None:
        """Another matrix of the source whose corner this one's matches."""
        height, width = pair.view.shape[-2:]
        rows, columns = min(height, _PROBE_ROWS), min(width, _PROBE_COLUMNS)
        held = codec.to_f32(pair.tensor.read(matrix * height, matrix * height + rows, Scratch()))[:, :columns]
        distances = [
            np.square(
                view_reading.read_f32(pair.view, self._stored, (*lead, (0, rows), (0, columns))) - held
            ).sum()
            for lead in view_reading.matrices(pair.view.shape)
        ]
        nearest = int(np.argmin(distances))
        return nearest if distances[nearest] < 0.5 * distances[matrix] else None


def _band(plane: NDArray[Any], start: int, stop: int, columns: int) -> NDArray[Any]:
    """The part of a q8align plane that holds these columns of every row."""
    by_block = plane.reshape(len(plane) // 2, columns // bounds.RUN, -1)
    return np.ascontiguousarray(by_block[:, start // bounds.RUN : stop // bounds.RUN]).reshape(len(plane), -1)


def _relative_error(tally: Tally) -> float:
    if tally.error == 0:
        return 0.0
    return (
        math.sqrt(tally.error / tally.energy) if math.isfinite(tally.error) and tally.energy > 0 else math.inf
    )
