"""An uncompressed copy of a volume, written in the pieces in which its source decodes, and read in any box.

Each piece is a file: upright bands of ``_BAND`` columns, one after the other, and then their CRC-32. Within a band, the
rows that a box wants from one plane lie together, however wide the plane is.
"""

import contextlib
import functools
import math
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.converting.pieces import Grid, Job, Load, to_box
from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_shape
from bigcount.io.atomic import replacing
from bigcount.io.image import Index, StoredArray
from bigcount.io.volume import Volume

PIECE_BYTES = 2**25
_BAND = 128


@dataclass(frozen=True)
class Scratch(StoredArray):
    folder: Path
    grid: Grid
    frame: int  #: tells apart the channels and time points that share a folder

    def path(self, piece: Box) -> Path:
        return self.folder / "-".join(map(str, (self.frame, *piece.start)))

    def __getitem__(self, index: Index) -> NDArray[Any]:
        box = to_box(index)
        voxels = np.empty(box.shape, self.dtype)
        for piece in self.grid.covering(box) if box.size else ():
            with seeing(self.folder):
                held, offset = np.asarray(np.memmap(self.path(piece), self.dtype, "r", shape=piece.size)), 0
            for band in _bands(piece):
                if band.start[2] < box.stop[2] and box.start[2] < band.stop[2]:
                    part = band.intersect(box)
                    voxels[part.within(box)] = held[offset : offset + band.size].reshape(band.shape)[part.within(band)]
                offset += band.size
        return voxels

    def listing(self, index: Index) -> None:
        return None

    def write(self, piece: Box, voxels: NDArray[Any]) -> None:
        with seeing(self.folder), replacing(self.path(piece)) as partial, partial.open("wb") as file:
            checksum = 0
            for band in _bands(piece):
                data = np.ascontiguousarray(voxels[band.within(piece)], self.dtype).data
                checksum = zlib.crc32(data, checksum)
                file.write(data)
            file.write(checksum.to_bytes(4))

    def holds(self, piece: Box) -> bool:
        """Tell whether a piece is there and whole, which after a power cut its name alone does not prove."""
        try:
            data = memoryview(self.path(piece).read_bytes())
        except FileNotFoundError:
            return False
        return len(data) == piece.size * self.dtype.itemsize + 4 and zlib.crc32(data[:-4]).to_bytes(4) == data[-4:]


def _bands(piece: Box) -> list[Box]:
    (z, y, left), (depth, height, right) = piece.start, piece.stop
    return [Box((z, y, x), (depth, height, min(x + _BAND, right))) for x in range(left, right, _BAND)]


def plan_scratch(volume: Volume, folder: Path, frames: int = 1) -> list[Scratch]:
    """Group the volume's chunks into pieces that are worth a task, and as near to cubes as they can be."""
    cell = np.array(volume.chunks)
    while (cell < volume.shape).any() and 2 * frames * _bytes(volume, np.minimum(cell, volume.shape)) <= PIECE_BYTES:
        cell[np.where(cell < volume.shape, cell, np.inf).argmin()] *= 2
    grid, dtype = Grid(volume.shape, volume.origin, as_shape(cell)), volume.dtype.newbyteorder("<")
    return [Scratch(volume.shape, dtype, (1, 1, 1), folder, grid, frame) for frame in range(frames)]


def _bytes(volume: Volume, shape: Iterable[int]) -> int:
    return math.prod(map(int, shape)) * volume.dtype.itemsize


def filling(volume: Volume, copies: Sequence[Scratch], pieces: Iterable[Box]) -> Iterator[Job[int]]:
    """Yield the jobs that decode pieces into the copy of each frame. Each returns how many voxels it stands for."""
    return (Job(volume, piece, functools.partial(_fill, copies)) for piece in pieces)


def _fill(copies: Sequence[Scratch], piece: Box, load: Load) -> int:
    if not all(copy.holds(piece) for copy in copies):
        for copy, voxels in zip(copies, load(), strict=True):
            copy.write(piece, voxels)
    return piece.size * len(copies)


def is_shared(runner: Runner, folder: Path) -> bool:
    """Tell whether every worker reaches this very folder, and not one of the same name on a disk of its own."""
    marker = folder / f"marker-{uuid.uuid4().hex}"
    marker.touch()
    try:
        return all(runner.on_each(functools.partial(_reaches, marker)).values())
    finally:
        marker.unlink()


def _reaches(marker: Path, _worker: object) -> bool:
    try:
        marker.open("r+b").close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def seeing(folder: Path) -> Iterator[None]:
    """Explain a missing file to the user of a cluster, where a worker without the folder may join at any time."""
    try:
        yield
    except FileNotFoundError as error:
        raise BigcountError(
            f"A worker cannot see {error.filename or folder}; "
            "keep the output on a disk that all workers share, and leave it alone until the run ends."
        ) from error


def discard(folder: Path) -> None:
    """Remove a folder. It is renamed first, so that tasks that still run cannot go on filling it."""
    with contextlib.suppress(OSError):
        folder = folder.rename(folder.with_name(f"{folder.name}~"))
    shutil.rmtree(folder, ignore_errors=True)
