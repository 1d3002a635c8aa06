"""What a worker runs. Tasks name this module by a string and carry bytes, so a scheduler needs no bigcount."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import pickle
import platform
import socket
from pathlib import Path
from typing import Any

import bigcount
from bigcount.errors import BigcountError, FatalError

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's numbers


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
