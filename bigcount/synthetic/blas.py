"""Keep NumPy's matrix products on the calling thread.

The simulator's are many and small. BLAS threads gain little on them, and take ten times as long when torch or
another volume wants the same cores. The last bits of a product also depend on their number.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

_lock, _limit = threading.Lock(), contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The setting is the whole process's, so the first thread to come makes it and the last to leave undoes it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")
