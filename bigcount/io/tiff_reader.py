"""TIFF stacks: plain, ImageJ, OME and BigTIFF."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.io.image import Image, Level, StoredArray
from bigcount.io.volume import unreadable


@dataclass(frozen=True)
class RawTiff(StoredArray):
    """Voxels that lie uncompressed in one run. Each read maps the file anew, so no pages stay resident."""

    path: Path
    offset: int

    def files(self) -> list[Path]:
        return [self.path]

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[index])


@dataclass(frozen=True)
class PagedTiff(StoredArray):
    """Voxels in pages that need decoding. Each read opens its own files, so threads share nothing."""

    paths: list[str]
    pages: NDArray[np.int64]  #: (..., 2), along the leading axes: the index of a page's file, and its offset there

    def files(self) -> list[Path]:
        return list(map(Path, self.paths))

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        leading = self.pages.ndim - 1
        pages, planes = self.pages[index[:leading]], []
        for file, wanted in itertools.groupby(pages.reshape(-1, 2).tolist(), key=lambda page: page[0]):
            with tifffile.TiffFile(self.paths[file]) as tiff:
                for _, offset in wanted:
                    tiff.filehandle.seek(offset)
                    plane = tifffile.TiffPage(tiff, index=0).asarray(maxworkers=1)
                    planes.append(plane.reshape(self.shape[leading:])[index[leading:]].copy())
        return np.stack(planes).reshape(pages.shape[:-1] + planes[0].shape)


def read_tiff(path: Path) -> Image:
    with _refusing_damage(path), tifffile.TiffFile(path) as tiff:
        if "<BinaryOnly" in (tiff.ome_metadata or ""):
            raise BigcountError(f"{path} is one part of an OME-TIFF set; give its master file, or export one stack.")
        first = tiff.series[0]
        # Single pages of another size are thumbnails and labels.
        stack = [s for s in tiff.series if s.keyframe.shape == first.keyframe.shape or s.size > s.keyframe.size]
        steps, channels = _ome_metadata(tiff) if tiff.is_ome else (_tagged_steps(tiff), [])
        shape, axes = first.shape, first.axes.lower().replace("s", "c")
        if len(stack) > 1:  # planes that were appended one by one are a series each
            plane = (first.keyframe.imagelength, first.keyframe.imagewidth)
            if tiff.is_ome or any(s.size > math.prod(plane) or s.dtype != first.dtype for s in stack):
                raise BigcountError(f"{path} holds {len(stack)} separate images; save the volume as one stack.")
            shape, axes = (len(stack), *plane), "zyx"
        if "z" not in axes:  # a stack that says nothing of its axes
            unnamed = [i for i, axis in enumerate(axes) if axis in "qi" and shape[i] > 1]
            axes = "".join("z" if [i] == unnamed[-1:] else axis for i, axis in enumerate(axes))

        dtype = np.dtype(first.dtype).newbyteorder(tiff.byteorder)
        if len(stack) == 1 and first.dataoffset is not None and not first.is_multifile:
            if first.dataoffset + first.nbytes > tiff.filehandle.size:
                raise unreadable(str(path), "planes are missing")
            raw = RawTiff(shape, dtype, (1,) * len(shape), path.resolve(), first.dataoffset)
            return Image([Level(raw, steps)], axes, channels)

        files, pages = _locate_pages(path, stack)
        leading = next(i for i in range(len(shape)) if math.prod(shape[i:]) == first.keyframe.size)
        paged = PagedTiff(shape, dtype, (1,) * leading + shape[leading:], files, pages.reshape(*shape[:leading], 2))
        return Image([Level(paged, steps)], axes, channels)


def _locate_pages(path: Path, stack: list[tifffile.TiffPageSeries]) -> tuple[list[str], NDArray[np.int64]]:
    files: dict[str, int] = {}
    pages = []
    for page in itertools.chain(*stack):
        if page is None or np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
            raise unreadable(str(path), "planes are missing")
        pages.append((files.setdefault(page.parent.filehandle.path, len(files)), page.offset))
    return list(files), np.array(pages)


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    """Turn tifffile's complaints into a refusal: left alone, it logs them and returns the planes that remain."""
    errors: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage().rpartition("> ")[2])
        return False

    tifffile.logger().addFilter(collect)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(collect)
        if errors:
            raise unreadable(str(path), errors[0])


def _tagged_steps(tiff: tifffile.TiffFile) -> tuple[tuple[float, str | None] | None, ...]:
    """Read ImageJ's calibration, which tifffile's own files imitate, or else the resolution tags."""
    metadata = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
    unit, page = metadata.get("unit"), tiff.pages.first
    per_x, per_y = page.resolution
    # Tags in inches, or as coarse as a printer's, are placeholders.
    if not unit and page.resolutionunit == tifffile.RESUNIT.CENTIMETER and per_x > 500:
        unit = "cm"
    calibrated = bool(unit or tiff.is_imagej)
    depth = metadata.get("spacing")
    return (
        (depth, metadata.get("zunit", metadata.get("unit"))) if isinstance(depth, int | float) else None,
        (1 / per_y, metadata.get("yunit", unit)) if calibrated and per_y else None,
        (1 / per_x, unit) if calibrated and per_x else None,
    )


def _ome_metadata(tiff: tifffile.TiffFile) -> tuple[tuple[tuple[float, str | None] | None, ...], list[str]]:
    pixels = ElementTree.fromstring(tiff.ome_metadata or "").find(".//{*}Pixels")
    if pixels is None:
        return (None, None, None), []
    steps = tuple(
        (float(pixels.attrib[key]), pixels.get(f"{key}Unit", "µm")) if key in pixels.attrib else None
        for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
    )
    return steps, [channel.get("Name") or str(i) for i, channel in enumerate(pixels.findall("{*}Channel"))]
