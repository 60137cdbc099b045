"""A folder that appears whole or not at all, and never in place of a user's files."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ggufsmith.base import system
from ggufsmith.base.atomic import writing_to
from ggufsmith.errors import UsageError


def require_vacant(folder: Path, but: Path | None = None) -> None:
    with writing_to(folder):
        if os.path.lexists(folder) and not folder.is_dir():
            raise UsageError(f"{folder} exists and is not a folder. Name a new or an empty folder.")
        held = next((entry for entry in folder.iterdir() if entry != but), None) if folder.is_dir() else None
    if held is not None:
        raise UsageError(f"{folder} is not empty: it holds {held.name}. Name a new or an empty folder.")


@contextmanager
def filling(folder: Path, last: str) -> Iterator[Path]:
    """Gives a temporary folder, whose contents become those of `folder` only if the block succeeds.

    An empty folder that exists is kept, as it may be a mount point or a shell's working directory. Its
    entries then arrive one by one, with the one named `last`, which makes it look whole, after the others.
    """
    require_vacant(folder)
    with writing_to(folder):
        existed = folder.is_dir()
        staging = (folder if existed else folder.parent) / f".{folder.name[:40]}.{secrets.token_hex(4)}.tmp"
        staging.mkdir(parents=True)
        try:
            yield staging
            for path in filter(Path.is_file, staging.rglob("*")):
                with path.open("r+b") as file:
                    system.sync(file.fileno())
            require_vacant(folder, but=staging)
            if existed:
                _move_entries(staging, folder, last)
            else:
                system.sync_folder(staging)
                staging.rename(folder)
            system.sync_folder(staging.parent)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _move_entries(staging: Path, folder: Path, last: str) -> None:
    moved = []
    try:
        for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == last):
            moved.append(entry.rename(folder / entry.name))
    except BaseException:
        for entry in moved:
            entry.rename(staging / entry.name)
        raise
