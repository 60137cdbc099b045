"""The partial files that a run holds open. A thousand splits must not take a thousand descriptors."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ggufsmith.base import atomic
from ggufsmith.planning.work import Work
from ggufsmith.writing import partial

# macOS gives a process 256 descriptors, and the source's files take their share.
_MOST_OPEN = 48


class OpenFiles:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._changed = threading.Condition()
        self._descriptors: dict[int, int] = {}
        self._users: Counter[int] = Counter()
        self._closed = False

    @contextmanager
    def using(self, index: int) -> Iterator[int]:
        """A target's descriptor. The system's errors in the block are reported as that file's."""
        target = self._work.targets[index]
        with atomic.writing_to(target.path):
            with self._changed:
                while index not in self._descriptors and len(self._descriptors) >= _MOST_OPEN:
                    if idle := self._idle():
                        self._close(idle[0])
                    else:
                        self._changed.wait()
                if self._closed:
                    raise InterruptedError("the run has ended")
                if index not in self._descriptors:
                    self._descriptors[index] = partial.reopen(target, self._work.key)
                descriptor = self._descriptors[index]
                self._users[index] += 1
            try:
                yield descriptor
            finally:
                with self._changed:
                    self._users[index] -= 1
                    self._changed.notify_all()

    def close(self) -> None:
        """Waits for the writes under way, since a descriptor's number may go to another file next."""
        with self._changed, ExitStack() as closing:
            self._closed = True
            self._changed.wait_for(lambda: not self._users.total())
            for index in self._descriptors:
                closing.callback(self._close, index)

    def _idle(self) -> list[int]:
        return [index for index in self._descriptors if not self._users[index]]

    def _close(self, index: int) -> None:
        # A network file system may report a failed write only now.
        with atomic.writing_to(self._work.targets[index].path):
            os.close(self._descriptors.pop(index))
