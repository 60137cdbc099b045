"""Every exception that the library raises on purpose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_SHOWN_PROBLEMS = 40


def cut_short(items: Sequence[object], shown: int) -> list[str]:
    """The first few items, and then how many are left out."""
    return [*map(str, items[:shown]), *[f"and {len(items) - shown:,} more"] * (len(items) > shown)]


class GgufsmithError(Exception):
    """Base class. Each of `problems` names a cause and what to do about it."""

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(map(str, self.args))

    def __str__(self) -> str:
        problems = self.problems
        if len(problems) == 1:
            return problems[0]
        return "\n  - ".join([f"{len(problems)} problems:", *cut_short(problems, _SHOWN_PROBLEMS)])


class UsageError(GgufsmithError, ValueError):
    """An argument is wrong, or two of them conflict."""


class SourceError(GgufsmithError):
    """An input is missing, damaged or disagrees with itself."""


class UnsupportedError(GgufsmithError):
    """An input is valid, but we cannot convert it or llama.cpp would run it wrongly."""


class WeightError(SourceError):
    """A weight or an activation is not finite, or overflows the type asked for."""


class NetworkError(GgufsmithError):
    """The hub or a cluster refused, or stayed out of reach."""


class OutputError(GgufsmithError):
    """The output cannot be written, or the machine lacks the room or memory for the job."""


@contextmanager
def reported_as(
    ours: type[GgufsmithError], *theirs: type[Exception], about: str | None = None
) -> Iterator[None]:
    """Turns a library's or the system's errors into `ours`."""
    try:
        yield
    except GgufsmithError:
        raise
    except theirs as error:
        raise ours(f"{about}: {error}" if about else str(error)) from error


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Says what our errors are about, where the code that raises them cannot know."""
    try:
        yield
    except GgufsmithError as error:
        error.args = tuple(f"{subject}: {problem}" for problem in error.problems)
        raise
