"""The places where a zarr hierarchy can be: a folder, a zip file, a URL, or a store that the user opened."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zarr.abc.store import ByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

from bigcount.io.image import FileState, ask_in_threads, kept_open, stat_files
from bigcount.io.remote import as_os_errors, file_system, without_credentials

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
#: The user's own remote stores. They hold credentials, so they stay in this process.
_PRIVATE_STORES: dict[str, Store] = {}


@dataclass(frozen=True)
class ChunkKeys:
    """The keys of a box of chunks, such as ``0/c/3/1/2``."""

    prefix: str  #: all before the first number
    separator: str
    ranges: list[range]

    def key(self, position: Iterable[object]) -> str:
        """Return the key of the chunk at a position of the grid."""
        return self.prefix + self.separator.join(map(str, position))

    def __contains__(self, key: str) -> bool:
        numbers = key.removeprefix(self.prefix).split(self.separator)
        fits = key.startswith(self.prefix) and len(numbers) == len(self.ranges)
        return fits and all(map(_is_within, numbers, self.ranges))


def _is_within(number: str, span: range) -> bool:
    return number.isdecimal() and int(number) in span


class StoreLocation:
    """Where a store is. It is what travels to the workers."""

    def store(self) -> Store:
        """Open the store for reading."""
        raise NotImplementedError

    def stat(self, key: str) -> Iterable[FileState] | None:
        """List one key, or return None where a listing does not show changes."""
        return None

    def chunks(self, keys: ChunkKeys) -> Iterable[FileState] | None:
        """List those of the chunks that are stored, or return None where that cannot be done."""
        return None


@dataclass(frozen=True)
class Folder(StoreLocation):
    """A store in a folder."""

    root: Path

    def store(self) -> Store:
        return LocalStore(self.root, read_only=True)

    def stat(self, key: str) -> Iterable[FileState]:
        return stat_files([f"{self.root}/{key}"])

    def chunks(self, keys: ChunkKeys) -> Iterable[FileState]:
        folder = keys.prefix[: keys.prefix.rfind("/") + 1]
        found = self._nested(folder, keys.ranges) if keys.separator == "/" else self._flat(folder, keys)
        return stat_files(f"{self.root}/{key}" for key in found)

    def _nested(self, folder: str, ranges: list[range]) -> Iterator[str]:
        names = self._names(folder) if len(ranges[0]) > 1 else map(str, ranges[0])
        for name in names:
            if _is_within(name, ranges[0]):
                yield from self._nested(f"{folder}{name}/", ranges[1:]) if ranges[1:] else [folder + name]

    def _flat(self, folder: str, keys: ChunkKeys) -> Iterator[str]:
        # All time points share this folder. Where it is far longer than one of them, asking by name is quicker.
        if next(itertools.islice(self._names(folder), 4 * math.prod(map(len, keys.ranges)), None), None):
            return map(keys.key, itertools.product(*keys.ranges))
        return (folder + name for name in self._names(folder) if folder + name in keys)

    def _names(self, folder: str) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            yield from (entry.name for entry in entries)


@dataclass(frozen=True)
class Zip(StoreLocation):
    """A store in a zip file."""

    path: Path

    def store(self) -> ZipStore:
        return kept_open(_open_zip, self.path)

    def stat(self, key: str) -> Iterable[FileState]:
        return [(key, *entry) for entry in stat_files([str(self.path)])]

    def chunks(self, keys: ChunkKeys) -> Iterable[FileState]:
        stored = self.store()._zf.NameToInfo
        return ((key,) for key in map(keys.key, itertools.product(*keys.ranges)) if key in stored)


def _open_zip(path: Path) -> ZipStore:
    store = ZipStore(path, mode="r")
    store._sync_open()  # left to the first read, threads would race to do it
    return store


@dataclass(frozen=True)
class Remote(StoreLocation):
    """A store at a URL, which each process opens with its own credentials."""

    url: str
    options: tuple[tuple[str, Any], ...] = ()  #: for fsspec; never a secret
    private: str = ""  #: a key of ``_PRIVATE_STORES``

    def store(self) -> Store:
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        if self.private in _PRIVATE_STORES:
            return _PRIVATE_STORES[self.private]
        # fsspec closes the connections of a blocking file system, which it cannot do for one on zarr's event loop.
        system, path = file_system(self.url, **dict(self.options))
        return FsspecStore(AsyncFileSystemWrapper(system, asynchronous=True), read_only=True, path=path)

    def stat(self, key: str) -> Iterable[FileState] | None:
        if not self._lists():
            return None
        system, path = file_system(self.url, **dict(self.options))
        with as_os_errors():
            entry = _remote_entry(system.info(f"{path}/{key}"))
        return [entry] if any(entry[2:]) else None

    def chunks(self, keys: ChunkKeys) -> Iterable[FileState] | None:
        if not self._lists():
            return None
        system, path = file_system(self.url, **dict(self.options))

        def list_layer(position: tuple[int, ...]) -> list[FileState]:
            start = f"{path}/{keys.key([*position, ''])}"
            folder, _, prefix = start.rpartition("/")
            with as_os_errors():
                found = system.find(folder, detail=True, **({"prefix": prefix} if prefix else {}))
            ours = (name for name in found if name.startswith(start) and name[len(path) + 1 :] in keys)
            return [_remote_entry(found[name]) for name in ours]

        # fsspec returns a listing whole, so ask for one layer of chunks at a time.
        return ask_in_threads(list_layer, itertools.product(*keys.ranges[:-2]))

    def _lists(self) -> bool:
        return not self.private and not self.url.startswith("http")


def _remote_entry(info: dict[str, Any]) -> FileState:
    versions = ("ETag", "etag", "generation", "LastModified", "last_modified", "updated", "mtime")
    return info["name"], info["size"], *(str(info.get(key) or "") for key in versions)


@dataclass(frozen=True)
class Given(StoreLocation):
    """A store in memory, or a wrapper of one on this host, which is sent as it is."""

    given: Store

    def store(self) -> Store:
        return self.given


@dataclass(frozen=True)
class Private(StoreLocation):
    """A remote store that has no URL, and so can be read in this process alone."""

    key: str

    def store(self) -> Store:
        if self.key not in _PRIVATE_STORES:
            raise FileNotFoundError("its store may hold credentials, and is not sent; give its URL")
        return _PRIVATE_STORES[self.key]


def location_of(store: Store) -> tuple[StoreLocation, str]:
    """Return the place of a store that the user opened, and a name for it."""
    if type(store) is LocalStore:
        return Folder(store.root.resolve()), str(store.root)
    if type(store) is ZipStore and store.read_only:
        return Zip(store.path.resolve()), str(store.path)
    inner = store
    while isinstance(inner, WrapperStore):
        inner = inner._store
    if isinstance(inner, LocalStore | MemoryStore | ZipStore):
        return Given(store), str(store)
    _PRIVATE_STORES[key := uuid.uuid4().hex] = store
    if not isinstance(store, FsspecStore):
        return Private(key), "The zarr array"
    given = {**store.fs.storage_options, **(store.fs.storage_options.get("client_kwargs") or {})}
    endpoint = given.get("endpoint_url") and without_credentials(given["endpoint_url"])
    options = tuple(pair for pair in (("anon", given.get("anon")), ("endpoint_url", endpoint)) if pair[1])
    url = without_credentials(store.fs.unstrip_protocol(store.path))
    return Remote(url, options, key), url


class CheckedStore(WrapperStore[Store]):
    """A read-only store that refuses what is cut short. Left alone, zarr takes an empty shard for an absent one."""

    # In later versions of zarr, a wrapper would pass these ways of reading by its own ``get``.
    get_ranges = getattr(Store, "get_ranges", None)
    _supports_sync_io = False

    def __init__(self, store: Store, least_size: Callable[[str, Buffer], int] = lambda key, value: 1) -> None:
        super().__init__(store)
        self._least_size = least_size

    @property
    def read_only(self) -> bool:
        return True

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        with as_os_errors() if isinstance(self._store, FsspecStore) else contextlib.nullcontext():
            value = await self._store.get(key, prototype, byte_range)
        if value is None:
            if isinstance(self._store, LocalStore) and (self._store.root / key).is_symlink():
                raise FileNotFoundError(f"{key} is a link to nothing")
            return None
        asked = byte_range.end - byte_range.start if isinstance(byte_range, RangeByteRequest) else 1
        if len(value) < asked or (byte_range is None and len(value) < self._least_size(key, value)):
            raise EOFError(f"{key} is cut short")
        return value
