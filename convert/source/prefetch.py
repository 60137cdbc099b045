"""Fetches remote bytes ahead of the work that will read them, within a budget of memory.

The coming reads are taken a batch at a time, sorted, merged into ranges and handed to a few connections.
Planning stays a fixed number of batches ahead of the readers. Fetched ranges stay until their room is
needed, so bytes that neighbouring tiles share are fetched once. A read that nobody announced still works.
"""

import bisect
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from ggufsmith.errors import NetworkError
from ggufsmith.source.background import Background
from ggufsmith.source.stored import Span

_CONNECTIONS = 8
_BATCHES_AHEAD = 3
_BATCHES_IN_BUDGET = 8
_LARGEST_BATCH = 32 << 20
_LARGEST_RANGE = 8 << 20
_SPANS_IN_BATCH = 4096
# A gap between two ranges is fetched too if it is small, and while such gaps stay under 1/50 of the total.
_LARGEST_GAP = 256 << 10
_USEFUL_BYTES_PER_GAP_BYTE = 50
_FREE_GAP_BYTES = 4096
_POLL_SECONDS = 0.1

_active: list["_Prefetcher"] = []
_START = attrgetter("start")


class DistantFile(ABC):
    """A `ByteFile` whose reads are slow enough to be worth fetching ahead."""

    # False once there is a copy on this machine.
    is_distant = True

    @abstractmethod
    def fetch(self, offset: int, buffer: memoryview, cancelled: threading.Event) -> None: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer = buffer.cast("B")
        for prefetcher in reversed(_active.copy()):
            if prefetcher.knows(self):
                prefetcher.read_into(self, offset, buffer)
                return
        self.fetch(offset, buffer, threading.Event())

    def release(self, offset: int, length: int) -> None:  # noqa: B027
        """Nothing of it is in the page cache."""


@contextmanager
def prefetching(spans: Iterable[Span], budget_bytes: int) -> Iterator[Callable[[], None]]:
    """`spans` lists the reads to come, in order. It is left alone until a remote file is read.

    Gives a function that makes waiting reads fail at once, where retries could hold them for minutes.
    """
    prefetcher = _Prefetcher(spans, budget_bytes)
    _active.append(prefetcher)
    try:
        yield prefetcher.cancel
    finally:
        _active.remove(prefetcher)
        prefetcher.close()


@dataclass(eq=False)
class _Range:
    file: DistantFile
    start: int
    stop: int
    batch: int
    done: threading.Event = field(default_factory=threading.Event)
    # The bytes, or why they could not be had.
    outcome: memoryview | BaseException | None = None

    def fetch(self, cancelled: threading.Event) -> None:
        try:
            buffer = np.empty(self.stop - self.start, np.uint8).data
            self.file.fetch(self.start, buffer, cancelled)
            self.outcome = buffer
        except BaseException as error:
            self.outcome = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.done.set()

    def wait(self, cancelled: threading.Event) -> memoryview:
        while not self.done.wait(_POLL_SECONDS):
            if cancelled.is_set():
                raise NetworkError(f"reading {self.file} was cancelled")
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


