"""What every reader returns and shares: scenes, lazy arrays that are stored piece by piece, and their files' stamps."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box

Index = tuple[int | slice, ...]  #: a position, or a slice with both ends and no step, on every axis
AxisSpacing = tuple[float, str | None] | None  #: a voxel's size along one axis, and its unit
Position = tuple[int, ...]  #: of a piece, on an array's leading axes
Region = tuple[slice, ...]  #: within a piece
FileState = tuple[object, ...]  #: a file's name, its size, and whatever changes when it is written
_Item = TypeVar("_Item")

_MICROMETRES_IN = {
    **dict.fromkeys(["å", "angstrom"], 1e-4),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-3),
    **dict.fromkeys(["um", "µm", "μm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"], 1.0),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 1e4),
    **dict.fromkeys(["m", "meter", "metre"], 1e6),
}
_AXIS_OF_NAME = {
    **dict.fromkeys(["z", "plane", "planes", "slice", "slices", "depth"], "z"),
    **dict.fromkeys(["y", "row", "rows", "height"], "y"),
    **dict.fromkeys(["x", "col", "cols", "column", "columns", "width"], "x"),
    **dict.fromkeys(["c", "ch", "channel", "channels"], "c"),
    **dict.fromkeys(["t", "time", "timepoint", "frame", "frames"], "t"),
}
_THREADS = 16


@dataclass(frozen=True)
class StoredArray(ABC):
    """An array in storage. It holds no handle and no credential, so it can be sent to any worker."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]  #: what has to be decoded to read one voxel

    @abstractmethod
    def __getitem__(self, index: Index) -> NDArray[Any]:
        """Read voxels. Any number of threads may do so at once."""

    def files(self) -> Iterable[Path]:
        """Return the files that hold the voxels."""
        return ()

    def narrow(self, index: Index) -> StoredArray:
        """Return the same array, without whatever it knows only for reads outside ``index``."""
        return self

    def is_visible(self) -> bool:
        """Tell whether this process can reach the storage."""
        return all(path.exists() for path in self.files())

    def listing(self, index: Index) -> Iterable[FileState] | None:
        """List the files or objects that hold ``index``, or return None where the storage cannot."""
        return stat_files(map(str, self.files()))

    def is_blank(self, index: Index) -> bool:
        """Tell whether no chunk of ``index`` is stored, so that it reads as one value."""
        return False


@dataclass(frozen=True)
class FileArray(StoredArray):
    """An array that is stored in one file."""

    path: Path

    def files(self) -> Iterable[Path]:
        return [self.path]


@dataclass(frozen=True, eq=False)
class ForeignArray:
    """Another library's array, whose slices are made NumPy arrays."""

    array: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunksize: tuple[int, ...]  #: what has to be decoded to read one voxel

    def __getitem__(self, index: Index) -> NDArray[Any]:
        return np.asarray(self.array[index])


@dataclass(frozen=True)
class Level:
    """An image at one resolution."""

    array: Any  #: a ``StoredArray``, a ``ForeignArray``, or a NumPy or dask array
    steps: tuple[AxisSpacing, ...] = (None, None, None)  #: z, y, x


@dataclass(frozen=True)
class Image:
    """An array of any axes, at one or more resolutions."""

    levels: Sequence[Level]  #: the full resolution comes first
    axes: str  #: a letter each: z, y, x, c for channel, t for time, and anything else for unknown
    channels: Sequence[str] = ()
    level: int = 0  #: the one that the path names


@dataclass(frozen=True)
class Scene:
    """One image of a source. It is opened on demand, since a plate has thousands and any may be damaged."""

    open: Callable[[], Image]
    name: str | None = None
    well: str | None = None

    @classmethod
    def of(cls, image: Image, name: str | None = None, well: str | None = None) -> Scene:
        """Return a scene of an image that is open already."""
        return cls(lambda: image, name, well)

    @property
    def label(self) -> str:
        """The text that selects the scene: a name, a well, or both as ``A1/0``."""
        return "/".join(filter(None, (self.well, self.name)))


