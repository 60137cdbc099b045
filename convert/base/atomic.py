"""Files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ggufsmith.base import system
from ggufsmith.base.sizes import format_size
from ggufsmith.errors import OutputError, UsageError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives an empty temporary file, which takes the place of `path` only if the block succeeds."""
    with writing_to(path):
        path = landing_place(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with temporary.open("r+b") as file:
                system.sync(file.fileno())
            publish(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def locked(lock: Path, output: Path) -> Iterator[None]:
    """Keeps other runs off `output`, by the file `lock`. The system frees it if we die."""
    with ExitStack() as held:
        with writing_to(output):
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = held.enter_context(system.closing(system.open_for_writing(lock)))
            # The last holder unlinks the file, so the one that we locked may have lost its name.
            ours = system.try_lock(descriptor) and lock.exists()
            if not (ours and os.path.samestat(os.fstat(descriptor), lock.stat())):
                raise OutputError(f"Another run is writing {output}. Wait for it, or choose another output.")
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def landing_place(path: Path) -> Path:
    """Where the file is renamed to. A link there is replaced, so that a cache behind it stays intact."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give the output a file name.")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a device or a pipe. Give the output an ordinary file's name.")
    return path.absolute()


def publish(temporary: Path, path: Path) -> None:
    """Renames a finished, synced file into place, with the permissions of the one that it replaces."""
    if path.is_file() and not path.is_symlink():
        shutil.copymode(path, temporary)
    os.replace(temporary, path)
    system.sync_folder(path.parent)


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    existing = [path for path in outputs if os.path.exists(path)]
    for source in inputs if existing else ():
        for path in existing:
            if os.path.exists(source) and path.samefile(source):
                raise UsageError(f"The output {path} is one of the inputs. Give it another name.")


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in path.absolute().parents if folder.exists())


def require_space(path: Path, needed: int) -> None:
    folder = nearest_folder(path)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise OutputError(
            f"{path} needs {format_size(needed)}, and {folder} has {format_size(free)} free. "
            "Free some space, write to another disk or choose a smaller type."
        )


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Reports the system's errors as errors about this output."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space or write to another disk." if full else "Choose a path that you can write to."
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. {fix}") from error
