"""Turns filled partial files into the output, so that a failure in these last steps costs no work.

A file loses its record when it is cut to size. Until all files have their names, `NAME.finished` vouches for
them: it holds the run's key, and the modification time that the run gives its files.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ggufsmith.base import atomic, system
from ggufsmith.planning.work import Target, Work
from ggufsmith.writing import partial


def publish(work: Work) -> None:
    ends = {index: (job.index, job.view.size) for job in work.jobs if job.view.size for index in job.targets}
    for index, target in work.targets.items():
        with atomic.writing_to(target.path):
            partial.add_header(target, work.key, ends.get(index, partial.START))
    stamp = time.time_ns()
    waiting = _models(work)
    try:
        for splits in waiting:
            with atomic.writing_to(splits[0].path):
                _marker(splits).write_bytes(work.key + stamp.to_bytes(8, "little"))
        while waiting:
            with atomic.writing_to(waiting[0][0].path):
                _rename(waiting[0], work.key, stamp)
            del waiting[0]
    except BaseException:
        for splits in waiting:
            with contextlib.suppress(OSError):
                _take_back(splits, work.key, published=False)
        raise
    forget(work)


def recover(work: Work) -> None:
    """Makes partial files again of those that this run had finished when it was cut short."""
    for splits in _models(work):
        with atomic.writing_to(splits[0].path):
            _take_back(splits, work.key, published=True)


def forget(work: Work) -> None:
    for splits in _models(work):
        with contextlib.suppress(OSError):
            _marker(splits).unlink()


def _models(work: Work) -> list[list[Target]]:
    return [list(splits) for _, splits in itertools.groupby(work.targets.values(), lambda each: each.first)]


def _marker(splits: Sequence[Target]) -> Path:
    return partial.beside(splits[0].first, ".finished")


def _rename(splits: Sequence[Target], key: bytes, stamp: int) -> None:
    with _earlier_splits_aside(splits, key):
        # The first split is what gets loaded, so it comes last.
        for target in reversed(splits):
            path = partial.partial_path(target)
            os.truncate(path, target.size)
            # Where the time cannot be set exactly, a renamed file is not recognised, and is written again.
            with contextlib.suppress(OSError):
                os.utime(path, ns=(stamp, stamp))
            atomic.publish(path, target.path)


def _take_back(splits: Sequence[Target], key: bytes, *, published: bool) -> None:
    """Gives back their records to the files that were cut to size, and if asked to the `published` ones."""
    try:
        vouched = _marker(splits).read_bytes()
    except FileNotFoundError:
        return
    for target in splits if vouched[:-8] == key else ():
        path = partial.partial_path(target)
        renamed = published and not path.exists() and target.path.is_file()
        if renamed and target.path.stat().st_mtime_ns == int.from_bytes(vouched[-8:], "little"):
            os.replace(target.path, path)
        if path.exists() and path.stat().st_size == target.size:
            partial.record_as_finished(target, key)
    _marker(splits).unlink()
    system.sync_folder(splits[0].path.parent)


@contextlib.contextmanager
def _earlier_splits_aside(splits: Sequence[Target], key: bytes) -> Iterator[None]:
    """Old and new splits must never stand together: they would load, and be wrong."""
    paths = [target.path for target in splits] if len(splits) > 1 else []
    earlier = [path for path in paths if os.path.lexists(path)]
    moved = []
    try:
        for path in earlier:
            os.replace(path, partial.beside(path, ".earlier"))
            moved.append(path)
        yield
    except BaseException:
        if paths:
            with contextlib.suppress(OSError):
                _take_back(splits, key, published=True)
        for path in set(paths) - set(earlier) | set(moved):
            path.unlink(missing_ok=True)
        for path in reversed(moved):
            os.replace(partial.beside(path, ".earlier"), path)
        raise
    for path in paths:
        partial.beside(path, ".earlier").unlink(missing_ok=True)
