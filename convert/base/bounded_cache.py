"""A bound on what many objects keep between reads: open files, or whole tensors."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Allowance:
    """Makes the oldest holders let go once the total cost passes `limit`.

    There is room beyond it for two of the dearest, so that a large tensor and its scales do not keep
    pushing each other out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._dearest = 0
        self._holders: deque[tuple[weakref.ref[Kept[Any]], int]] = deque()
        self._lock = threading.Lock()

    def admit(self, holder: "Kept[Any]", cost: int) -> None:
        with self._lock:
            self._holders.append((weakref.ref(holder), cost))
            self._total += cost
            self._dearest = max(self._dearest, cost)
            while self._total > self._limit + 2 * self._dearest:
                reference, freed = self._holders.popleft()
                self._total -= freed
                if (oldest := reference()) is not None:
                    oldest.drop()

    def clear(self) -> None:
        """Makes every holder let go."""
        with self._lock:
            for reference, _ in self._holders:
                if (holder := reference()) is not None:
                    holder.drop()
            self._holders.clear()
            self._total = 0


class Kept(Generic[T]):
    """A value made on first use and again after it was dropped. It is pickled empty."""

    __slots__ = ("__weakref__", "_lock", "_value")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: T | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kept, ()

    def get(self, make: Callable[[], T], allowance: Allowance, cost: int) -> T:
        value = self._value
        if value is None:
            with self._lock:
                value = self._value
                if value is None:
                    value = self._value = make()
                    allowance.admit(self, cost)
        return value

    def drop(self) -> None:
        """A thread that still uses the value keeps it alive until it is done."""
        self._value = None
