"""Run a volume's blocks, and reuse those that an earlier run finished from the same voxels.

A saved block carries the input's stamp, and a digest of the voxels that its task read. While the stamp is unchanged,
the block is taken as it is. Otherwise a worker reads those voxels again, and the digest decides. So a copied input
and an array in memory resume too, and a changed one cannot.
"""

import contextlib
import functools
import hashlib
import re
import shutil
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bigcount.blockwise.journal import Journal
from bigcount.blockwise.run import Reader, Runner
from bigcount.blockwise.tiling import Tiling
from bigcount.geometry import Box, Shape, as_shape
from bigcount.io.volume import Volume

Arrays = dict[str, NDArray[Any]]
Work = Callable[[Box, Reader], Arrays]
_Proof = tuple[list[Box], bytes]  # the boxes that a task read, and the digest of their voxels
_UNSTAMPED = bytes(32)
_SUFFIX, _FILES = ".blocks", ".files"


@dataclass(frozen=True)
class Saved:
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
        name = hashlib.sha256(f"{self.work} {block}".encode()).hexdigest()[:32]
        return self.folder / f"{name}-{'-'.join(map(str, block))}{_SUFFIX}"

    def files(self, block: Shape) -> Path:
        """Return the folder for what the tasks themselves write."""
        return self.path(block).with_suffix(_FILES)

    def drop_others(self, block: Shape) -> None:
        for path in set(self.folder.glob(f"*{_SUFFIX}")) - {self.path(block)}:
            shutil.rmtree(path.with_suffix(_FILES), ignore_errors=True)
            path.unlink()


def map_blocks(
    runner: Runner,
    volume: Callable[[], Volume],
    tiling: Tiling,
    work: Work,
    source: Callable[[Box], Box],
    saved: Saved | None,
    is_whole: Callable[[Box], bool] | None = None,
) -> Generator[tuple[Box, Arrays, bool], None, None]:
    """Yield each block with its result, and with whether that was reused.

    ``volume`` is called only if a block must be read, and ``work`` reads no further than ``source`` says. Where
    ``work`` writes files, ``is_whole`` tells whether a saved block still has its own.
    """
    if not saved:
        done = runner.map(volume(), work, ((block, [source(block)]) for block in tiling.blocks()))
        yield from ((block, arrays, False) for block, arrays in done)
        return

    stamp = hashlib.sha256(saved.stamp.encode()).digest() if saved.stamp else _UNSTAMPED
    with contextlib.closing(Journal(saved.path(tiling.block))) as journal:
        kept = {i for i in journal.blocks() if not is_whole or is_whole(tiling.block_at(i))}
        trusted = {i for i in kept if journal.stamp(i) == stamp != _UNSTAMPED}
        for index in sorted(trusted):
            yield tiling.block_at(index), _unpack(journal.load(index))[0], True
        if len(trusted) == tiling.block_count:
            return

        pieces = (
            ((index, block, index in kept and _unpack(journal.load(index))[1]), [source(block)])
            for index, block in enumerate(tiling.blocks())
            if index not in trusted
        )
        for (index, block, _), payload in runner.map(volume(), functools.partial(_redo_if_changed, work), pieces):
            result = payload or journal.load(index)
            if payload or saved.stamp:  # under the new stamp, a later run need not read it again
                journal.save(index, stamp, result)
            yield block, _unpack(result)[0], not payload


def _redo_if_changed(work: Work, piece: tuple[int, Box, Any], read: Reader) -> bytes | None:
    _, block, proof = piece
    if proof:
        witness = _Witness(read)
        for box in proof[0]:
            witness.read(box)
        if witness.digest.digest() == proof[1]:
            return None
    witness = _Witness(read)
    arrays = work(block, witness.read)
    boxes = np.array([(box.start, box.stop) for box in witness.boxes])
    arrays |= {"_boxes": boxes, "_digest": np.frombuffer(witness.digest.digest(), np.uint8)}
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def _unpack(payload: bytes) -> tuple[Arrays, _Proof]:
    arrays = safetensors.numpy.load(payload)
    boxes = [Box(as_shape(start), as_shape(stop)) for start, stop in arrays.pop("_boxes")]
    return arrays, (boxes, arrays.pop("_digest").tobytes())


class _Witness:
    """Notes all that is read through it."""

    def __init__(self, read: Reader) -> None:
        self._read, self.digest = read, hashlib.sha256()
        self.boxes: list[Box] = []

    def read(self, box: Box) -> NDArray[Any]:
        voxels = np.ascontiguousarray(self._read(box))
        self.boxes.append(box)
        self.digest.update(voxels.dtype.str.encode())
        self.digest.update(voxels.data)
        return voxels
