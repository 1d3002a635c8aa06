"""Scratch copies, for counting or converting a volume that would be decoded many times over if read in boxes.

Each piece is a file: upright bands of ``_BAND`` columns, one after the other, and then their CRC-32. Within a band, the
rows that a box wants from one plane lie together, however wide the plane is.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import logging
import math
import operator
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.blockwise.task import release
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Reader, Shape, as_shape
from bigcount.io.image import Index, StoredArray, to_box
from bigcount.io.output import discard, replacing
from bigcount.io.volume import StoredVoxels, View, Volume
from bigcount.text import Bar, Progress, show_bytes

_BLOCK_SIDE, _WINDOW_SIDE, _WINDOWS = 300, 64, 100  # what a count reads, roughly
_TOLERATED_DECODES = 4
_SMALL_BYTES = 2**24
_SPARE_BYTES = 2**28  # for the results
_PREFIX = ".bigcount-staged-"
PIECE_BYTES = 2**25
_BAND = 128  # columns
_PLANES_AT_ONCE = 16

Load = Callable[[], NDArray[Any]]  #: returns (frames, z, y, x)
Value = TypeVar("Value")
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class _StagedVoxels(StoredVoxels):
    """Voxels that are read from a copy, while the array and the view, and so the stamp, stay those of the source."""

    copy: StoredVoxels

    def __getitem__(self, box: tuple[slice, ...]) -> NDArray[Any]:
        return self.copy[box]


def staging_bytes(volume: Volume) -> int:
    """Return the size of the scratch copy that ``staged`` makes, or 0 where the volume needs none."""
    voxels, itemsize = math.prod(volume.shape), volume.dtype.itemsize
    cubic = max(volume.chunks) <= min(_BLOCK_SIDE, 4 * min(volume.chunks))
    # A narrow box of wide planes costs as much to decode as the planes.
    small = math.prod(map(max, volume.shape, volume.chunks)) * itemsize < _SMALL_BYTES
    if cubic or small or isinstance(volume.voxels, _StagedVoxels):
        return 0
    sampled = min(_WINDOWS * _WINDOW_SIDE**3 / voxels, 1)
    decodes = _waste(volume, _BLOCK_SIDE) + sampled * _waste(volume, _WINDOW_SIDE)
    return voxels * itemsize if decodes > _TOLERATED_DECODES else 0


def _waste(volume: Volume, side: int) -> float:
    """Return how many voxels are decoded for each one of a cube that lies anywhere."""
    decoded = np.minimum(np.add(volume.chunks, side - 1), volume.shape)
    return float((decoded / np.minimum(side, volume.shape)).prod())


@contextlib.contextmanager
def staged(runner: Runner, volume: Volume, folder: Path, *, progress: Progress = False) -> Iterator[Volume]:
    """Yield the volume, reading from a scratch copy under ``folder`` if it needs one and can have one.

    The copy is removed on leaving. Of one that a killed run left, the whole pieces are used if the volume's stamp is
    the same, and otherwise it is removed. The caller must keep other runs out of ``folder`` meanwhile.
    """
    needed = staging_bytes(volume)
    stamp = volume.stamp() if needed else None
    key = hashlib.sha256(f"{stamp or uuid.uuid4()} {release()}".encode()).hexdigest()[:32]
    # The name is new for each run, which shuts out tasks that survive from the killed one.
    place = folder.absolute() / f"{_PREFIX}{key}-{uuid.uuid4().hex[:8]}"
    try:
        for left in sorted(folder.glob(f"{_PREFIX}*")):
            left.rename(place) if left.name.startswith(_PREFIX + key) and not place.exists() else discard(left)
        yield _stage(runner, volume, place, needed, progress) if needed else volume
    finally:
        discard(place)


def _stage(runner: Runner, volume: Volume, place: Path, needed: int, progress: Progress) -> Volume:
    (copy,) = plan_scratch(volume, place)
    try:
        place.mkdir(parents=True, exist_ok=True)
        kept = sum(file.stat().st_size for file in place.iterdir())
        if shutil.disk_usage(place).free < needed - kept + _SPARE_BYTES:
            return _go_without(volume, place, f"a copy needs {show_bytes(needed)} free")
        if not is_shared(runner, place):
            return _go_without(volume, place, "not all workers can reach a copy")
        size = volume.dtype.itemsize
        with Bar(progress, "Decoding", needed, unit="B", unit_scale=True) as bar:
            for voxels in run_jobs(runner, filling(volume, [copy], copy.grid.covering(Box.of(volume.shape)))):
                bar.advance(voxels * size)
    except OSError as error:  # a quota, or a disk that something else has filled meanwhile
        return _go_without(volume, place, f"a copy cannot be written ({error.strerror})")
    stored = read_from(copy, volume).voxels
    source = volume.voxels if isinstance(volume.voxels, StoredVoxels) else stored
    return replace(volume, voxels=_StagedVoxels(source.name, source.array, source.view, stored))


def _go_without(volume: Volume, place: Path, reason: str) -> Volume:
    discard(place)
    logger.warning("%s is decoded again for each block, which is slower: %s in %s.", volume.name, reason, place.parent)
    return volume


@dataclass(frozen=True)
class Grid:
    """Cells that start at minus ``origin``, as a volume's chunks do, cut off at the volume's faces."""

    shape: Shape
    origin: Shape
    cell: Shape

    def covering(self, box: Box) -> Iterator[Box]:
        """Yield the cells that meet a box."""
        for cell in box.shift(self.origin).snap(self.cell).split(self.cell):
            yield cell.shift(np.negative(self.origin)).intersect(Box.of(self.shape))


@dataclass(frozen=True)
class Scratch(StoredArray):
    """An uncompressed (z, y, x) copy of a volume, with one file for each piece of a grid."""

    folder: Path
    grid: Grid
    frame: int  #: tells apart the channels and time points that share a folder

    def path(self, piece: Box) -> Path:
        """Return the file of a piece."""
        return self.folder / "-".join(map(str, (self.frame, *piece.start)))

    def __getitem__(self, index: Index) -> NDArray[Any]:
        box = to_box(index)
        voxels = np.empty(box.shape, self.dtype)
        for piece in self.grid.covering(box) if box.size else ():
            with shared_disk_errors(self.folder):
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
        """Save a piece's (z, y, x) voxels."""
        with shared_disk_errors(self.folder), replacing(self.path(piece)) as partial, partial.open("wb") as file:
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
    cell, most_voxels = np.array(volume.chunks), PIECE_BYTES // (frames * volume.dtype.itemsize)
    while (cell < volume.shape).any() and 2 * Box.of(np.minimum(cell, volume.shape)).size <= most_voxels:
        cell[np.where(cell < volume.shape, cell, np.inf).argmin()] *= 2
    grid, dtype = Grid(volume.shape, volume.origin, as_shape(cell)), volume.dtype.newbyteorder("<")
    return [Scratch(volume.shape, dtype, (1, 1, 1), folder, grid, frame) for frame in range(frames)]


