"""Read voxels from TIFF pages, in one file or in many, decoding only the strips or tiles that are needed."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import logging
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tifffile
from numpy.typing import NDArray

from bigcount.geometry import Box, as_shape
from bigcount.io.image import Index, StoredArray, naming, to_ranges
from bigcount.io.planes import Position, Region, assemble, map_plane

_Value = TypeVar("_Value")
_errors: contextvars.ContextVar[list[str]] = contextvars.ContextVar("errors")


@contextlib.contextmanager
def raising_complaints() -> Iterator[None]:
    """Turn tifffile's complaints into an error: left alone, it logs them and returns the planes that remain."""
    tifffile.logger().addFilter(_collect)
    token = _errors.set(errors := list[str]())
    try:
        yield
    finally:
        _errors.reset(token)
        if errors:
            raise tifffile.TiffFileError(errors[0])


def _collect(record: logging.LogRecord) -> bool:
    errors = _errors.get(None)
    if errors is not None and record.levelno >= logging.ERROR:
        errors.append(record.getMessage().rpartition("> ")[2])
    return errors is None


@dataclass(frozen=True)
class PagedTiff(StoredArray):
    """Each read opens its own files and goes straight to its pages, so threads share nothing."""

    paths: tuple[str, ...]
    pages: NDArray[np.int64]  #: (..., 2), along the leading axes: the index of a page's file, and its offset there
    start: Position  #: the position of the first of ``pages``
    header: Path | None = None  #: the file that says which page is which plane

    @classmethod
    def of(cls, stack: Sequence[tifffile.TiffPageSeries], shape: tuple[int, ...], header: Path | None) -> PagedTiff:
        files: dict[str, int] = {}
        found = []
        for page in itertools.chain(*stack):
            if page is None or np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
                raise EOFError("planes are missing")
            found.append((files.setdefault(page.parent.filehandle.path, len(files)), page.offset))
        first = stack[0].keyframe
        leading = next(i for i in range(len(shape)) if math.prod(shape[i:]) == first.size)
        piece = (1,) * 5 if first.is_final else (1, *_segment(first), first.shaped[-1])
        chunks = (1,) * leading + _respace(list(map(min, piece, first.shaped)), first.shaped, shape[leading:], 1)
        pages = np.array(found).reshape(*shape[:leading], 2)
        return cls(shape, stack[0].dtype, chunks, tuple(files), pages, (0,) * leading, header)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        plane, opened = self.shape[len(self.start) :], dict[int, tifffile.TiffFile]()

        def read(position: Position, region: Region) -> NDArray[Any]:
            file, offset = self.pages[tuple(np.subtract(position, self.start))].tolist()
            with naming(f"the page at byte {offset} of {Path(self.paths[file]).name}"), raising_complaints():
                if file not in opened:
                    closing.close()  # a folder may have more slices than a process may have open files
                    opened.clear()
                    # For these kinds, opening the file would parse all of its pages.
                    tiff = tifffile.TiffFile(self.paths[file], is_lsm=False, is_ndpi=False, is_scanimage=False)
                    opened[file] = closing.enter_context(tiff)
                opened[file].filehandle.seek(offset)
                page = tifffile.TiffPage(opened[file], index=0)
                voxels = _read_page(page, _respace(region, plane, page.shaped, slice(0, 1)))
                return voxels.reshape([part.stop - part.start for part in region])

        with contextlib.ExitStack() as closing:
            return assemble(index, self.dtype, len(self.start), read)

    def files(self) -> Iterable[Path]:
        return filter(None, [self.header, *map(Path, self.paths)])

    def is_visible(self) -> bool:
        return any(Path(path).exists() for path in self.paths)  # one lost slice is for the error to name

    def narrow(self, index: Index) -> PagedTiff:
        spans = list(zip(to_ranges(index), self.start, strict=False))
        pages = self.pages[tuple(slice(span.start - first, span.stop - first) for span, first in spans)].copy()
        used, pages[..., 0] = np.unique(pages[..., 0], return_inverse=True)
        start = tuple(span.start for span, _ in spans)
        return replace(self, paths=tuple(self.paths[file] for file in used), pages=pages, start=start)

    def __getstate__(self) -> bytes:
        return zlib.compress(pickle.dumps(vars(self)), 1)  # thousands of similar paths go with every task

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(zlib.decompress(state)))


def _respace(values: Sequence[_Value], old: Sequence[int], new: Sequence[int], filler: _Value) -> tuple[_Value, ...]:
    """Carry a value for each axis over to a shape that differs only in its axes of size one."""
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        raise ValueError(f"a page measures {tuple(old)} where {tuple(new)} is expected")
    kept = (value for value, size in zip(values, old, strict=True) if size > 1)
    return tuple(next(kept) if size > 1 else filler for size in new)


def _segment(page: tifffile.TiffPage) -> tuple[int, int, int]:
    if page.is_tiled:
        return page.tiledepth, page.tilelength, page.tilewidth
    return 1, page.rowsperstrip, page.imagewidth


def _read_page(page: tifffile.TiffPage, region: Region) -> NDArray[Any]:
    """Read a region along tifffile's five axes: separate samples, depth, length, width, interleaved samples."""
    file, dtype = page.parent.filehandle, np.dtype(page.dtype)
    if page.is_final:
        with Path(file.path).open("rb") as raw:
            return map_plane(raw, page.dataoffsets[0], page.shaped, dtype.newbyteorder(page.parent.byteorder))[region]
    box = Box(as_shape(part.start for part in region[1:4]), as_shape(part.stop for part in region[1:4]))
    segment, samples = _segment(page), range(region[0].start, region[0].stop)
    grid = (page.shaped[0], *(-(-size // step) for size, step in zip(page.shaped[1:4], segment, strict=True)))
    voxels = np.empty([part.stop - part.start for part in region], dtype)
    for sample, part in itertools.product(samples, box.split(segment)):
        whole = part.snap(segment)
        number = int(np.ravel_multi_index((sample, *np.floor_divide(whole.start, segment)), grid))
        file.seek(page.dataoffsets[number])
        if len(data := file.read(page.databytecounts[number])) < page.databytecounts[number]:
            raise EOFError("the file ends within it")
        decoded = page.decode(data or None, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
        wanted = page.nodata if decoded is None else decoded[(*part.within(whole), region[4])]
        voxels[sample - samples.start][part.within(box)] = wanted
    return voxels
