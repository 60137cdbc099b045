"""Fills partial files: reads a tile, packs it and writes it at its offset, on every core."""

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.base import parallel, system
from ggufsmith.base.scratch import Scratch
from ggufsmith.errors import OutputError, WeightError
from ggufsmith.gguf_io.planes import line_bytes, rows_per_line
from ggufsmith.planning.work import Encoding, Work
from ggufsmith.quant import codec, formats, lines
from ggufsmith.quant.errors import NonFiniteError, RangeError
from ggufsmith.source import view_reading
from ggufsmith.source.prefetch import prefetching
from ggufsmith.source.stored import Span
from ggufsmith.writing import partial
from ggufsmith.writing.ledger import BegunUnit, Ledger
from ggufsmith.writing.work_units import Limits, Unit, remaining_units

# For each encoding, each plane's bytes as [lines, bytes a line].
Packed = list[list[NDArray[np.uint8]]]


def execute(work: Work, limits: Limits, report: Callable[[int], None] | None = None) -> None:
    """Does what the work's partial files still lack. `report` is told the bytes written so far."""
    _Executor(work, limits).run(report)


class _Panel:
    """A unit in flight. When it has several steps, threads fill it together and the last one writes it."""

    def __init__(self, entry: BegunUnit) -> None:
        self.entry = entry
        self.packed = _buffers(entry.unit, np.empty) if len(entry.unit.steps) > 1 else None
        self._steps_left = len(entry.unit.steps)
        self._lock = threading.Lock()

    def finish_step(self) -> bool:
        with self._lock:
            self._steps_left -= 1
            return self._steps_left == 0


class _Executor:
    def __init__(self, work: Work, limits: Limits) -> None:
        self.work = work
        self.limits = limits
        self.done = {}
        for index, target in work.targets.items():
            position = partial.recorded_position(target, work.key)
            if position is None:
                raise OutputError(
                    f"{partial.partial_path(target)} is missing or belongs to another run. "
                    "Every machine must see the output folder at the same path."
                )
            self.done[index] = position
        self.ledger = Ledger(work, self.done, self._release if limits.release_cache else lambda unit: None)

    def run(self, report: Callable[[int], None] | None) -> None:
        units = remaining_units(self.work, self.done, self.limits)
        spans = itertools.chain.from_iterable(map(self._spans, units))
        tick = (lambda: report(self.ledger.written)) if report else None
        with self.ledger.recording(), prefetching(spans, self.limits.prefetch_bytes) as cancel:
            parallel.run(self._steps(), self._step, self.limits.threads, tick=tick, cancel=cancel)

    def _steps(self) -> Iterator[tuple[_Panel, view_reading.Box]]:
        job, element_bytes = None, 0
        for unit in remaining_units(self.work, self.done, self.limits):
            if unit.job is not job:
                job = unit.job
                wide = any(self.work.stored[leaf.name].dtype == "f32" for leaf in job.view.leaves())
                element_bytes = 4 if wide else 2
            panel = _Panel(self.ledger.begin(unit, unit.elements * element_bytes))
            for box in unit.steps:
                yield panel, box

    def _step(self, step: tuple[_Panel, view_reading.Box], scratch: Scratch) -> None:
        panel, box = step
        unit = panel.entry.unit
        try:
            packed = panel.packed or _buffers(unit, scratch.empty)
            self._pack(unit, box, packed, scratch)
            if panel.finish_step():
                self._write(unit, packed)
                panel.packed = None
                self.ledger.finish(panel.entry)
        except BaseException as error:
            self.ledger.abandon(error)
            raise

    def _pack(self, unit: Unit, box: view_reading.Box, packed: Packed, scratch: Scratch) -> None:
        job, stored = unit.job, self.work.stored
        (start, stop), origin = box[-1], unit.box[-1][0]
        importance = None if job.importance is None else job.importance.of(box)
        values = None
        for encoding, buffers in zip(job.encodings, packed, strict=True):
            firsts, lasts = (line_bytes(encoding.type, column - origin) for column in (start, stop))
            planes = [
                buffer[:, first:last] for buffer, first, last in zip(buffers, firsts, lasts, strict=True)
            ]
            if encoding.copy_of is not None:
                in_bytes = (*box[:-1], (0, encoding.copy_of.shape[-1]))
                blocks = view_reading.gather(
                    encoding.copy_of,
                    in_bytes,
                    lambda leaf, a, b: stored[leaf.name].read_blocks(a, b, scratch),
                )
                planes[0][:] = blocks.reshape(planes[0].shape)
                if _holds_nan(planes[0], encoding.type):
                    raise WeightError(_not_finite(unit, box))
            else:
                if values is None:
                    values = view_reading.read(job.view, stored, box, scratch).reshape(-1, stop - start)
                try:
                    lines.pack_into(values, planes, encoding.type, importance, self.work.keep_grid, scratch)
                except (NonFiniteError, RangeError) as error:
                    raise WeightError(_bad_weight(unit, box, encoding, values, error)) from None
            if self.work.big_endian:
                planes[0].view(f"u{formats.row_bytes(encoding.type, 1)}").byteswap(inplace=True)

    def _write(self, unit: Unit, packed: Packed) -> None:
        for target, buffer, offset, pitch in _destinations(unit, packed):
            with self.ledger.files.using(target) as descriptor:
                if buffer.shape[1] == pitch:
                    system.write_at(descriptor, buffer, offset)
                    system.start_writeback(descriptor, offset, buffer.size)
                else:
                    for line, data in enumerate(buffer):
                        system.write_at(descriptor, data, offset + line * pitch)

    def _spans(self, unit: Unit) -> Iterator[Span]:
        for box in unit.steps:
            yield from view_reading.spans(unit.job.view, self.work.stored, box)

    def _release(self, unit: Unit) -> None:
        """Drops a recorded unit's source and output from the page cache."""
        for span in self._spans(unit):
            span.file.release(span.offset, span.length)
        for target, shape, offset, pitch in _destinations(unit, _buffers(unit, lambda shape, _: shape)):
            with self.ledger.files.using(target) as descriptor:
                system.release_cache(descriptor, offset, shape[0] * pitch)