def axis_letter(name: object) -> str:
    """Return the letter t, c, z, y or x for an axis's name, or else a question mark."""
    return _AXIS_OF_NAME.get(str(name).lower(), "?")


def assumed_axes(shape: Sequence[int], steps: Sequence[AxisSpacing] = ()) -> str:
    """Return the axes of an array that names none: the last three are z, y, x, and others are unknown.

    What is shaped like an RGB or RGBA picture, and has no voxel size, is given no depth.
    """
    is_picture = len(shape) > 2 and shape[-1] in (3, 4) and min(shape[-3:-1]) >= 32 and not any(steps)
    return ("?" * len(shape) + ("yx?" if is_picture else "zyx"))[3:]


def plain_image(array: Any, attributes: Any, axes: str = "") -> Image:
    """Return a lone array as an image, with the voxel size that Fiji and ilastik write among its attributes."""
    sizes = np.ravel(attributes.get("element_size_um", ()))
    steps = tuple((float(size), "um") for size in sizes) if len(sizes) == 3 else (None, None, None)
    is_named = len(axes) == len(array.shape) and axes.strip("?")
    return Image([Level(array, steps)], axes if is_named else assumed_axes(array.shape, steps))


def to_micrometres(step: AxisSpacing) -> float | None:
    """Return a voxel size in µm, or None if it is missing or has no known unit."""
    factor = step and _MICROMETRES_IN.get((step[1] or "").strip().lower())
    if not step or not factor or not math.isfinite(step[0]):
        return None
    # Rounded, so that the unit in which a size was stored leaves no trace in its last bits.
    return float(f"{abs(step[0]) * factor:.12g}") or None


def to_ranges(index: Index) -> list[range]:
    """Return the positions that an index takes on each axis."""
    return [range(part.start, part.stop) if isinstance(part, slice) else range(part, part + 1) for part in index]


def to_box(index: Index) -> Box:
    """Return the box of a z, y, x index."""
    return Box.spanning((span.start, span.stop) for span in to_ranges(index))


@contextlib.contextmanager
def error_context(piece: str) -> Iterator[None]:
    """Note on any error which chunk, page or file was being read."""
    try:
        yield
    except Exception as error:
        error.add_note(piece)
        raise


def digest_states(header: object, entries: Iterable[FileState]) -> str:
    """Digest entries as they come. Their hashes are summed, so their order does not matter."""
    total = sum(int.from_bytes(hashlib.sha256(repr(entry).encode()).digest()) for entry in entries)
    return hashlib.sha256(repr((header, total)).encode()).hexdigest()


def stat_files(paths: Iterable[str]) -> Iterator[FileState]:
    """Yield an entry for each of the files that exist."""
    remaining = iter(paths)
    return ask_in_threads(_stat, iter(lambda: list(itertools.islice(remaining, 64)), []))


def ask_in_threads(ask: Callable[[_Item], list[FileState]], items: Iterable[_Item]) -> Iterator[FileState]:
    """Ask about a few items at a time, since on a network each question mostly waits."""
    remaining = iter(items)
    for first in itertools.islice(remaining, 1):  # often the only one, or the only one that is wanted
        yield from ask(first)
    with ThreadPoolExecutor(_THREADS) as pool:
        while batch := list(itertools.islice(remaining, _THREADS)):
            yield from itertools.chain.from_iterable(pool.map(ask, batch))


def _stat(paths: list[str]) -> list[FileState]:
    entries: list[FileState] = []
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116  (a Path for each of millions of chunks costs more than the call)
        except FileNotFoundError:
            continue
        entries.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return entries


