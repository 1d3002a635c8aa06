"""Run pieces of work, keep each result, and reuse those that an earlier run finished.

A saved block carries the input's stamp, and a digest of the voxels that its task read. While the stamp is unchanged,
the block is taken as it is. Otherwise a worker reads those voxels again, and the digest decides. So a copied input
and an array in memory resume too, and a changed one cannot. Results are appended to a journal::

    ┌────────┬────────┬───────┬───────┬─────────┐
    │ CRC-32 │ length │ block │ stamp │ payload │ ...     The CRC covers the rest of its record.
    └────────┴────────┴───────┴───────┴─────────┘

One file for all blocks spares a cluster's quota of files. Only the client writes it, so workers need not see it.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import struct
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.blockwise.tiling import Tiling
from bigcount.geometry import Box, Reader, Shape, as_shape
from bigcount.io.volume import Volume

Piece = TypeVar("Piece")
Arrays = dict[str, NDArray[Any]]
Work = Callable[[Box, Reader], Arrays]

_PROOF = ("_boxes", "_digest")  # among a block's arrays: the boxes that its task read, and the digest of their voxels
_UNSTAMPED = bytes(32)
_SUFFIX, _FILES = ".blocks", ".files"
_CRC = struct.Struct("<I")
_HEADER = struct.Struct("<QQ32s")


@dataclass(frozen=True)
class Checkpoint:
    """The blocks that have been saved for one piece of work."""

    folder: Path
    work: str  #: says all that decides a block's result, apart from the voxels
    stamp: str | None  #: the input's, if it has one

    def block_shape(self) -> Shape | None:
        """Return the shape of the blocks of the run that got furthest."""
        paths = sorted(self.folder.glob(f"*{_SUFFIX}"), key=lambda path: -path.stat().st_size)
        named = ((path, re.search(r"-(\d+)-(\d+)-(\d+)$", path.stem)) for path in paths)
        shapes = ((path, as_shape(map(int, sides.groups()))) for path, sides in named if sides)
        return next((shape for path, shape in shapes if path == self.path(shape)), None)

    def path(self, block: Shape) -> Path:
        """Return the journal for blocks of this shape."""
        name = hashlib.sha256(f"{self.work} {block}".encode()).hexdigest()[:32]
        return self.folder / f"{name}-{'-'.join(map(str, block))}{_SUFFIX}"

    def files(self, block: Shape) -> Path:
        """Return the folder for what the tasks themselves write."""
        return self.path(block).with_suffix(_FILES)

    def drop_others(self, block: Shape) -> None:
        """Remove every journal in the folder, with its files, except that for blocks of this shape."""
        for path in set(self.folder.glob(f"*{_SUFFIX}")) - {self.path(block)}:
            shutil.rmtree(path.with_suffix(_FILES), ignore_errors=True)
            path.unlink()


def checkpointed_map(
    run: Callable[[Iterator[int], Callable[[int], Arrays | None]], Iterable[tuple[int, Arrays | None]]],
    count: int,
    path: Path | None,
    stamp: Callable[[int], str | None],
) -> Generator[tuple[int, Arrays, bool], None, None]:
    """Yield each of ``count`` pieces' index, its result, and whether that was reused from the journal at ``path``.

    Parameters
    ----------
    run
        Takes the indices that are left to do, and a function that loads a result which was saved under another stamp.
        Yields each index with its new result, or with None if the saved one still holds. It is called only if needed.
    stamp
        Says all that a piece's result depends on, or gives None if nothing can. It is asked again once a piece is done.
    """

    def digest(index: int) -> bytes:
        return hashlib.sha256(text.encode()).digest() if (text := stamp(index)) else _UNSTAMPED

    if not path:
        for index, arrays in run(iter(range(count)), lambda _: None):
            yield index, _unpack(_pack(arrays or {})), False
        return
    with contextlib.closing(Journal(path)) as journal:
        saved = (index for index in journal.blocks() if index < count)
        trusted = {index for index in saved if journal.stamp(index) == digest(index) != _UNSTAMPED}
        for index in sorted(trusted):
            yield index, _unpack(journal.load(index)), True
        if len(trusted) == count:
            return
        left = (index for index in range(count) if index not in trusted)
        for index, arrays in run(left, lambda index: _unpack(journal.load(index)) if journal.stamp(index) else None):
            payload = journal.load(index) if arrays is None else _pack(arrays)
            if (new := digest(index)) != _UNSTAMPED or arrays is not None:
                journal.save(index, new, payload)
            yield index, _unpack(payload), arrays is None


def map_pieces(
    runner: Runner,
    work: Callable[[Piece], Arrays],
    pieces: Sequence[Piece],
    path: Path | None,
    stamp: Callable[[Piece], str | None],
) -> Generator[tuple[int, Arrays, bool], None, None]:
    """Run ``checkpointed_map`` over pieces of work that read no volume."""

    def run(left: Iterator[int], _: object) -> Iterator[tuple[int, Arrays]]:
        done = runner.each(lambda piece: work(piece[1]), ((index, pieces[index]) for index in left))
        return ((index, arrays) for (index, _), arrays in done)

    return checkpointed_map(run, len(pieces), path, lambda index: stamp(pieces[index]))


def map_blocks(
    runner: Runner,
    volume: Callable[[], Volume],
    tiling: Tiling,
    work: Work,
    source: Callable[[Box], Box],
    checkpoint: Checkpoint | None,
    is_whole: Callable[[Box], bool] | None = None,
) -> Generator[tuple[Box, Arrays, bool], None, None]:
    """Run ``checkpointed_map`` over a volume's blocks, and yield each block in place of its index.

    ``volume`` is called only if a block must be read, and ``work`` reads no further than ``source`` says. Where
    ``work`` writes files, ``is_whole`` tells whether a saved block still has its own.
    """

    def is_kept(index: int) -> bool:
        return not is_whole or is_whole(tiling.block_at(index))

    def run(left: Iterator[int], load: Callable[[int], Arrays | None]) -> Iterator[tuple[int, Arrays | None]]:
        def piece(index: int) -> tuple[tuple[int, Box, Arrays | None], list[Box]]:
            block, saved = tiling.block_at(index), load(index)
            proof = {name: saved[name] for name in _PROOF} if saved and is_kept(index) else None
            return (index, block, proof), [source(block)]

        done = runner.map(volume(), functools.partial(_redo_if_changed, work, bool(checkpoint)), map(piece, left))
        return ((index, arrays) for (index, _, _), arrays in done)

    path, stamp = (checkpoint.path(tiling.block), checkpoint.stamp) if checkpoint else (None, None)
    results = checkpointed_map(run, tiling.block_count, path, lambda index: stamp if is_kept(index) else None)
    with contextlib.closing(results):
        for index, arrays, is_reused in results:
            yield tiling.block_at(index), {k: v for k, v in arrays.items() if k not in _PROOF}, is_reused


def _redo_if_changed(work: Work, is_saved: bool, piece: tuple[int, Box, Arrays | None], read: Reader) -> Arrays | None:
    """Do a block's work, or return None if the voxels that its saved result came from are unchanged."""
    _, block, proof = piece
    if not is_saved:
        return work(block, read)
    if proof:
        reader = _HashingReader(read)
        for start, stop in proof["_boxes"]:
            reader.read(Box(as_shape(start), as_shape(stop)))
        if reader.digest.digest() == proof["_digest"].tobytes():
            return None
    reader = _HashingReader(read)
    arrays = work(block, reader.read)
    boxes = np.array([(box.start, box.stop) for box in reader.boxes])
    return arrays | {"_boxes": boxes, "_digest": np.frombuffer(reader.digest.digest(), np.uint8)}


