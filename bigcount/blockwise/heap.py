"""Let a worker keep freed memory for its next tile."""

import ctypes
import functools
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's numbers


@functools.cache
def reuse_freed_memory() -> None:
    """Without this, glibc returns each large array to the system, and the next must be faulted in page by page."""
    if platform.libc_ver()[0] == "glibc":
        for option, mebibytes in ((_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 128), (_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)
