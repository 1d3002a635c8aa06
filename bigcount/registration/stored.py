"""Sections that can be read by region: TIFFs, planes of a volume, and arrays."""

import functools
import hashlib
import math
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.io.image import Image, Index, Level, StoredArray, digest_states, to_micrometres
from bigcount.io.readers import find_reader
from bigcount.io.readers.planes import to_axes
from bigcount.io.readers.tiff import PagedTiff, raising_complaints, read_tiff
from bigcount.io.sources import open_source
from bigcount.io.volume import read_errors
from bigcount.registration.section import RGB, Read, Section, Size, area_average
from bigcount.text import show

MOST_CHANNELS = 64
#: A pyramid's level may have lost or gained part of a pixel at its edge, so it must be this much finer than needed.
_OVERSAMPLING = 8


@dataclass(frozen=True, eq=False)
class Plane(Section):
    title: str  #: for messages
    levels: tuple[Any, ...]  #: arrays, from the full size down
    axes: str
    z: int
    palette: NDArray[np.uint8] | None = None  #: (3, values)

    def open(self) -> Read:
        read = functools.partial(self._read, self.levels[0])
        if not self.is_one_chunk:
            return read
        pixels = read(*(slice(0, side) for side in self.shape))
        return lambda ys, xs: pixels[:, ys, xs]

    def reduced(self, shape: Size) -> NDArray[np.float32]:
        def is_enough(array: Any) -> bool:
            sides = zip(self.shape, _size(array.shape, self.axes), shape, strict=True)
            return all(side >= wanted * (_OVERSAMPLING if full % side else 2) for full, side, wanted in sides)

        array = [self.levels[0], *filter(is_enough, self.levels[1:])][-1]
        read, size = functools.partial(self._read, array), _size(array.shape, self.axes)
        return area_average(read, size, len(self.channels), self.chunk[0], shape)

    def _read(self, array: Any, ys: slice, xs: slice) -> NDArray[Any]:
        with read_errors(self.title):
            pixels = array[_index(array.shape, self.axes, self.z, ys, xs)]
            pixels = pixels if isinstance(pixels, np.ndarray) else pixels.compute(scheduler="synchronous")
        order = [axis for axis in self.axes if axis in "cyx"]
        pixels = pixels.transpose([order.index(axis) for axis in "cyx" if axis in order]).astype(self.dtype, copy=False)
        if self.palette is not None:
            return self.palette[:, pixels]
        return np.asarray(pixels if "c" in order else pixels[None])


def read_tiff_section(path: Path, is_labels: bool) -> Plane:
    """Read a TIFF that holds one section. Pages that are labelled as nothing else are its channels."""
    with raising_complaints(), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page, labelled = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
        # ImageJ's palettes only say how to show the values.
        is_indexed = page.photometric == tifffile.PHOTOMETRIC.PALETTE and not (tiff.is_imagej or is_labels)
        colours = page.colormap if is_indexed and page.bitspersample <= 8 else None
        is_colour = page.photometric == tifffile.PHOTOMETRIC.YCBCR
    image = read_tiff(path)[0].open()
    others = [axis for axis, size in labelled.items() if axis not in "YX" and size > 1]
    if others[1:] or {"Z", "T"} & set(others):
        raise BigcountError(f"{path} holds several planes; give it alone as the stack, or save one file a section.")
    axes = "".join(axis if axis in "yx" else "c" for axis in image.axes)
    plane = _plane(path.name, str(path), replace(image, axes=axes, channels=RGB if is_colour else image.channels), 0)
    if colours is None:
        return plane
    return replace(plane, channels=RGB, palette=(colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))


def read_array(name: str, array: Any) -> Plane:
    """Take a NumPy or dask array of (y, x) or (y, x, channel)."""
    if getattr(array, "ndim", 0) not in (2, 3):
        raise BigcountError(f"{name} is no image; give a path, or an array of (y, x) or (y, x, channel).")
    array = array if hasattr(array, "compute") else np.asarray(array)
    is_colour = array.shape[2:] == (3,) and array.dtype == np.uint8
    return _plane(name, name, Image([Level(array)], "yxc"[: array.ndim], RGB if is_colour else ()), 0)


