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
from ggufsmith.base.wording import listed
from ggufsmith.commands.verify import blocks, bounds, calibrated, slopes
from ggufsmith.commands.verify.blocks import Tally
from ggufsmith.commands.verify.bounds import Rounding
from ggufsmith.commands.verify.repacking import Repacking
from ggufsmith.commands.verify.slopes import Totals
from ggufsmith.commands.verify.verdict import TensorCheck
from ggufsmith.errors import naming
from ggufsmith.gguf_io.solved_record import Entry
from ggufsmith.quant import codec, formats
from ggufsmith.quant.tensor_names import is_routed
from ggufsmith.source import view_reading
from ggufsmith.source.gguf_tensors import GgufTensor, Q8AlignTensor
from ggufsmith.source.stored import Stored
from ggufsmith.source.tiles import Panel, slabs

_DESCRIBED_MATRICES = 3
_PROBE_ROWS, _PROBE_COLUMNS = 4, 64
_UNRELATED_SLOPE = 0.25
_OTHER_SOURCE = "so it was made from another source, or with another --lora"


@dataclass
class Pair:
    """A tensor of the file, the view that it should hold, and what is known so far of each matrix."""

    name: str
    tensor: GgufTensor
    view: View
    rounding: Rounding
    # What calibration recorded of it, if the rounding is RECORDED.
    entry: Entry | None = None
    repacking: Repacking | None = None
    tallies: list[Tally] = field(init=False)
    # The blocks that `repacking` does not give, for the matrices that have any.
    unlike: dict[int, Tally] = field(default_factory=dict)
    # What is wrong with a matrix, for those that fail.
    faults: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tallies = [Tally() for _ in range(math.prod(self.view.shape[:-2]))]

    def slabs(self) -> Iterator[Panel]:
        return slabs(self.view, self.tensor.nbytes // math.prod(self.view.shape[:-1]))


class WeightComparison:
    def __init__(self, stored: Mapping[str, Stored], ctx: Context) -> None:
        self._stored = stored
        self._ctx = ctx
        self._lock = threading.Lock()
        self._done = 0
        self._slightly_off: dict[str, None] = {}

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
                self._judge(pair)
                self._judge_by_repacking(pair)
                failed = sorted(pair.faults)
                problems += [self._describe(pair, matrix) for matrix in failed[:_DESCRIBED_MATRICES]]
            if len(failed) > _DESCRIBED_MATRICES:
                problems[-1] += f" ({len(failed)} of its {len(pair.tallies)} matrices fail)"
            error = max(map(_relative_error, pair.tallies))
            checks.append(TensorCheck(name=pair.name, type=pair.tensor.type, error=error, ok=not failed))
        if self._slightly_off:
            self._ctx.note(
                f"The source's {listed(list(self._slightly_off))} differ from what was calibrated, though by "
                "no more than saving them in bf16 would explain."
            )
        return checks, problems

    def _compare(self, item: tuple[Pair, Panel], scratch: Scratch) -> None:
        pair, slab = item
        tensor, height = pair.tensor, slab.rows[1] - slab.rows[0]
        if isinstance(tensor, Q8AlignTensor):
            planes = tensor.read_planes(*slab.rows, scratch)
        else:
            packed = tensor.read_blocks(*slab.rows, scratch)
        tally, unlike = Tally(), Tally()
        for box, source in slab.read(pair.view, self._stored, scratch):
            row, (start, stop) = box[-2][0] if len(box) > 1 else 0, box[-1]
            with np.errstate(all="ignore"), naming(pair.name):
                if isinstance(tensor, Q8AlignTensor):
                    values, scales = (_band(plane, start, stop, tensor.shape[-1]) for plane in planes)
                    found = blocks.compare_planes(values, scales, source)
                else:
                    band = slice(formats.row_bytes(tensor.type, start), formats.row_bytes(tensor.type, stop))
                    found = blocks.compare_blocks(packed[:, band], tensor.type, source, pair.rounding)
                    if pair.repacking:
                        unlike.add(pair.repacking.compare(packed[:, band], source, box), row, start)
            tally.add(found, row, start)
        if len(slab.box) > 1 and slab.box[-2][0] == 0:
            with np.errstate(all="ignore"):
                self._check_calibrated(pair, slab)
        with self._lock:
            pair.tallies[slab.matrix].add(tally)
            if unlike.bad_blocks:
                pair.unlike.setdefault(slab.matrix, Tally()).add(unlike)
            self._done += tensor.nbytes * height // math.prod(pair.view.shape[:-1])

    def _check_calibrated(self, pair: Pair, first: Panel) -> None:
        """The checks that take a matrix as one piece. They run with its first slab."""
        tensor, (height, width), start = pair.tensor, pair.view.shape[-2:], first.rows[0]
        entry = formats.FORMATS[tensor.type]
        if pair.entry is not None:
            if calibrated.checksum(tensor, start, start + height) != pair.entry.checksums[first.matrix]:
                pair.faults[first.matrix] = "its bytes are not those that calibration wrote"
        elif pair.rounding is Rounding.ERROR_FEEDBACK and entry.levels and height >= calibrated.LEAST_ROWS:
            rows = min(height, calibrated.MOST_ROWS)
            source = view_reading.read(pair.view, self._stored, (*first.box[:-2], (0, rows), (0, width)))
            packed = tensor.read_blocks(start, start + rows, Scratch())
            ratio = calibrated.calmest_error(
                packed, tensor.type, source.reshape(rows, width), coupled=not is_routed(pair.name)
            )
            if ratio > calibrated.CALMEST_LIMIT and width > bounds.RUN:
                pair.faults[first.matrix] = (
                    f"its best columns have {ratio:.3g} times plain rounding's error, {_OTHER_SOURCE}"
                )

    def _judge(self, pair: Pair) -> None:
        type, entry = pair.tensor.type, formats.FORMATS[pair.tensor.type]
        found = Totals(*np.transpose([tally.sums for tally in pair.tallies]))
        if pair.entry is not None:
            self._judge_by_record(pair, pair.entry)
            # A record vouches for whatever was solved, but no solver's work is unrelated to its source.
            allowed, askew = (
                np.where(found.slope < _UNRELATED_SLOPE, 0, np.inf),
                np.zeros(len(pair.tallies), bool),
            )
        else:
            self._judge_parts(pair)
            sums = zip(found.peak_squares, found.energy, strict=True)
            allowed = np.array([bounds.matrix_limit(type, pair.rounding, *each) for each in sums])
            askew = slopes.is_askew(found, entry, pair.rounding, whole_matrix=True) & (entry.block > 1)
            askew &= not entry.ternary
        too_far = ~(found.error <= allowed)
        for matrix in set(np.flatnonzero(too_far | askew).tolist()) - pair.faults.keys():
            own = self._own_totals(pair, matrix)
            if askew[matrix] and not slopes.is_excused(
                pair.tallies[matrix].totals, own, entry, pair.rounding
            ):
                pair.faults[matrix] = f"its weights are {found.slope[matrix]:.3g} times the source's"
            elif too_far[matrix] and not found.error[matrix] <= bounds.OWN_ENCODING_MARGIN**2 * own.error:
                share = math.sqrt(allowed[matrix] / (found.energy[matrix] or 1))
                pair.faults[matrix] = (
                    f"{type} allows an error of {share:.3g}" if share else "it is not the source's"
                )

    def _judge_parts(self, pair: Pair) -> None:
        for matrix, tally in enumerate(pair.tallies):
            if tally.first_bad is not None:
                fault = f"{_blocks_are(tally)} off by more than {pair.tensor.type} allows"
                place = tally.first_bad
            elif tally.first_bad_row is not None:
                count = "1 row does" if tally.bad_rows == 1 else f"{tally.bad_rows:,} rows do"
                fault, place = f"{count} not follow the source's", tally.first_bad_row
            else:
                continue
            pair.faults[matrix] = f"{fault}, from row {place.row}, column {place.column}"

    def _judge_by_repacking(self, pair: Pair) -> None:
        for matrix, tally in pair.unlike.items():
            if pair.repacking and tally.first_bad and tally.bad_blocks > pair.repacking.allowed:
                row, column = tally.first_bad
                fault = f"{_blocks_are(tally)} not what packing again gives, from row {row}, column {column}"
                pair.faults.setdefault(matrix, fault)

    def _judge_by_record(self, pair: Pair, entry: Entry) -> None:
        for matrix, (tally, recorded) in enumerate(zip(pair.tallies, entry.errors.tolist(), strict=True)):
            if matrix in pair.faults or calibrated.has_recorded_error(tally, recorded, calibrated.SUMMING):
                continue
            if tally.narrow_source and calibrated.has_recorded_error(tally, recorded, calibrated.SAVING):
                self._slightly_off[pair.name] = None
            else:
                pair.faults[matrix] = (
                    f"its bytes are whole, but its error is not the one recorded, {_OTHER_SOURCE}"
                )

    def _own_totals(self, pair: Pair, matrix: int) -> Totals:
        """How our own encoder does on a matrix, whose weights may suit their type badly."""
        total = np.zeros(len(Totals._fields))

        def measure(box: view_reading.Box, scratch: Scratch) -> None:
            source = view_reading.read(pair.view, self._stored, box, scratch)
            with np.errstate(all="ignore"):
                own = blocks.own_sums(source.reshape(-1, source.shape[-1]), pair.tensor.type)
                if own is not None:
                    with self._lock:
                        total[:] += np.sum(slopes.totals(own, own.shape[2]), axis=1)

        # No encoder does worse than leaving the weights out.
        if pair.tallies[matrix].error <= bounds.OWN_ENCODING_MARGIN**2 * pair.tallies[matrix].energy:
            boxes = (box for slab in pair.slabs() if slab.matrix == matrix for box in slab.tiles)
            parallel.run(boxes, measure, self._ctx.threads)
        return Totals(*total)

    def _describe(self, pair: Pair, matrix: int) -> str:
        tally = pair.tallies[matrix]
        noun = "expert" if is_routed(pair.name) else "matrix"
        where = pair.name if len(pair.tallies) == 1 else f"{pair.name}, {noun} {matrix}"
        error = _relative_error(tally)
        if error > 0.5 and len(pair.tallies) > 1 and (other := self._lookalike(pair, matrix)) is not None:
            return f"{where}: holds the source's {noun} {other}"
        if not math.isfinite(tally.energy) and not math.isfinite(tally.error):
            return f"{where}: the source holds a NaN, an infinity or a value too large to compare"
        size = f"its relative error is {error:.3g}" if math.isfinite(error) else "it holds an absurd value"
        return f"{where}: {pair.faults[matrix]}; {size}"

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


def _blocks_are(tally: Tally) -> str:
    return "1 block is" if tally.bad_blocks == 1 else f"{tally.bad_blocks:,} blocks are"


def _relative_error(tally: Tally) -> float:
    if tally.error == 0:
        return 0.0
    return (
        math.sqrt(tally.error / tally.energy) if math.isfinite(tally.error) and tally.energy > 0 else math.inf
    )
