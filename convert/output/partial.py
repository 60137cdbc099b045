"""A file that is still being written: `NAME.partial`, with a record of its progress after its last byte.

Its header is written last, so nothing takes it for a model before it is one.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ggufsmith import system
from ggufsmith.errors import OutputError
from ggufsmith.output import atomic
from ggufsmith.output.units import Position
from ggufsmith.output.work import Target

START: Position = (-1, 0)

_MAGIC = b"GGSMPART"
_VERSION = 1
# Magic, version, the run's key and the position, followed by a checksum of these.
_RECORD = struct.Struct("<8sI16sqq")
_RECORD_SIZE = _RECORD.size + 4


def partial_path(target: Target) -> Path:
    return _beside(target.path, ".partial")


def recorded_position(target: Target, key: bytes) -> Position | None:
    """How far this very run has come in the file. None if it is another run's, or is not there."""
    try:
        with partial_path(target).open("rb") as file:
            file.seek(target.size)
            data = file.read(_RECORD_SIZE + 1)
    except FileNotFoundError:
        return None
    if len(data) != _RECORD_SIZE:
        return None
    position = _RECORD.unpack_from(data)[-2:]
    return (position[0], position[1]) if data == _record(key, position) else None


def discard(target: Target) -> None:
    with contextlib.suppress(OSError):
        partial_path(target).unlink()


def create(target: Target, key: bytes) -> None:
    """Starts a new, empty file. A stray writer that still holds the old one open cannot reach it."""
    discard(target)
    with opened(partial_path(target)) as descriptor:
        system.reserve(descriptor, target.size + _RECORD_SIZE)
        system.write_at(descriptor, _record(key, START), target.size)


def record(descriptor: int, target: Target, key: bytes, position: Position) -> None:
    """Notes that all work up to `position` is done, after making sure that it is on the disk."""
    system.sync(descriptor)
    if os.fstat(descriptor).st_size != target.size + _RECORD_SIZE:
        raise OutputError(f"Something else changed {partial_path(target)}. Run the command again.")
    # The next sync carries this to the disk. Until then the earlier record stands, which is still true.
    system.write_at(descriptor, _record(key, position), target.size)


def publish(targets: Sequence[Target]) -> None:
    """Completes the files of one model and renames them into place."""
    for target in targets:
        with opened(partial_path(target)) as descriptor:
            system.write_at(descriptor, target.header, 0)
            system.sync(descriptor)
    with _earlier_splits_aside(targets):
        # The first split is what gets loaded, so it comes last.
        for target in reversed(targets):
            with opened(partial_path(target)) as descriptor:
                os.ftruncate(descriptor, target.size)
            atomic.publish(partial_path(target), target.path)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other runs off this output. The system frees the lock if we die."""
    lock = _beside(path, ".lock")
    with opened(lock) as descriptor:
        # The last holder unlinks the file, so the one that we locked may have lost its name.
        if not (
            system.try_lock(descriptor)
            and lock.exists()
            and os.path.samestat(os.fstat(descriptor), lock.stat())
        ):
            raise OutputError(f"Another run is writing {path}. Wait for it, or choose another output.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = system.open_for_writing(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _earlier_splits_aside(targets: Sequence[Target]) -> Iterator[None]:
    """Old and new splits must never stand together: they would load, and be wrong."""
    paths = [target.path for target in targets] if len(targets) > 1 else []
    earlier = [path for path in paths if os.path.lexists(path)]
    moved = []
    try:
        for path in earlier:
            os.replace(path, _beside(path, ".earlier"))
            moved.append(path)
        yield
    except BaseException:
        for path in set(paths) - set(earlier):
            path.unlink(missing_ok=True)
        for path in reversed(moved):
            os.replace(_beside(path, ".earlier"), path)
        raise
    for path in paths:
        _beside(path, ".earlier").unlink(missing_ok=True)


def _record(key: bytes, position: Sequence[int]) -> bytes:
    body = _RECORD.pack(_MAGIC, _VERSION, key, *position)
    return body + zlib.crc32(body).to_bytes(4, "little")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)
