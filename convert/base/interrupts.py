"""The signals that ask a program to stop, and the short steps that they must not cut in two."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_STOPPING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
# A closing terminal sends its signal twice, and so does an impatient hand.
_REPEAT_SECONDS = 2.0


@contextmanager
def raised() -> Iterator[None]:
    """Makes a KeyboardInterrupt of each. One that follows at once is dropped, so that tidying can begin."""
    last = -float("inf")

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() - last > _REPEAT_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    with _handled_by(interrupt):
        yield


@contextmanager
def held(done: str | None = None) -> Iterator[None]:
    """Lets a signal take effect after the block. If that succeeded, its exception gets the note `done`."""
    arrived: list[int] = []
    note = None
    try:
        with _handled_by(lambda number, frame: arrived.append(number)):
            yield
            note = done
    finally:
        try:
            for number in dict.fromkeys(arrived):
                signal.raise_signal(number)
        except KeyboardInterrupt as interrupt:
            if note:
                interrupt.add_note(note)
            raise


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with ExitStack() as usual:
        for number in _STOPPING if threading.current_thread() is threading.main_thread() else ():
            # `nohup` ignores a signal on purpose, and a handler that C code has set could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                usual.callback(signal.signal, number, signal.signal(number, handler))
        yield
