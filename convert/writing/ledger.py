"""Keeps count of the units in flight, and records in each file how far the work has come."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ggufsmith.planning.work import Work
from ggufsmith.writing import partial
from ggufsmith.writing.open_files import OpenFiles
from ggufsmith.writing.work_units import Position, Unit, output_bytes

# The most work that a kill can cost, counted in bytes read or written, whichever is more.
MAX_UNRECORDED_BYTES = 256_000_000
RECORD_EVERY_BYTES = 64_000_000


@dataclass(eq=False)
class BegunUnit:
    unit: Unit
    cost: int
    written: int
    finished: bool = False


class Ledger:
    """Units finish in any order, but a position is recorded only once all units before it are on the disk.

    A thread of its own does the syncing, so that the packers wait only when they get too far ahead of it.
    """

    def __init__(self, work: Work, done: dict[int, Position], on_recorded: Callable[[Unit], None]) -> None:
        self.written = 0
        self.files = OpenFiles(work)
        self._work = work
        self._done = dict(done)
        self._on_recorded = on_recorded
        self._changed = threading.Condition()
        self._running: deque[BegunUnit] = deque()
        self._ready: list[BegunUnit] = []
        self._ready_cost = 0
        self._unrecorded_cost = 0
        self._crowded = False
        self._closing = False
        self._failure: BaseException | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """On leaving, by success or failure, records all that can be and closes the files."""
        recorder = threading.Thread(target=self._record_until_closed, daemon=True)
        recorder.start()
        try:
            yield
        finally:
            with self._changed:
                self._closing = True
                self._changed.notify_all()
            with contextlib.closing(self.files):
                recorder.join()
        if self._failure:
            raise self._failure

    def begin(self, unit: Unit, source_bytes: int) -> BegunUnit:
        written = output_bytes(unit.job, unit.elements)
        entry = BegunUnit(unit, max(written, source_bytes), written)
        with self._changed:
            while self._unrecorded_cost and self._unrecorded_cost + entry.cost > MAX_UNRECORDED_BYTES:
                if self._failure:
                    break
                self._crowded = True
                self._changed.notify_all()
                self._changed.wait()
            if self._failure:
                raise self._failure
            self._crowded = False
            self._unrecorded_cost += entry.cost
            self._running.append(entry)
        return entry

    def finish(self, entry: BegunUnit) -> None:
        with self._changed:
            entry.finished = True
            self.written += entry.written
            while self._running and self._running[0].finished:
                self._ready.append(self._running.popleft())
                self._ready_cost += self._ready[-1].cost
            if self._due():
                self._changed.notify_all()

    def abandon(self, error: BaseException) -> None:
        """Wakes whoever waits on a unit that will never finish."""
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _due(self) -> bool:
        return self._ready_cost >= RECORD_EVERY_BYTES or (self._crowded and bool(self._ready))

    def _record_until_closed(self) -> None:
        try:
            closing = False
            while not closing:
                with self._changed:
                    self._changed.wait_for(lambda: self._closing or self._due())
                    closing, batch, cost = self._closing, self._ready, self._ready_cost
                    self._ready, self._ready_cost = [], 0
                if batch:
                    self._record([entry.unit for entry in batch])
                with self._changed:
                    self._unrecorded_cost -= cost
                    self._changed.notify_all()
        except BaseException as error:
            self.abandon(error)

    def _record(self, units: list[Unit]) -> None:
        position = units[-1].end
        targets = {target for unit in units for target in unit.job.targets}
        for index in targets:
            target = self._work.targets[index]
            self._done[index] = max(self._done[index], position)
            with self.files.using(index) as descriptor:
                partial.record(descriptor, target, self._work.key, self._done[index])
        for unit in units:
            self._on_recorded(unit)