def _buffers(unit: Unit, allocate: Callable[[tuple[int, int], type], Any]) -> Any:
    *_, rows, columns = (1, *view_reading.extents(unit.box))
    return [
        [
            allocate((rows // rows_per_line(each.type), size), np.uint8)
            for size in line_bytes(each.type, columns)
        ]
        for each in unit.job.encodings
    ]


def _destinations(unit: Unit, packed: list[list[Any]]) -> Iterator[tuple[int, Any, int, int]]:
    """For each plane in each file: the target, its entry in `packed`, its offset and its line pitch."""
    *_, height, width = (1, *unit.job.view.shape)
    *_, (row, _), (column, _) = ((0, 1), *unit.box)
    for encoding, buffers in zip(unit.job.encodings, packed, strict=True):
        line = (unit.matrix * height + row) // rows_per_line(encoding.type)
        pitches, indents = line_bytes(encoding.type, width), line_bytes(encoding.type, column)
        for place in encoding.places:
            for buffer, start, pitch, indent in zip(buffers, place.offsets, pitches, indents, strict=True):
                yield place.target, buffer, start + line * pitch + indent, pitch


def _holds_nan(copied: NDArray[np.uint8], type: str) -> bool:
    """Copied floats may be infinite, as a mask is."""
    return type in formats.FLOAT_TYPES and bool(np.isnan(codec.unpack(copied, type)).any())


def _named(unit: Unit, box: view_reading.Box) -> str:
    sources = ", ".join(view_reading.sources_of(unit.job.view, box))
    return unit.job.name if sources in ("", unit.job.name) else f"{sources} (for {unit.job.name})"


def _not_finite(unit: Unit, box: view_reading.Box) -> str:
    return (
        f"{_named(unit, box)} holds a NaN or an infinity. Download the source again, or use an earlier save."
    )


def _bad_weight(
    unit: Unit, box: view_reading.Box, encoding: Encoding, values: NDArray[Any], error: Exception
) -> str:
    if isinstance(error, NonFiniteError):
        return _not_finite(unit, box)
    tensor = _named(unit, box)
    largest = float(np.abs(codec.to_f32(values)).max())
    return (
        f"{tensor} holds {largest:.3g}, which overflows f16 when stored as {encoding.type}. Use bf16 or f32."
    )
