"""What the commands print. Text from a checkpoint passes through here, so it cannot steer the terminal."""

import json
import shutil
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from ggufsmith.base import wording
from ggufsmith.base.progress import Progress, ProgressCallback
from ggufsmith.base.sizes import format_size as size

__all__ = ["fail", "printable", "progress_bar", "say", "say_json", "size", "table", "warn"]

# A log file gets a line now and then instead of a bar.
_LOG_INTERVAL_SECONDS = 10.0


def printable(text: str, keep: str = "\n") -> str:
    """The text with control and formatting characters spelled out."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1]
        if character not in keep and unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in text
    )


def say(text: str) -> None:
    _write(sys.stdout, text)


def warn(text: str) -> None:
    if sys.stderr.isatty():
        # A progress bar may be on this line. It draws itself again below.
        sys.stderr.write(f"\r{' ' * (shutil.get_terminal_size().columns - 1)}\r")
    _write(sys.stderr, f"warning: {text}")


def fail(text: str) -> None:
    _write(sys.stderr, f"error: {text}")


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=_plain))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return wording.table(header, ([printable(str(cell), keep="") for cell in row] for row in rows))


@contextmanager
def progress_bar() -> Iterator[ProgressCallback]:
    """A callback that shows each stage on standard error."""
    bar: Any = None
    stage = ""
    logged = time.monotonic()

    def draw(progress: Progress) -> None:
        from tqdm import tqdm

        nonlocal bar, stage
        if bar is None or progress.stage != stage or progress.done < bar.n:
            if bar is not None:
                bar.close()
            stage = progress.stage
            scaled = progress.unit == "B"
            name = printable(stage, keep="")
            bar = tqdm(
                desc=name,
                unit=progress.unit,
                unit_scale=scaled,
                leave=False,
                total=progress.total,
                initial=progress.done,
            )
        bar.total = progress.total
        bar.update(progress.done - bar.n)

    def log(progress: Progress) -> None:
        nonlocal logged
        if time.monotonic() - logged >= _LOG_INTERVAL_SECONDS:
            logged = time.monotonic()
            done, total = progress.done, progress.total
            amount = f"{size(done)} of {size(total)}" if progress.unit == "B" else f"{done} of {total}"
            _write(sys.stderr, f"{progress.stage}: {amount}")

    try:
        yield draw if sys.stderr.isatty() else log
    finally:
        if bar is not None:
            bar.close()


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
