"""The prefetcher gives the right bytes in any order of reading, fetches ahead, and keeps to its budget."""

import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggufsmith.errors import NetworkError
from ggufsmith.source.local import LocalFile
from ggufsmith.source.prefetch import DistantFile, prefetching
from ggufsmith.source.raw import read_bytes_at
from ggufsmith.source.stored import Span

KIB = 1 << 10
CONTENT = random.Random(0).randbytes(16 << 20)


class Counted(DistantFile):
    def __init__(self, fails_from=1 << 40):
        self.fetched = []
        self.progress = threading.Condition()
        self.fails_from = fails_from

    def fetch(self, offset, buffer, cancelled):
        if offset + len(buffer) > self.fails_from:
            raise NetworkError("lost")
        buffer[:] = memoryview(CONTENT)[offset : offset + len(buffer)]
        with self.progress:
            self.fetched.append(len(buffer))
            self.progress.notify_all()


def is_right(span):
    return read_bytes_at(*span) == CONTENT[span.offset : span.offset + span.length]


def tiles(file, overlap=0):
    return [Span(file, start, 16 * KIB + overlap) for start in range(0, len(CONTENT) - 16 * KIB, 16 * KIB)]


@pytest.mark.parametrize("threads", [1, 6])
def test_overlaps_and_rereads_are_fetched_once_within_the_budget(threads):
    weights, scales = Counted(), Counted()
    spans = [span for tile in tiles(weights, overlap=4 * KIB) for span in (tile, Span(scales, 100, 8 * KIB))]
    tracemalloc.start()
    with prefetching(spans, 2 << 20), ThreadPoolExecutor(threads) as pool:
        assert all(all(pool.map(is_right, spans[at : at + 32])) for at in range(0, len(spans), 32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(weights.fetched) <= len(CONTENT)
    assert scales.fetched == [8 * KIB]
    assert len(weights.fetched) < len(spans) / 8
    assert peak < 4 << 20


def test_fetches_ahead_of_the_reader_but_not_far():
    file = Counted()
    spans = tiles(file)
    with prefetching(spans, 2 << 20):
        assert is_right(spans[0])
        with file.progress:
            assert file.progress.wait_for(lambda: sum(file.fetched) >= 1 << 20, timeout=60)
    assert sum(file.fetched) <= 2 << 20


def test_small_gaps_are_bridged_and_large_ones_are_not():
    near, far = Counted(), Counted()
    spans = [Span(near, start, 16 * KIB - 100) for start in range(0, 1 << 20, 16 * KIB)]
    spans += [Span(far, start, 8 * KIB) for start in range(0, 1 << 20, 16 * KIB)]
    with prefetching(spans, 64 << 20):
        assert all(map(is_right, spans))
    assert len(near.fetched) == 1
    assert sum(far.fetched) <= 1.05 * (512 * KIB) + 32 * KIB


@pytest.mark.parametrize("seed", range(4))
def test_reads_that_differ_from_the_announced_ones_are_still_right(seed):
    chance, files = random.Random(seed), [Counted(), Counted()]
    spans = [
        Span(chance.choice(files), chance.randrange(2 << 20), chance.randrange(200 * KIB)) for _ in range(300)
    ]
    with prefetching(spans[:200], 512 * KIB), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, chance.sample(spans, 250)))


def test_a_failed_fetch_reaches_the_reader_that_needs_it():
    spans = tiles(Counted(fails_from=1 << 20))
    with prefetching(spans, 2 << 20):
        assert is_right(spans[0])
        with pytest.raises(NetworkError, match="lost"):
            all(map(is_right, spans))


def test_local_reads_leave_the_spans_alone(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT[:100])
    span = Span(LocalFile(tmp_path / "file"), 10, 50)
    spans = iter([span])
    with prefetching(spans, 1 << 20):
        assert is_right(span)
    assert list(spans) == [span]