class _Cache:
    """Ranges that do not overlap. The least recently used go first."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._by_age: OrderedDict[_Range, None] = OrderedDict()
        self.by_file: defaultdict[DistantFile, list[_Range]] = defaultdict(list)

    def at(self, file: DistantFile, offset: int, stop: int) -> _Range | int:
        """The range that holds `offset`, or else where the hole there ends, at most `stop`."""
        ranges = self.by_file[file]
        after = bisect.bisect_right(ranges, offset, key=_START)
        if after and offset < ranges[after - 1].stop:
            self._by_age.move_to_end(ranges[after - 1])
            return ranges[after - 1]
        return min(stop, ranges[after].start) if after < len(ranges) else stop

    def holes(self, file: DistantFile, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            found = self.at(file, start, stop)
            if isinstance(found, int):
                yield start, found
            start = found if isinstance(found, int) else found.stop

    def add(self, new: _Range) -> None:
        bisect.insort(self.by_file[new.file], new, key=_START)
        self._by_age[new] = None
        self._room -= new.stop - new.start
        while self._room < 0 and len(self._by_age) > 1:
            oldest, _ = self._by_age.popitem(last=False)
            ranges = self.by_file[oldest.file]
            del ranges[bisect.bisect_left(ranges, oldest.start, key=_START)]
            self._room += oldest.stop - oldest.start


_Piece = tuple[DistantFile, int, int]


class _Prefetcher:
    def __init__(self, spans: Iterable[Span], budget: int) -> None:
        self._batch_bytes = min(max(budget // _BATCHES_IN_BUDGET, 64 << 10), _LARGEST_BATCH)
        self._range_bytes = min(self._batch_bytes, max(self._batch_bytes // 3, 1 << 20), _LARGEST_RANGE)
        self._pieces = self._split(spans)
        self._cache = _Cache(self._batch_bytes * _BATCHES_IN_BUDGET)
        self._changed = threading.Condition()
        self._cancelled = threading.Event()
        self._connections = Background(_CONNECTIONS)
        self._planner: threading.Thread | None = None
        self._planned = 0
        self._reached = 0
        self._finished = False
        self._gap_allowance = _FREE_GAP_BYTES

    def knows(self, file: DistantFile) -> bool:
        """Whether to read this file here. With two jobs in one process, each must serve its own files."""
        with self._changed:
            if self._planner is None:
                self._planner = threading.Thread(target=self._plan, name="ggufsmith-prefetch", daemon=True)
                self._planner.start()
            self._changed.wait_for(lambda: file in self._cache.by_file or not self._is_planning())
            return file in self._cache.by_file

    def read_into(self, file: DistantFile, offset: int, buffer: memoryview) -> None:
        position, stop = offset, offset + buffer.nbytes
        while position < stop:
            held = self._range_at(file, position, stop)
            end = min(stop, held.stop)
            part = np.frombuffer(
                held.wait(self._cancelled)[position - held.start : end - held.start], np.uint8
            )
            np.frombuffer(buffer, np.uint8)[position - offset : end - offset] = part
            position = end

    def cancel(self) -> None:
        with self._changed:
            self._cancelled.set()
            self._changed.notify_all()

    def close(self) -> None:
        self.cancel()
        if self._planner is not None:
            self._planner.join()
        # Queued ranges fail at once now, which wakes whoever still waits for one.
        self._connections.shutdown()

    def _range_at(self, file: DistantFile, offset: int, stop: int) -> _Range:
        with self._changed:
            while isinstance(found := self._cache.at(file, offset, stop), int) and self._is_planning():
                self._changed.wait()
            if isinstance(found, _Range):
                if found.batch > self._reached:
                    self._reached = found.batch
                    self._changed.notify_all()
                return found
            unplanned = _Range(file, offset, min(found, offset + self._range_bytes), 0)
            self._cache.add(unplanned)
        unplanned.fetch(self._cancelled)
        return unplanned

    def _is_planning(self) -> bool:
        return not self._finished and self._planned <= self._reached + _BATCHES_AHEAD

    def _plan(self) -> None:
        try:
            while batch := self._next_batch():
                with self._changed:
                    for merged in self._merge(batch):
                        self._cache.add(merged)
                        self._connections.submit(merged.fetch, self._cancelled)
                    self._planned += 1
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_planning() or self._cancelled.is_set())
        finally:
            with self._changed:
                self._finished = True
                self._changed.notify_all()

    def _split(self, spans: Iterable[Span]) -> Iterator[_Piece]:
        for file, offset, length in spans:
            if self._cancelled.is_set():
                return
            if isinstance(file, DistantFile) and file.is_distant:
                for start in range(offset, offset + length, self._range_bytes):
                    yield file, start, min(start + self._range_bytes, offset + length)

    def _next_batch(self) -> list[_Piece]:
        """The next bytes that are not held yet, in the order of their first use."""
        batch: dict[_Piece, None] = {}
        size = 0
        for file, start, stop in self._pieces:
            with self._changed:
                for hole in self._cache.holes(file, start, stop):
                    size += 0 if (file, *hole) in batch else hole[1] - hole[0]
                    batch[file, *hole] = None
            if size >= self._batch_bytes or len(batch) >= _SPANS_IN_BATCH:
                break
        return [] if self._cancelled.is_set() else list(batch)

    def _merge(self, batch: list[_Piece]) -> list[_Range]:
        first_use: dict[_Range, int] = {}
        last: _Range | None = None
        for order, (file, begin, end) in sorted(enumerate(batch), key=lambda it: (id(it[1][0]), it[1][1])):
            if last is not None and last.file is file and begin < last.stop:
                first_use[last] = min(first_use[last], order)
                begin = last.stop
            for start, stop in self._cache.holes(file, begin, end):
                self._gap_allowance += (stop - start) // _USEFUL_BYTES_PER_GAP_BYTE
                if last is not None and self._can_extend(last, file, start, stop):
                    self._gap_allowance -= start - last.stop
                    last.stop = stop
                else:
                    last = _Range(file, start, stop, self._planned)
                first_use[last] = min(first_use.get(last, order), order)
        return sorted(first_use, key=first_use.__getitem__)

    def _can_extend(self, last: _Range, file: DistantFile, start: int, stop: int) -> bool:
        return (
            last.file is file
            and stop - last.start <= self._range_bytes
            and start - last.stop <= min(_LARGEST_GAP, self._gap_allowance)
            and self._cache.at(file, last.stop, stop) == stop
        )