def filling(volume: Volume, copies: Sequence[Scratch], pieces: Iterable[Box]) -> Iterator[ReadJob[int]]:
    """Yield the jobs that decode pieces into the copy of each frame. Each returns how many voxels it stands for."""
    return (ReadJob(volume, piece, functools.partial(_fill, copies)) for piece in pieces)


def _fill(copies: Sequence[Scratch], piece: Box, load: Load) -> int:
    if not all(copy.holds(piece) for copy in copies):
        for copy, voxels in zip(copies, load(), strict=True):
            copy.write(piece, voxels)
    return piece.size * len(copies)


def read_from(array: StoredArray, volume: Volume) -> Volume:
    """Return the volume with its voxels taken from a z, y, x array."""
    voxels = StoredVoxels(volume.name, array, View("zyx", (0, 0, 0), Box.of(array.shape)))
    return replace(volume, voxels=voxels, shape=as_shape(array.shape), chunks=as_shape(array.chunks), origin=(0, 0, 0))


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
def shared_disk_errors(folder: Path) -> Iterator[None]:
    """Explain a missing file to the user of a cluster, where a worker without the folder may join at any time."""
    try:
        yield
    except FileNotFoundError as error:
        raise BigcountError(
            f"A worker cannot see {error.filename or folder}; "
            "keep the output on a disk that all workers share, and leave it alone until the run ends."
        ) from error


@dataclass(frozen=True)
class ReadJob(Generic[Value]):
    """A task that calls ``work(box, load)``, where ``load()`` reads that box of the volume."""

    volume: Volume
    box: Box
    work: Callable[[Box, Load], Value]


def run_jobs(runner: Runner, jobs: Iterable[ReadJob[Value]]) -> Iterator[Value]:
    """Yield the jobs' results as they finish. Those on stored volumes share one queue, and so run side by side."""
    for _, group in itertools.groupby(jobs, lambda job: isinstance(job.volume.voxels, StoredVoxels) or id(job.volume)):
        first = next(group)
        pieces = ((_as_task(job), [job.box]) for job in itertools.chain([first], group))
        yield from (result for _, result in runner.map(first.volume, operator.call, pieces))


def _as_task(job: ReadJob[Value]) -> Callable[[Reader], Value]:
    """Return what a worker needs of a job. The runner sends the voxels of a volume that is not stored."""
    stored = None
    if isinstance(voxels := job.volume.voxels, StoredVoxels):
        stored = replace(voxels, array=voxels.array.narrow(voxels.view.index(job.box.slices)))
    box, work, in_planes = job.box, job.work, stored is not None and job.volume.chunks[0] == 1
    return lambda read: work(box, functools.partial(_load, stored, in_planes, box, read))


def _load(stored: StoredVoxels | None, in_planes: bool, box: Box, read: Reader) -> NDArray[Any]:
    def frames(part: Box) -> NDArray[Any]:
        return (stored[part.slices] if stored else read(part)).reshape(-1, *part.shape)

    if not in_planes or box.shape[0] <= _PLANES_AT_ONCE:
        return frames(box)
    # A reader may hold its planes twice, and a mapped file keeps far more resident than the rows that it gives.
    voxels = np.empty(0)
    for part in box.split((_PLANES_AT_ONCE, *box.stop[1:])):
        planes = frames(part)
        voxels = voxels if voxels.size else np.empty((len(planes), *box.shape), planes.dtype)
        voxels[:, *part.within(box)] = planes
    return voxels
