"""What runs on a worker: the entry point of every task, and a look at the cores, memory and libraries that it has.

SLURM, systemd and Kubernetes set their limits on a control group above the process's own. dask looks only at the
root or at the process's own group, so every level is read here.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import os
import pickle
import platform
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from dask.system import cpu_count

import bigcount
from bigcount.backend import Device, choose_device, get_backend
from bigcount.errors import BigcountError, FatalError

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's numbers

IDLE_BYTES = 600 * 2**20  #: of a process with the libraries loaded
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def release() -> str:
    """Name this copy of bigcount. Two commits can share a version, so the code itself is part of the name."""
    return (
        f"bigcount {bigcount.__version__} ({_code_digest()}) on Python {platform.python_version().rpartition('.')[0]}"
    )


@functools.cache
def _code_digest() -> str:
    files = sorted(Path(bigcount.__file__).parent.rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()[:8]


def run(expected: str, function: list[bytes], argument: bytes, *parts: Any) -> Any:
    """Call a pickled function. Each task checks the release, because workers may join at any time."""
    if release() != expected:
        raise FatalError(
            f"A worker on {socket.gethostname()} has {release()}, but this is {expected}; "
            "install the same version everywhere, and restart the workers."
        )
    # dask's nanny starts workers with this setting, under which counting takes nearly twice as long.
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536":
        reuse_freed_memory()
    try:
        return _load(*function)(pickle.loads(argument), *parts)
    except (BigcountError, ImportError, MemoryError, OSError) as error:
        # The client goes by these kinds, but dask sends a plain Exception if any of the causes cannot be pickled.
        error.__cause__ = error.__context__ = None
        raise


@functools.lru_cache(maxsize=2)
def _load(pickled: bytes, *buffers: bytes) -> Any:
    return pickle.loads(pickled, buffers=buffers)


@functools.cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed memory, so that each large array need not be faulted in page by page."""
    if platform.libc_ver()[0] == "glibc":
        for option, mebibytes in ((_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 128), (_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


@dataclass(frozen=True)
class Resources:
    """What one worker can use."""

    device: Device
    versions: dict[str, str]  #: of the libraries that decide a result
    memory: int  #: in bytes
    threads: int

    @classmethod
    def of_this_process(cls, device: str, memory_limit: int | None, threads: int) -> Resources:
        """Look at this process, for a ``device`` as the user asked and the limits that dask was given."""
        chosen = choose_device(device)
        memory = min(memory_limit or usable_memory(), usable_memory(), get_backend(chosen).memory())
        return cls(chosen, library_versions(), int(memory), threads)

    @classmethod
    def least_of(cls, workers: Sequence[Resources]) -> Resources:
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


def usable_cores() -> int:
    """Return the least of the CPU affinity and of every quota."""
    limits = [cpu_count()]
    for folder in _levels("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return int(min(limits))


def usable_memory() -> int:
    """Return the least of the host's memory and of every limit, in bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _levels("memory"):
        limits += _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    return int(min(limits))


def _levels(controller: str) -> Iterator[Path]:
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        # Version 2 has one tree, which names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            tree, own = _GROUPS / controller if controllers else _GROUPS, Path(group.lstrip("/"))
            yield from (tree / level for level in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in those of the files that exist. No limit is written as ``max`` or ``-1``."""
    files = [folder / name for name in names if (folder / name).is_file()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdecimal()]
