"""The cores, the memory, the device and the libraries that a worker has.

SLURM, systemd and Kubernetes set their limits on a control group above the process's own. dask looks only at the
root or at the process's own group, so every level is read here.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import psutil
from dask.system import cpu_count

import bigcount
from bigcount.backend import Device, choose_device, get_backend
from bigcount.errors import FatalError

IDLE_BYTES = 600 * 2**20  #: of a process with the libraries loaded
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Resources:
    """What one worker can use."""

    device: Device
    versions: dict[str, str]  #: of the libraries that decide a result
    memory: int  #: in bytes
    threads: int

    @classmethod
    def of_this_process(cls, device: str, memory_limit: int | None, threads: int) -> "Resources":
        """Look at this process, for a ``device`` as the user asked and the limits that dask was given."""
        chosen = choose_device(device)
        memory = min(memory_limit or usable_memory(), usable_memory(), get_backend(chosen).memory())
        return cls(chosen, library_versions(), int(memory), threads)

    @classmethod
    def least_of(cls, workers: Sequence["Resources"]) -> "Resources":
        """Return those of the worker with the least room for each task, with CUDA only if every worker has it."""
        require_same(*(each.versions for each in workers))
        tightest = min(workers, key=lambda each: (each.memory - IDLE_BYTES) / each.threads)
        return replace(tightest, device="cuda" if all(each.device == "cuda" for each in workers) else "cpu")


@functools.cache
def library_versions() -> dict[str, str]:
    """Return the versions of bigcount and of the libraries that decide a result."""
    libraries = {name: version(name) for name in ("torch", "numpy", "scipy", "dask", "zarr")}
    return {"bigcount": bigcount.__version__, **libraries}


def require_same(*versions: dict[str, str]) -> None:
    """Refuse workers whose libraries differ, which may change the last bits of a convolution, and so the table."""
    for name in versions[0]:
        if len(found := sorted({each[name] for each in versions})) > 1:
            raise FatalError(f"Workers have versions {' and '.join(found)} of {name}; install one on all of them.")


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