def library(path: Path, module: str, install: str) -> Any:
    """Import the library that a file needs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BigcountError(f"{path} needs a reader that is not installed; run `pip install {install}`.") from None


def kept_open(open_file: Callable[[Path], _Item], path: Path) -> _Item:
    """Open a file once in each process, and again if it changes, so that its index is not parsed for each block."""
    status = path.stat()
    handle: _Item = _open(open_file, path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid()))
    return handle


@functools.lru_cache(4)
def _open(open_file: Callable[[Path], Any], path: Path, version: object) -> Any:
    return open_file(path)


def assemble(index: Index, dtype: np.dtype[Any], leading: int, read: Callable[[Position, Region], Any]) -> NDArray[Any]:
    """Read an array that has one piece, such as a plane, for each position on its ``leading`` axes."""
    ranges = to_ranges(index)
    voxels = np.empty([len(span) for span in ranges], dtype.newbyteorder("="))
    region = tuple(slice(span.start, span.stop) for span in ranges[leading:])
    if voxels.size:
        for at, position in zip(np.ndindex(voxels.shape[:leading]), itertools.product(*ranges[:leading]), strict=True):
            voxels[at] = read(position, region)
    return voxels[tuple(slice(None) if isinstance(part, slice) else 0 for part in index)]


def map_plane(file: IO[bytes], offset: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Map one plane. A map of the whole file would keep every page that a block has touched in memory."""
    return np.memmap(file, dtype, "r", offset, tuple(shape))


@dataclass(frozen=True)
class RawArray(FileArray):
    """Voxels that lie uncompressed in one run."""

    offset: int
    plane: tuple[int, ...]  #: the last axes as they are stored, with any padding

    @classmethod
    def of(cls, path: Path, offset: int, shape: Sequence[int], dtype: np.dtype[Any], plane: Sequence[int]) -> RawArray:
        """Return the array at a byte ``offset`` of a file, and refuse a file that is too short for it."""
        array = cls(tuple(shape), dtype, (1,) * len(shape), path.resolve(), offset, tuple(plane))
        if offset + math.prod([*shape[: -len(plane)], *plane]) * dtype.itemsize > path.stat().st_size:
            raise EOFError("planes are missing")
        return array

    def __getitem__(self, index: Index) -> NDArray[Any]:
        leading = self.shape[: -len(self.plane)]

        def read(position: Position, region: Region) -> NDArray[Any]:
            before = int(np.ravel_multi_index(position, leading)) * math.prod(self.plane) * self.dtype.itemsize
            return map_plane(file, self.offset + before, self.plane, self.dtype)[region]

        with self.path.open("rb") as file:
            return assemble(index, self.dtype, len(leading), read)


@dataclass(frozen=True)
class AxisSlice(StoredArray):
    """An array at one position on one of its axes."""

    whole: StoredArray
    axis: int
    position: int

    @classmethod
    def of(cls, whole: StoredArray, axis: int, position: int) -> AxisSlice:
        """Return ``whole`` without one axis, on which it is fixed at ``position``."""
        shape, chunks = (sizes[:axis] + sizes[axis + 1 :] for sizes in (whole.shape, whole.chunks))
        return cls(shape, whole.dtype, chunks, whole, axis, position)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        return self.whole[self._widen(index)]

    def files(self) -> Iterable[Path]:
        return self.whole.files()

    def narrow(self, index: Index) -> AxisSlice:
        return replace(self, whole=self.whole.narrow(self._widen(index)))

    def _widen(self, index: Index) -> Index:
        return (*index[: self.axis], self.position, *index[self.axis :])


def split_scenes(image: Image, name: str | None, labels: Sequence[str] = ()) -> list[Scene]:
    """Make a scene of each stage position or mosaic tile, which lie along the axes that are lettered ``m``."""
    if (axis := image.axes.find("m")) < 0:
        return [Scene.of(image, name)]
    count, scenes = image.levels[0].array.shape[axis], []
    for position in range(count):
        levels = [Level(AxisSlice.of(level.array, axis, position), level.steps) for level in image.levels]
        label = labels[position] if len(labels) == count else f"position {position}"
        part = replace(image, levels=levels, axes=image.axes.replace("m", "", 1))
        scenes += split_scenes(part, f"{name} {label}" if name else label)
    return scenes


def to_axes(letters: Iterable[str], positions: str) -> str:
    """Translate the axis letters of tifffile, nd2 and liffile. S is a colour's samples; ``positions`` become m."""
    known = {**{letter: letter.lower() for letter in "TCZYX"}, "S": "c", **dict.fromkeys(positions, "m")}
    return "".join(known.get(letter, "?") for letter in letters)
