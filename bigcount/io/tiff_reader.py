"""TIFF stacks: plain, ImageJ, OME and BigTIFF."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.io.volume import Image, unreadable


@dataclass(frozen=True)
class TiffArray:
    """A file's first series. Each read opens the file anew, so threads and processes share nothing."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int | None  #: where the voxels begin, if they lie uncompressed in one run

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        if self.offset is not None:
            return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[index])
        with tifffile.TiffFile(self.path) as tiff:
            series = tiff.series[0]
            split = _axes_across_pages(series)
            pages = np.arange(len(series)).reshape(self.shape[:split])[index[:split]]
            planes = [
                tiff.asarray(int(page), series=0, maxworkers=1).reshape(self.shape[split:])[index[split:]].copy()
                for page in pages.flat
            ]
        return np.stack(planes).reshape(pages.shape + planes[0].shape)


def read_tiff(path: Path) -> Image:
    with _refusing_damage(path), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        _require_whole(path, tiff)
        if sum(other.ndim > 2 or other.shape == series.shape for other in tiff.series) > 1:
            raise BigcountError(f"{path} holds {len(tiff.series)} separate images; save the volume as one stack.")
        steps, channels = _ome_metadata(tiff) if tiff.is_ome else (_imagej_steps(tiff), [])
        axes = series.axes.lower().replace("s", "c")
        if "z" not in axes:  # a stack of planes that says nothing of its axes
            unnamed = [i for i, axis in enumerate(axes) if axis in "qi" and series.shape[i] > 1]
            axes = "".join("z" if [i] == unnamed[-1:] else axis for i, axis in enumerate(axes))
        split = _axes_across_pages(series)
        dtype = np.dtype(series.dtype).newbyteorder(tiff.byteorder)
        array = TiffArray(path.absolute(), series.shape, dtype, series.dataoffset)
        chunks = (1,) * series.ndim if series.dataoffset else (1,) * split + series.shape[split:]
        return Image(str(path), array, axes, chunks, steps, channels)


def _axes_across_pages(series: tifffile.TiffPageSeries) -> int:
    """Return how many leading axes count pages; the others lie within a page."""
    return next(i for i in range(series.ndim + 1) if np.prod(series.shape[i:]) == series.keyframe.size)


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


def _require_whole(path: Path, tiff: tifffile.TiffFile) -> None:
    series = tiff.series[0]
    if series.dataoffset is not None:
        whole = series.dataoffset + series.nbytes <= tiff.filehandle.size
    else:
        whole = all(
            page is not None
            and max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) <= page.parent.filehandle.size
            for page in series
        )
    if not whole:
        raise unreadable(str(path), "planes are missing")


def _imagej_steps(tiff: tifffile.TiffFile) -> tuple[tuple[float, str | None] | None, ...]:
    """Read an ImageJ calibration. Resolution tags without one are mostly a printer's 72 dpi, and are ignored."""
    metadata = tiff.imagej_metadata or {}
    unit = metadata.get("unit")
    per_x, per_y = tiff.pages.first.resolution
    return (
        (float(metadata["spacing"]), metadata.get("zunit", unit)) if "spacing" in metadata else None,
        (1 / per_y, metadata.get("yunit", unit)) if metadata and per_y else None,
        (1 / per_x, unit) if metadata and per_x else None,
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