def read_volume(source: Any) -> list[Plane]:
    """Return the planes of a file or store that holds all sections."""
    is_tiff = isinstance(source, str | os.PathLike) and find_reader(Path(source)) is read_tiff
    if is_tiff and (pages := _unequal_pages(Path(source))):
        return pages
    opened = open_source(source)
    if opened.scenes[1:]:
        raise BigcountError(f"{opened.name} holds several stacks; save one with `bigcount convert` and --scene.")
    with read_errors(opened.name):
        image = opened.scenes[0].open()
        image = replace(image, levels=image.levels[image.level :])
        shape = image.levels[0].array.shape
        depths = [i for i, axis in enumerate(image.axes) if axis not in "cyx" and shape[i] > 1]
        if len(depths) != 1:
            raise BigcountError(
                f"{opened.name} measures {show(shape)}, along {image.axes}, and is not one stack of sections; "
                "give a folder of them, or name its axes with `bigcount convert` and --axes."
            )
        axes = "".join("z" if i in depths else axis.replace("z", "?") for i, axis in enumerate(image.axes))
        image, name = replace(image, axes=axes), Path(opened.name).name
        return [_plane(f"{name} plane {z}", opened.name, image, z) for z in range(shape[depths[0]])]


def _unequal_pages(path: Path) -> list[Plane]:
    """Return a section for each page of a plain TIFF whose pages do not make one array."""
    with read_errors(str(path)), raising_complaints(), tifffile.TiffFile(path) as tiff:
        if tiff.is_ome or tiff.is_imagej or tiff.is_lsm:
            return []
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not page.is_reduced]
        if len({(page.shape, page.dtype) for page in pages}) == 1 and len(tiff.series) == 1:
            return []
        planes = []
        for z, page in enumerate(pages):
            array = PagedTiff.of([tifffile.TiffPageSeries([page])], page.shape, None)
            names = (*RGB, "A")[: page.samplesperpixel] if page.samplesperpixel > 2 else ()
            image = Image([Level(array)], to_axes(page.axes, ""), names)
            planes.append(_plane(f"{path.name} plane {z}", str(path), image, 0))
        return planes


def _plane(name: str, title: str, image: Image, z: int) -> Plane:
    full = image.levels[0].array
    axes = "".join(axis if size > 1 or axis in "yx" else "?" for axis, size in zip(image.axes, full.shape, strict=True))
    count, dtype = math.prod(_along(full.shape, axes, "c")), np.dtype(full.dtype)
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise BigcountError(f"{title} holds {dtype} values; give integers or floats of up to 64 bits.")
    if axes.count("c") > 1 or count > MOST_CHANNELS:
        raise BigcountError(f"{title} measures {show(full.shape)}; give sections of at most {MOST_CHANNELS} channels.")
    # A level that has fewer planes has mixed the sections.
    arrays = [
        each.array for each in image.levels if _along(each.array.shape, axes, "z") == _along(full.shape, axes, "z")
    ]
    wholes = [_index(each.shape, axes, z, *(slice(0, side) for side in _size(each.shape, axes))) for each in arrays]
    is_stored = isinstance(full, StoredArray)
    return Plane(
        name=name,
        shape=_size(full.shape, axes),
        dtype=np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("="),
        channels=tuple(each or None for each in image.channels) if len(image.channels) == count else (None,) * count,
        stamp=_stamp(full, wholes[0]),
        spacing_um=tuple(map(to_micrometres, image.levels[0].steps)),
        chunk=_size(full.chunks if is_stored else getattr(full, "chunksize", (1,) * full.ndim), axes),
        title=title,
        levels=tuple(each.narrow(whole) for each, whole in zip(arrays, wholes, strict=True)) if is_stored else (full,),
        axes=axes,
        z=z,
    )


def _stamp(array: Any, whole: Index) -> str:
    if isinstance(array, np.ndarray):
        pixels = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
        return digest_states((array.shape, array.dtype.str, pixels), [])
    entries = array.narrow(whole).listing(whole) if isinstance(array, StoredArray) else None
    return uuid.uuid4().hex if entries is None else digest_states(whole, entries)


def _along(values: Sequence[int], axes: str, wanted: str) -> list[int]:
    return [int(value) for value, axis in zip(values, axes, strict=True) if axis == wanted]


def _size(values: Sequence[int], axes: str) -> Size:
    return int(values[axes.index("y")]), int(values[axes.index("x")])


def _index(shape: Sequence[int], axes: str, z: int, ys: slice, xs: slice) -> Index:
    fixed: dict[str, int | slice] = {"z": z, "y": ys, "x": xs}
    return tuple(slice(0, size) if axis == "c" else fixed.get(axis, 0) for axis, size in zip(axes, shape, strict=True))
