"""Read the usual kinds of zarr array straight from a folder, for half of what zarr's own pipeline costs.

It raises on anything amiss, and zarr then reads the same voxels and says what is wrong.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numcodecs  # type: ignore[import-untyped,unused-ignore]
import numpy as np
import zarr
from numpy.typing import NDArray

from bigcount.io.image import Index, to_ranges

_COMPRESSORS = ("blosc", "gzip", "lz4", "zlib", "zstd")
_PLAIN = {"name": "bytes", "configuration": {"endian": "little"}}
_THREADS, _CHUNKS_PER_THREAD = 4, 16  # several, since a network's disk makes each wait
_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class DirectArray:
    """A zarr array whose chunks are read from their files and decoded without zarr."""

    folder: Path
    key: Callable[[tuple[int, ...]], str]  #: of the chunk or shard at a position
    chunks: tuple[int, ...]
    per_shard: tuple[int, ...] | None
    dtype: np.dtype[Any]  #: as stored
    fill: Any
    compressor: str | None

    @classmethod
    def of(cls, root: Path, array: zarr.Array[Any]) -> DirectArray | None:
        """Describe an array under ``root``, or return None for filters, another order of axes or unusual codecs."""
        metadata: Any = array.metadata.to_dict()
        dtype, per_shard = array.dtype, None
        if array.metadata.zarr_format == 2:
            is_usual = not metadata["filters"] and metadata["order"] == "C"
            names = [codec.codec_id for codec in array.compressors]  # type: ignore[union-attr]
        else:
            codecs, is_usual = metadata["codecs"], not metadata.get("storage_transformers")
            if array.shards:
                shard = codecs[0]["configuration"]
                is_usual &= len(codecs) == 1 and shard["index_location"] == "end"
                is_usual &= list(shard["index_codecs"]) == [_PLAIN, {"name": "crc32c"}]
                codecs, per_shard = shard["codecs"], tuple(np.floor_divide(array.shards, array.chunks).tolist())
            is_usual &= codecs[0] in (_PLAIN, {"name": "bytes"})
            dtype, names = dtype.newbyteorder("<"), [codec["name"] for codec in codecs[1:]]
        if not (is_usual and len(names) <= 1 and set(names) <= set(_COMPRESSORS)):
            return None
        fill = 0 if array.fill_value is None else array.fill_value
        key = array.metadata.encode_chunk_key
        return cls(root / array.path, key, array.chunks, per_shard, dtype, fill, names[0] if names else None)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        spans = to_ranges(index)
        voxels = np.empty([len(span) for span in spans], self.dtype)
        cuts = list(itertools.product(*map(_cuts, spans, self.chunks)))
        shard_index = functools.cache(self._shard_index)

        def copy(some: Sequence[tuple[tuple[int, slice, slice], ...]]) -> None:
            for cut in some:
                position, source, target = zip(*cut, strict=True)
                data = self._fetch(position, shard_index)
                voxels[target] = self.fill if data is None else self._decode(data)[source]

        if (threads := min(len(cuts) // _CHUNKS_PER_THREAD, _THREADS)) < 2:
            copy(cuts)
        else:
            share = -(-len(cuts) // threads)
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(copy, (cuts[first : first + share] for first in range(0, len(cuts), share))))
        return voxels[tuple(slice(None) if isinstance(part, slice) else 0 for part in index)]

    def _fetch(self, position: tuple[int, ...], shard_index: Callable[[Path], NDArray[np.uint64]]) -> bytes | None:
        shard, within = np.divmod(position, self.per_shard or 1)
        path = self.folder / self.key(tuple(shard.tolist()))
        try:
            start, size = shard_index(path)[*within].tolist() if self.per_shard else (0, -1)
            if start == _ABSENT:
                return None
            with path.open("rb") as file:
                file.seek(start)
                return file.read(size)
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return None

    def _shard_index(self, path: Path) -> NDArray[np.uint64]:
        assert self.per_shard
        with path.open("rb") as file:
            file.seek(-16 * math.prod(self.per_shard) - 4, os.SEEK_END)
            data = file.read()
        if google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("the shard's index is damaged")
        return np.frombuffer(data[:-4], "<u8").reshape(*self.per_shard, 2)

    def _decode(self, data: bytes) -> NDArray[Any]:
        if len(data) < (blosc_size(data) if self.compressor == "blosc" else 1):
            raise EOFError("the chunk is cut short")
        raw = numcodecs.get_codec({"id": self.compressor}).decode(data) if self.compressor else data
        return np.frombuffer(raw, self.dtype).reshape(self.chunks)


def blosc_size(data: bytes) -> int:
    """Return the size that a chunk says it has. Blosc does not look, and decodes whatever lies beyond its end."""
    return max(int.from_bytes(data[12:16], "little"), 16)


def _cuts(span: range, side: int) -> list[tuple[int, slice, slice]]:
    """Return the chunks that a span meets along one axis, each with their common part in it and in the span."""
    cuts = []
    for chunk in range(span.start // side, -(-span.stop // side)):
        start, stop = max(chunk * side, span.start), min(chunk * side + side, span.stop)
        in_chunk, in_span = (slice(start - first, stop - first) for first in (chunk * side, span.start))
        cuts.append((chunk, in_chunk, in_span))
    return cuts
