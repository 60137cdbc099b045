"""The limits that Linux's control groups, of version 1 or 2, set on this process."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def memory_limits() -> Iterator[int]:
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from (int(word) for word in words(group / name) if word.isdigit())


def core_limits() -> Iterator[int]:
    for group in _groups("cpu"):
        version_1 = [*words(group / "cpu.cfs_quota_us"), *words(group / "cpu.cfs_period_us")]
        match version_1 or words(group / "cpu.max"):
            case [quota, period] if quota.isdigit():
                yield max(1, -(-int(quota) // int(period)))


def words(path: Path) -> list[str]:
    return _text(path).split()


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those around it, whose limits all hold."""
    memberships = [line.split(":", 2) for line in _text(_PROCESS / "cgroup").splitlines()]
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[0] == "cgroup2":
            wanted = ""
        elif filesystem[0] == "cgroup" and controller in filesystem[-1].split(","):
            wanted = controller
        else:
            continue
        for _, controllers, path in memberships:
            if wanted in controllers.split(","):
                # A container's mount may show only its own part of the tree.
                group, root = PurePosixPath(path), mount[3]
                inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount[4], each) for each in (inside, *inside.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
