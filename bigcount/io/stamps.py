"""Tell from a listing alone whether stored files may have changed."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Entry = tuple[object, ...]  #: a file's name, its size, and whatever changes when it is written

_THREADS = 16
_Item = TypeVar("_Item")


def digest(header: object, entries: Iterable[Entry]) -> str:
    """Digest entries as they come. Their hashes are summed, so their order does not matter."""
    total = sum(int.from_bytes(hashlib.sha256(repr(entry).encode()).digest()) for entry in entries)
    return hashlib.sha256(repr((header, total)).encode()).hexdigest()


def stat_files(paths: Iterable[str]) -> Iterator[Entry]:
    """Yield an entry for each of the files that exist."""
    remaining = iter(paths)
    return gather(_stat, iter(lambda: list(itertools.islice(remaining, 64)), []))


def gather(ask: Callable[[_Item], list[Entry]], items: Iterable[_Item]) -> Iterator[Entry]:
    """Ask about a few items at a time, since on a network each question mostly waits."""
    remaining = iter(items)
    for first in itertools.islice(remaining, 1):  # often the only one, or the only one that is wanted
        yield from ask(first)
    with ThreadPoolExecutor(_THREADS) as pool:
        while batch := list(itertools.islice(remaining, _THREADS)):
            yield from itertools.chain.from_iterable(pool.map(ask, batch))


def _stat(paths: list[str]) -> list[Entry]:
    entries: list[Entry] = []
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116  (a Path for each of millions of chunks costs more than the call)
        except FileNotFoundError:
            continue
        entries.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return entries
