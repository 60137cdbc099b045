"""A pool of threads that each compute alone, so that results do not depend on how many there are."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch

from ggufsmith.base import extras
from ggufsmith.errors import OutputError, reported_as
from ggufsmith.runner.text import quietly

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    def __init__(self, pool: ThreadPoolExecutor, count: int) -> None:
        self._pool = pool
        self.count = count

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order. Items are drawn only a little ahead, which bounds the memory."""
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(self._pool.submit(work, item))
            if len(running) > self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def workers(count: int) -> Iterator[Workers]:
    """Meanwhile torch and BLAS start no threads of their own."""
    threadpoolctl = extras.require("threadpoolctl", "running a model layer by layer")
    with ExitStack() as stack:
        about = "the memory ran out; use fewer tokens or threads"
        stack.enter_context(reported_as(OutputError, MemoryError, torch.OutOfMemoryError, about=about))
        stack.enter_context(quietly())
        # Whatever the caller has set, this thread must treat gradients as the new ones will.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(threadpoolctl.threadpool_limits(1, user_api="blas"))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        yield Workers(pool, count)
