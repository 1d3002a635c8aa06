"""The cores and the memory that this process may really use.

SLURM, systemd and Kubernetes set their limits on a control group above the process's own. dask looks only at the
root or at the process's own group, so every level is read here.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil
from dask.system import cpu_count

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores(membership: Path = _MEMBERSHIP, groups: Path = _GROUPS) -> int:
    """Return the least of the CPU affinity and of every quota."""
    limits = [cpu_count()]
    for folder in _levels("cpu", membership, groups):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return int(min(limits))


def usable_memory(membership: Path = _MEMBERSHIP, groups: Path = _GROUPS) -> int:
    """Return the least of the host's memory and of every limit, in bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _levels("memory", membership, groups):
        limits += _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    return int(min(limits))


def _levels(controller: str, membership: Path, groups: Path) -> Iterator[Path]:
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree, which names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            tree, own = groups / controller if controllers else groups, Path(group.lstrip("/"))
            yield from (tree / level for level in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in those of the files that exist. No limit is written as ``max`` or ``-1``."""
    files = [folder / name for name in names if (folder / name).is_file()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdecimal()]
