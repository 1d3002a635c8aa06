"""What the readers of files share: arrays that are stored piece by piece, and files that are kept open."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.io.image import Image, Index, Level, Scene, StoredArray, to_ranges

Position = tuple[int, ...]
Region = tuple[slice, ...]
_Handle = TypeVar("_Handle")


def library(path: Path, module: str, install: str) -> Any:
    """Import the library that a file needs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BigcountError(f"{path} needs a reader that is not installed; run `pip install {install}`.") from None


def kept_open(open_file: Callable[[Path], _Handle], path: Path) -> _Handle:
    """Open a file once in each process, and again if it changes, so that its index is not parsed for each block."""
    status = path.stat()
    handle: _Handle = _open(open_file, path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid()))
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
class RawArray(StoredArray):
    """Voxels that lie uncompressed in one run."""

    path: Path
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

    def files(self) -> Iterable[Path]:
        return [self.path]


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
