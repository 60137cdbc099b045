"""Carries out planned work safely: checks, locks, resumes or starts afresh, and publishes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ggufsmith.base import atomic, system
from ggufsmith.base.context import Context
from ggufsmith.base.sizes import format_size
from ggufsmith.base.wording import listed
from ggufsmith.errors import WeightError
from ggufsmith.planning.work import Target, Work
from ggufsmith.writing import partial, publishing
from ggufsmith.writing.work_units import output_bytes

# Fills the partial files of the work, and reports the bytes that it has added.
Filler = Callable[[Work, Callable[[int], None]], None]


def check_room(targets: Sequence[Target], inputs: Iterable[Path]) -> None:
    """Raises if an output is an input or is no file, or if a disk lacks the space."""
    atomic.refuse_inputs([target.path for target in targets], inputs)
    needs: dict[int, tuple[Path, int]] = {}
    for target in targets:
        with atomic.writing_to(target.path):
            atomic.landing_place(target.path)
            disk = atomic.nearest_folder(target.path).stat().st_dev
            earlier = partial.partial_path(target)
            taken = system.allocated_bytes(earlier) if earlier.is_file() else 0
            path, size = needs.get(disk, (target.path, 0))
            needs[disk] = path, size + target.size - taken
    for path, size in needs.values():
        atomic.require_space(path, size)


@contextlib.contextmanager
def claimed(targets: Iterable[Target]) -> Iterator[None]:
    """Makes the output folders, and keeps other runs off these outputs."""
    with contextlib.ExitStack() as locks:
        for first in dict.fromkeys(target.first for target in targets):
            locks.enter_context(atomic.locked(partial.beside(first, ".lock"), first))
        yield


def write(work: Work, fill: Filler, ctx: Context) -> int:
    """Writes every target of claimed work. Returns the bytes that an earlier run had written already."""
    total = sum(target.size for target in work.targets.values())

    def report(done: int) -> None:
        ctx.report("writing", done, total)

    try:
        _prepare(work, ctx)
        resumed = recorded_bytes(work)
        report(resumed)
        fill(work, lambda added: report(min(resumed + added, total)))
        report(total)
        publishing.publish(work)
    except BaseException as error:
        _keep_or_discard(work, error)
        raise
    return resumed


def recorded_bytes(work: Work) -> int:
    """The tensor data that the partial files are known to hold."""
    positions = {index: _position(target, work) for index, target in work.targets.items()}
    total = 0
    for job in work.jobs:
        for index in job.targets:
            reached, elements = positions[index]
            if job.index <= reached:
                total += output_bytes(job.only((index,)), elements if job.index == reached else job.view.size)
    return total


def _position(target: Target, work: Work) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        return partial.recorded_position(target, work.key) or partial.START
    return partial.START


def _prepare(work: Work, ctx: Context) -> None:
    publishing.recover(work)
    stale = None
    for target in work.targets.values():
        with atomic.writing_to(target.path):
            if partial.recorded_position(target, work.key) is None:
                if partial.partial_path(target).exists():
                    stale = partial.partial_path(target)
                partial.create(target, work.key)
    if stale:
        ctx.note(
            f"{stale} was left by a run with another source, options or version, so this one started afresh."
        )


def _keep_or_discard(work: Work, error: BaseException) -> None:
    """Partial files stay only when the same command could finish them."""
    done = recorded_bytes(work) if work.resumable and not isinstance(error, WeightError) else 0
    if not done:
        publishing.forget(work)
        for target in work.targets.values():
            partial.discard(target)
        return
    kept = [path for target in work.targets.values() if (path := partial.partial_path(target)).exists()]
    error.add_note(
        f"{format_size(done)} of finished work is kept in {listed(kept)} "
        f"({format_size(sum(map(system.allocated_bytes, kept)))} on disk). "
        "Run the same command to go on, or delete it."
    )
