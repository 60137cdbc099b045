"""Threads for work that waits on a network, which an interrupt must not have to wait for."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")


class Background(Executor):
    """Python joins a `ThreadPoolExecutor`'s threads at exit, even one on a silent socket. Not these."""

    def __init__(self, threads: int) -> None:
        self._most = threads
        self._started = 0
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, lambda: function(*arguments, **keywords)))
        if self._started < self._most:
            self._started += 1
            threading.Thread(target=self._work, name="ggufsmith-fetch", daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Never waits. Each thread ends once the jobs that were not cancelled are done."""
        for _ in range(self._started):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            future, run = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(run())
                except BaseException as error:
                    future.set_exception(error)
            # An idle thread must not keep the last job's bytes alive.
            del job, future, run
