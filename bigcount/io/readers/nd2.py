"""Nikon ND2 files, through nd2."""

import mmap
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.io.image import (
    FileArray,
    Image,
    Index,
    Level,
    Position,
    Region,
    Scene,
    assemble,
    error_context,
    kept_open,
    library,
    split_scenes,
    to_axes,
)


class _OpenFile:
    """An ND2 file that closes when it is dropped."""

    def __init__(self, path: Path) -> None:
        self.file = library(path, "nd2", "nd2").ND2File(path)
        self.lock = threading.Lock()  # compressed frames are read through one file position
        weakref.finalize(self, self.file.close)

    def read(self, frame: int, shape: tuple[int, ...], region: Region) -> NDArray[Any]:
        with self.lock, error_context(f"frame {frame}"):
            # For a frame that an aborted acquisition never wrote, nd2 would return zeros.
            if frame not in getattr(self.file._rdr, "_frame_offsets", [frame]):
                raise EOFError("it is not in the file")
            voxels = np.array(self.file.read_frame(frame).reshape(shape)[region])
            # nd2 maps the whole file, so a worker's memory would grow with all that it has read.
            if (mapped := getattr(self.file._rdr, "_mmap", None)) and hasattr(mmap, "MADV_DONTNEED"):
                mapped.madvise(mmap.MADV_DONTNEED)
            return voxels


@dataclass(frozen=True)
class Nd2Array(FileArray):
    """The voxels of an ND2 file, read frame by frame."""

    loops: int  #: how many of the first axes number the frames

    def __getitem__(self, index: Index) -> NDArray[Any]:
        opened, frames, frame = kept_open(_OpenFile, self.path), self.shape[: self.loops], self.shape[self.loops :]

        def read(position: Position, region: Region) -> NDArray[Any]:
            return opened.read(int(np.ravel_multi_index(position, frames)), frame, region)

        return assemble(index, self.dtype, self.loops, read)


def read_nd2(path: Path) -> list[Scene]:
    """Return a scene for each stage position of an ND2 file."""
    opened = kept_open(_OpenFile, path.resolve())
    with opened.lock:
        file = opened.file
        shape, loops = tuple(file.sizes.values()), sum(axis not in "CYXS" for axis in file.sizes)
        is_raw = not file.is_legacy and file.attributes.compressionType != "lossless"
        chunks = (1,) * len(shape) if is_raw else (1,) * loops + shape[loops:]
        channels = getattr(file.metadata, "channels", None) or []
        sizes = file.voxel_size()
        # Where it knows no size, nd2 says 1.
        known = channels[0].volume.axesCalibrated if channels else [size != 1 for size in sizes]
        steps = tuple((size, "um") if is_known else None for size, is_known in zip(sizes, known, strict=True))
        level = Level(Nd2Array(shape, file.dtype, chunks, path.resolve(), loops), steps[::-1])
        image = Image([level], to_axes(file.sizes, "P"), [channel.channel.name for channel in channels])
        points = [point for loop in file.experiment if loop.type == "XYPosLoop" for point in loop.parameters.points]
    return split_scenes(image, None, [point.name or f"position {index}" for index, point in enumerate(points)])
