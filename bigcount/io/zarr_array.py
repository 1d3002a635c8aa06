"""Read one zarr array, wherever it is stored."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.buffer import Buffer

from bigcount.io.image import Index, StoredArray, naming, to_ranges
from bigcount.io.stamps import Entry
from bigcount.io.zarr_direct import DirectArray, blosc_size
from bigcount.io.zarr_stores import CheckedStore, ChunkKeys, Folder, Place


@dataclass(frozen=True)
class ZarrArray(StoredArray):
    place: Place
    key: str
    zarr_format: Literal[2, 3]
    pieces: tuple[int, ...]  #: the shape of what one key holds: a shard, or else a chunk
    first_key: str  #: such as ``c/0/0/0`` or ``0.0.0``
    opening: str  #: "blosc" or "index" where what a key holds opens with its own size

    @classmethod
    def of(cls, place: Place, array: zarr.Array[Any]) -> ZarrArray:
        metadata, pieces = array.metadata, array.shards or array.chunks
        first_key = metadata.encode_chunk_key((0,) * array.ndim)
        stored = (place, array.path, metadata.zarr_format, pieces, first_key, _opening(array))
        return cls(array.shape, array.dtype, array.chunks, *stored)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        if (voxels := self._read_directly(index)) is not None:
            return voxels
        array = self._open()
        try:
            voxels = _read(array, index)
        except MemoryError:
            raise
        except Exception:
            self._read_singly(array, index)
            raise
        self._open()  # to zarr, a store that has gone meanwhile is one whose chunks are all empty
        return voxels

    def is_visible(self) -> bool:
        return bool(self._open().shape)

    def listing(self, index: Index) -> Iterable[Entry] | None:
        self._open()
        metadata = self._metadata_stamp()
        chunks = self.place.chunks(self._keys(index))
        return None if metadata is None or chunks is None else itertools.chain(metadata, chunks)

    def is_blank(self, index: Index) -> bool:
        chunks = self.place.chunks(self._keys(index))
        return chunks is not None and not any(chunks) and self.is_visible()

    def _read_directly(self, index: Index) -> NDArray[Any] | None:
        if not isinstance(self.place, Folder):
            return None
        try:
            before = self._metadata_stamp()
            direct = _direct(self, self.place.root, before)
            voxels = direct[index] if direct else None
            return voxels if self._metadata_stamp() == before else None
        except MemoryError:
            raise
        except Exception:  # each codec raises its own kind
            return None

    def _metadata_stamp(self) -> tuple[Entry, ...] | None:
        entries = self.place.stat(self._within("zarr.json" if self.zarr_format == 3 else ".zarray"))
        return None if entries is None else tuple(entries)

    def _open(self) -> zarr.Array[Any]:
        try:
            store = CheckedStore(self.place.store(), self._stated_size)
            array = zarr.open_array(store, path=self.key, mode="r", zarr_format=self.zarr_format)
        except (FileNotFoundError, zarr.errors.NodeNotFoundError) as error:
            raise FileNotFoundError(str(error) if type(error) is FileNotFoundError else "it is not there") from None
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise FileNotFoundError("another array is in its place")
        return array

    def _stated_size(self, key: str, value: Buffer) -> int:
        """Return the size that a chunk or a shard says it has."""
        if not self.opening or not key[-1].isdigit():
            return 1
        content = value.as_numpy_array()
        if self.opening == "blosc":
            return blosc_size(content[:16].tobytes())
        count = math.prod(self.pieces) // math.prod(self.chunks)
        index = content[: 16 * count].view("<i8").reshape(count, 2)  # offsets and sizes, or -1 for an absent chunk
        return int(index.sum(axis=1).max())

    def _within(self, name: str) -> str:
        return f"{self.key}/{name}".lstrip("/")

    def _keys(self, index: Index) -> ChunkKeys:
        spans = zip(to_ranges(index), self.pieces, strict=True)
        ranges = [range(span.start // size, -(-span.stop // size)) for span, size in spans]
        return ChunkKeys(self._within(self.first_key.partition("0")[0]), self.first_key[-2], ranges)

    def _read_singly(self, array: zarr.Array[Any], index: Index) -> None:
        """Read the chunks again one by one, since zarr does not say which of them failed."""
        keys, kind = self._keys(index), "chunk" if self.pieces == self.chunks else "shard"
        for position in itertools.product(*keys.ranges):
            held = [(i * n, min(i * n + n, size)) for i, n, size in zip(position, self.pieces, self.shape, strict=True)]
            part = (slice(max(a, r.start), min(b, r.stop)) for (a, b), r in zip(held, to_ranges(index), strict=True))
            with naming(f"{kind} {keys.key(position)}, which holds [{', '.join(f'{a}:{b}' for a, b in held)}]"):
                _read(array, tuple(part))


@functools.lru_cache(16)
def _direct(array: ZarrArray, root: Path, metadata_stamp: object) -> DirectArray | None:
    """Parsing the metadata would take longer than reading a small box, so it is done again only if they change."""
    return DirectArray.of(root, array._open())


def _read(array: zarr.Array[Any], index: Index) -> NDArray[Any]:
    try:
        return np.asarray(array[index])
    except ExceptionGroup as group:  # from fetching the parts of a shard at once; its kind decides on a retry
        raise group.exceptions[0] from None


def _opening(array: zarr.Array[Any]) -> str:
    last: Any = getattr(array.metadata, "codecs", None) or array.compressors or [None]
    if array.shards:  # an index at the end is lost with the end, and that is noticed
        return "index" if last[-1].to_dict().get("configuration", {}).get("index_location") == "start" else ""
    return "blosc" if type(last[-1]).__name__.startswith("Blosc") else ""
