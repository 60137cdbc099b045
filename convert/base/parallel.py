"""Runs independent pieces of work on threads. The pieces release the GIL while they read and pack."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from ggufsmith.base import system
from ggufsmith.base.scratch import Scratch

Item = TypeVar("Item")

_TICK_SECONDS = 0.1


def run(
    items: Iterable[Item],
    work: Callable[[Item, Scratch], object],
    threads: int | None = None,
    *,
    tick: Callable[[], object] | None = None,
    cancel: Callable[[], object] = lambda: None,
) -> None:
    """Calls `work` on every item, drawing them lazily and in order. The first error stops all threads.

    `tick` runs on the calling thread, about ten times a second and once at the end. `cancel` is called after
    an error or an interrupt, to wake the pieces that are waiting for something.
    """
    pending = iter(items)
    drawing = threading.Lock()
    failures: list[BaseException] = []

    def serve(finished: threading.Event) -> None:
        scratch = Scratch()
        try:
            while not failures:
                with drawing:
                    try:
                        item = next(pending)
                    except StopIteration:
                        return
                scratch.reset()
                work(item, scratch)
        except BaseException as error:
            failures.append(error)
            cancel()
        finally:
            finished.set()

    # Events, because an interrupted Thread.join can take a running thread for finished.
    running: list[threading.Event] = []
    try:
        for _ in range(threads or system.usable_cores()):
            finished = threading.Event()
            threading.Thread(target=serve, args=(finished,), daemon=True).start()
            running.append(finished)
        for finished in running:
            while not finished.wait(_TICK_SECONDS):
                if tick:
                    tick()
    except BaseException as error:
        failures.insert(0, error)
        cancel()
        for finished in running:
            finished.wait()
    if failures:
        raise failures[0]
    if tick:
        tick()
