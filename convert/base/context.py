"""What every step of a job shares: where its notes and progress go, and how many threads it may use."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ggufsmith.base import system
from ggufsmith.base.progress import Progress, ProgressCallback
from ggufsmith.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Context:
    threads: int | None = None
    progress: ProgressCallback | None = None
    on_note: Callable[[str], None] | None = None
    # Warnings for the user, each once.
    notes: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.threads is not None and not (isinstance(self.threads, int) and self.threads >= 1):
            raise UsageError(f"--threads must be a whole number of at least 1, not {self.threads!r}.")

    @property
    def thread_count(self) -> int:
        return self.threads or system.usable_cores()

    def note(self, *notes: str) -> None:
        """Passes each new note on at once, since a long run must not sit on it."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                if self.on_note:
                    self.on_note(note)

    def report(self, stage: str, done: int, total: int, unit: str = "B") -> None:
        if self.progress:
            self.progress(Progress(stage, done, total, unit))

    def muted(self) -> "Context":
        """For a trial whose notes the user need not see."""
        return replace(self, on_note=None)
