"""What the machine allows, and what its Python needs."""

import re
from pathlib import Path

import pytest

from ggufsmith.base import cgroups, system

MB = 1 << 20
UNLIMITED = 9223372036854771712
# The process's groups, the mounts as (root, folder, type and options), and the files of the groups.
HIERARCHIES = {
    "version 2, limited by a group further out": (
        "0::/slurm/job/step",
        [("/", "v2", "cgroup2 cgroup2 rw")],
        {
            "v2/slurm/job/step/memory.max": "max",
            "v2/slurm/job/memory.max": 5 * MB,
            "v2/slurm/memory.max": 9 * MB,
            "v2/slurm/other/memory.max": MB,
            "v2/slurm/job/step/cpu.max": "max 100000",
            "v2/slurm/cpu.max": "50000 100000",
        },
    ),
    "version 1 beside version 2": (
        "5:memory:/jobs/7\n4:cpu,cpuacct:/jobs\n3:cpuset:/other\n0::/",
        [
            ("/", "memory", "cgroup cgroup rw,memory"),
            ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
            ("/", "unified", "cgroup2 cgroup2 rw"),
        ],
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/jobs/7/memory.limit_in_bytes": 5 * MB,
            "memory/other/memory.limit_in_bytes": MB,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/jobs/cpu.cfs_quota_us": 100000,
            "cpu/jobs/cpu.cfs_period_us": 100000,
        },
    ),
    "version 1 in a container": (
        "2:cpu,memory:/docker/abc",
        [("/docker/abc", "own", "cgroup cgroup ro,cpu,memory")],
        {"own/memory.limit_in_bytes": 5 * MB, "own/cpu.cfs_quota_us": 1000, "own/cpu.cfs_period_us": 100000},
    ),
}


@pytest.mark.parametrize("name", HIERARCHIES)
def test_the_tightest_control_group_counts(name, tmp_path, monkeypatch):
    groups, mounts, files = HIERARCHIES[name]
    lines = [f"30 20 0:26 {root} {tmp_path / at} rw shared:4 - {kind}" for root, at, kind in mounts]
    mountinfo = "\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *lines])
    for path, content in {**files, "cgroup": groups, "mountinfo": mountinfo}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert (system.available_memory(), system.usable_cores()) == (5 * MB, 1)


def test_blocks_that_torch_has_cached_count_as_free(monkeypatch):
    import torch

    from ggufsmith.runner.memory import free_memory

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 * MB, 80 * MB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 70 * MB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10 * MB)
    assert free_memory(torch.device("cuda")) == 61 * MB


def test_no_c_module_returns_a_singleton_without_a_reference():
    """From 3.12 on these macros take none, so a wheel that was built there makes 3.11 free `None`."""
    sources = list((Path(__file__).parents[2] / "quant" / "csrc").rglob("*.[ch]"))
    borrowed = re.compile(r"\bPy_RETURN_\w+|\breturn\s+Py_(None|True|False|NotImplemented|Ellipsis)\b")
    assert sources and [path for path in sources if borrowed.search(path.read_text("utf-8"))] == []
