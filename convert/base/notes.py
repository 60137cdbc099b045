"""Warnings, collected for the result and passed on as they arise."""

from collections.abc import Callable, Iterable
from typing import Self


class Notes(list[str]):
    """A list that holds each note once, and tells `listener` of it at once: a long run must not sit on it."""

    def __init__(self, notes: Iterable[str], listener: Callable[[str], None] | None) -> None:
        self._listener = listener
        self.extend(notes)

    def append(self, note: str) -> None:
        if note not in self:
            super().append(note)
            if self._listener:
                self._listener(note)

    def extend(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.append(note)

    def __iadd__(self, notes: Iterable[str]) -> Self:  # type: ignore[override, misc]
        self.extend(notes)
        return self