def _pack(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def _unpack(payload: bytes) -> Arrays:
    return safetensors.numpy.load(payload)


class _HashingReader:
    """A reader that notes the boxes that it is asked for, and hashes their voxels."""

    def __init__(self, read: Reader) -> None:
        self._read, self.digest = read, hashlib.sha256()
        self.boxes: list[Box] = []

    def read(self, box: Box) -> NDArray[Any]:
        voxels = np.ascontiguousarray(self._read(box))
        self.boxes.append(box)
        self.digest.update(voxels.dtype.str.encode())
        self.digest.update(voxels.data)
        return voxels


class _Record(NamedTuple):
    block: int
    stamp: bytes
    payload: bytes
    is_sound: bool


class Journal:
    """An append-only file of results by index. Opening it skips damaged records, and cuts off a damaged end."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("a+b")
        self._offsets: dict[int, int] = {}
        self._stamps: dict[int, bytes] = {}
        offset = end = 0
        while record := self._read(offset):
            following = self._file.tell()
            if record.is_sound:
                self._offsets[record.block], self._stamps[record.block] = offset, record.stamp
                end = following
            offset = following
        self._file.truncate(end)

    def blocks(self) -> list[int]:
        """Return the indices that were saved before the journal was opened."""
        return sorted(self._offsets)

    def stamp(self, block: int) -> bytes | None:
        """Return the 32 bytes that a block was last saved with, or None if it was not saved."""
        return self._stamps.get(block)

    def load(self, block: int) -> bytes:
        """Return the bytes that a block was last saved with."""
        record = self._read(self._offsets[block])
        if not (record and record.is_sound and record.block == block):
            raise OSError(f"{self._path} changed while it was in use")
        return record.payload

    def save(self, block: int, stamp: bytes, payload: bytes) -> None:
        """Append a block's bytes, with a stamp of 32 bytes, for later runs."""
        record = _HEADER.pack(len(payload), block, stamp) + payload
        self._file.write(_CRC.pack(zlib.crc32(record)) + record)
        self._file.flush()

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _read(self, offset: int) -> _Record | None:
        room = self._file.seek(0, os.SEEK_END) - offset - _CRC.size - _HEADER.size
        if room < 0:
            return None
        self._file.seek(offset)
        (crc,), header = _CRC.unpack(self._file.read(_CRC.size)), self._file.read(_HEADER.size)
        length, block, stamp = _HEADER.unpack(header)
        if length > min(room, 2**31):
            return None
        payload = self._file.read(length)
        return _Record(block, stamp, payload, zlib.crc32(payload, zlib.crc32(header)) == crc)
