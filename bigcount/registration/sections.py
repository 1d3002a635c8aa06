"""Open a folder, a volume or a list as a stack of sections, which the ``io`` readers read only when needed."""

from __future__ import annotations

import functools
import hashlib
import logging
import math
import os
import statistics
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import zarr
from numpy.typing import NDArray
from scipy import sparse

from bigcount.errors import BigcountError
from bigcount.io.image import Image, Index, Level, StoredArray, digest_states, to_axes, to_micrometres
from bigcount.io.readers import find_reader, is_foreign, is_named_as_image
from bigcount.io.readers.png_jpeg import Picture, is_picture, read_picture
from bigcount.io.readers.tiff import PagedTiff, raising_complaints, read_tiff
from bigcount.io.readers.zarr import is_zarr
from bigcount.io.remote import is_url
from bigcount.io.sources import open_source
from bigcount.io.volume import read_errors
from bigcount.registration.ordering import pair_references, put_in_order, with_gaps
from bigcount.registration.transforms import Size
from bigcount.text import show

#: Takes rows and columns, each with both its ends, and gives (channel, y, x).
Read = Callable[[slice, slice], NDArray[Any]]
RGB = ("R", "G", "B")

SIDES = (16, 2**18)
MOST_PLANES, MOST_CHANNELS = 20_000, 64
_PICTURES = (".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".webp", ".heic")
_VALUES_AT_ONCE = 2**22
_LARGEST = 1e30  # below the bound of ``is_usable``, at which the sum of a section's channels could overflow float32
#: A pyramid's level may have lost or gained part of a pixel at its edge, so it must be this much finer than needed.
_OVERSAMPLING, _DRAFT_OVERSAMPLING = 8, 4
logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Section:
    """One image of a stack. It holds no open file, so it can be sent to any worker."""

    name: str
    shape: Size
    dtype: np.dtype[Any]
    channels: tuple[str | None, ...]  #: their names
    stamp: str  #: changes whenever the pixels may have
    spacing_um: tuple[float | None, ...]  #: z, y, x, as far as its file says
    chunk: Size  #: what has to be decoded to read one pixel
    title: str  #: what an error calls its file
    levels: tuple[Any, ...]  #: the reader's arrays, from the full size down
    axes: str  #: of those arrays
    z: int  #: its plane in them
    palette: NDArray[np.uint8] | None = None  #: (3, values)

    @property
    def is_one_chunk(self) -> bool:
        """Whether the whole image must be decoded to read any of it."""
        return all(chunk >= side for chunk, side in zip(self.chunk, self.shape, strict=True))

    def open(self) -> Read:
        """Return a function that reads regions at full size. A section of one chunk is decoded now, once."""
        read = functools.partial(self._read, self.levels[0])
        if not self.is_one_chunk:
            return read
        pixels = read(*(slice(0, side) for side in self.shape))
        return lambda ys, xs: pixels[:, ys, xs]

    def reduced(self, shape: Size) -> NDArray[np.float32]:
        """Return the whole image, area-averaged to (channel, *shape), with 0 for what is not finite."""

        def is_enough(array: Any) -> bool:
            sides = zip(self.shape, _size(array.shape, self.axes), shape, strict=True)
            return all(side >= wanted * (_OVERSAMPLING if full % side else 2) for full, side, wanted in sides)

        array = [self.levels[0], *filter(is_enough, self.levels[1:])][-1]
        if isinstance(array, Picture):
            return self._reduced_draft(array, shape)
        read, size = functools.partial(self._read, array), _size(array.shape, self.axes)
        return _area_average(read, size, len(self.channels), self.chunk[0], shape)

    def _reduced_draft(self, picture: Picture, shape: Size) -> NDArray[np.float32]:
        """Reduce a PNG or JPEG as it is stored, from a quick small decoding, and only then turn it upright."""
        shrink = min(self.shape[0] // shape[0], self.shape[1] // shape[1]) // _DRAFT_OVERSAMPLING
        with read_errors(self.title):
            pixels, extent = picture.draft(max(shrink, 1))
        stored = shape[::-1] if picture.turn[0] else shape
        means = _area_average(lambda ys, xs: pixels[:, ys, xs], extent, len(pixels), 1, stored)
        return np.ascontiguousarray(picture.upright(means))

    def _read(self, array: Any, ys: slice, xs: slice) -> NDArray[Any]:
        with read_errors(self.title):
            pixels = array[_index(array.shape, self.axes, self.z, ys, xs)]
            pixels = pixels if isinstance(pixels, np.ndarray) else pixels.compute(scheduler="synchronous")
        order = [axis for axis in self.axes if axis in "cyx"]
        pixels = pixels.transpose([order.index(axis) for axis in "cyx" if axis in order]).astype(self.dtype, copy=False)
        if self.palette is not None:
            return self.palette[:, pixels]
        return np.asarray(pixels if "c" in order else pixels[None])


@dataclass(frozen=True)
class Stack:
    """The sections in cutting order, and their block-face references."""

    sections: list[Section | None]  #: one for each plane, and None where a number is missing
    references: list[Section | None] | None = None  #: as many, and None only where the section is missing too
    paths: tuple[Path, ...] = ()  #: the files and folders that were given


def open_stack(sections: Any, references: Any = None, *, is_labels: bool = False) -> Stack:
    """List the sections and pair them with their references, reading no more than their headers.

    Each of the two is a folder of images, one volume, an array of (z, y, x) or (z, y, x, channel), or a list of paths
    and arrays with None for what is missing.
    """
    files = _list_folder(sections)
    places = files and with_gaps(files)
    images = _open_images(places or sections, "section", is_labels)
    paths = tuple(Path(each) for given in (sections, references) for each in _as_list(given) if _is_path(each))
    if references is None:
        return Stack(images, None, paths)
    others = _list_folder(references)
    if places and others:
        return Stack(images, _open_images(pair_references(places, others), "reference", False), paths)
    found = _open_images(others or references, "reference", False)
    return Stack(images, _pair_by_order(images, found), paths)


@dataclass(frozen=True)
class PixelFormat:
    """The type and the channels of the volume, which all its sections are converted to."""

    dtype: np.dtype[Any]
    channels: tuple[str | None, ...]
    is_labels: bool = False

    @classmethod
    def of(cls, sections: Sequence[Section | None], is_labels: bool = False) -> PixelFormat:
        """Return the format that holds all sections, and refuse channels that do not go together.

        Grey goes with colour, and colour with colour and alpha. Other channels must agree in number.
        """
        present = list(filter(None, sections))
        first = {len(section.channels): section for section in reversed(present)}
        if len(first) == 1:
            channels = present[0].channels
            for section in present:
                if section.channels != channels and set(section.channels) == set(channels):
                    raise BigcountError(
                        f"{section.name} has its channels in another order than {present[0].name}; "
                        "save every section with the same order."
                    )
        elif all(count == 1 or section.channels[:3] == RGB for count, section in first.items()):
            channels = RGB
        else:
            few, many = first[min(first)], first[max(first)]
            raise BigcountError(
                f"{many.name} has {len(many.channels)} channels and {few.name} has {len(few.channels)}; "
                "save every section with the same channels."
            )
        dtypes = {section.dtype: section.name for section in reversed(present)}
        dtype = np.result_type(*dtypes)
        if len(dtypes) > 1 and not is_labels:
            kinds = " and ".join(f"{name} is {kind}" for kind, name in reversed(dtypes.items()))
            logger.warning("%s; the volume is %s, and their values are not rescaled.", kinds, dtype)
        return cls(dtype, channels, is_labels)

    @property
    def is_colour(self) -> bool:
        """Whether the first three channels are red, green and blue."""
        return self.channels[:3] == RGB

    def conform(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Give a section's (channel, y, x) the volume's type and channels."""
        count = len(self.channels)
        return np.broadcast_to(pixels[:count].astype(self.dtype, copy=False), (count, *pixels.shape[1:]))


def stated_spacing(sections: Sequence[Section | None]) -> tuple[float | None, ...]:
    """Return the median spacing that the files state along z, y and x, in µm, or None where none does."""
    along = zip(*(section.spacing_um for section in sections if section), strict=True)
    return tuple(statistics.median_low(known) if (known := list(filter(None, sizes))) else None for sizes in along)


def _as_list(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and not is_url(given)


def _list_folder(given: Any) -> list[Path] | None:
    """Return a folder's images in order, or None if this is no folder of them."""
    if not _is_path(given) or not (folder := Path(given)).is_dir() or is_zarr(folder):
        return None
    with read_errors(str(folder)):
        files = [path for path in folder.iterdir() if not (path.name.startswith(".") or path.is_dir())]
        # What is only named as an image is listed to be refused, or the stack would lack a section unnoticed.
        images = [path for path in files if _is_named_as_image(path) or is_picture(path) or _is_tiff(path)]
    if not images:
        raise BigcountError(f"{folder} holds no PNG, JPEG or TIFF image; give the folder that holds the sections.")
    _require_few(len(images))
    return put_in_order(images)


def _is_named_as_image(path: Path) -> bool:
    return path.suffix.lower() in _PICTURES or is_named_as_image(path) or is_foreign(path)


def _is_tiff(path: Path) -> bool:
    return find_reader(path) is read_tiff


def _open_images(given: Any, kind: str, is_labels: bool) -> list[Section | None]:
    images: list[Section | None]
    if _is_path(given) and is_picture(Path(given)):
        raise BigcountError(f"{given} is a single image; give the folder that holds the {kind}s.")
    if isinstance(given, str | os.PathLike | zarr.Group) or (isinstance(given, zarr.Array) and given.ndim == 3):
        images = [*_read_volume(given)]
    elif isinstance(given, list | tuple) or getattr(given, "ndim", 0) in (3, 4):
        _require_few(count := given.shape[0] if hasattr(given, "shape") else len(given))
        images = [_open_image(given[z], f"{kind} {z}", is_labels) for z in range(count)]
    else:
        raise BigcountError(f"The {kind}s are no stack; give a folder, a volume, or a list of paths or arrays.")
    _require_few(len(images))
    if not any(images):
        raise BigcountError(f"There is no {kind} in the list; give a path or an array for each.")
    for image in filter(None, images):
        if min(image.shape) < SIDES[0] or max(image.shape) > SIDES[1]:
            raise BigcountError(
                f"{image.name} measures {show(image.shape)} pixels; give {kind}s of {SIDES[0]} to {SIDES[1]:,} a side."
            )
    return images


def _open_image(given: Any, name: str, is_labels: bool) -> Section | None:
    if given is None:
        return None
    if not _is_path(given):
        return _read_array(name, given)
    if not (path := Path(given)).exists():
        raise BigcountError(f"{path} does not exist; check the path.")
    with read_errors(str(path)):
        if is_picture(path):
            section = _section_of(path.name, str(path), read_picture(path, is_labels))
        elif _is_tiff(path):
            section = _read_tiff(path, is_labels)
        else:
            raise BigcountError(f"{path} is not a PNG, JPEG or TIFF image; save it as one, or move it away.")
    # A file's name need not be valid Unicode, but one in a table must be.
    return replace(section, name=path.name.encode(errors="backslashreplace").decode())


def _require_few(planes: int) -> None:
    if planes > MOST_PLANES:
        raise BigcountError(f"The stack has {planes:,} planes, more than {MOST_PLANES:,}; register it in parts.")


def _pair_by_order(sections: list[Section | None], references: list[Section | None]) -> list[Section | None]:
    """Take a reference for each plane, or one for each section that is there."""
    present = sum(map(bool, sections))
    if len(references) == present:
        remaining = iter(references)
        references = [section and next(remaining) for section in sections]
    if len(references) != len(sections) or any(a and not b for a, b in zip(sections, references, strict=True)):
        names = [reference.name for reference in references if reference]
        raise BigcountError(
            f"The {len(names)} references, {names[0]} to {names[-1]}, cannot be paired with {present} sections; "
            "give one for each section, in the same order."
        )
    return references


def _read_tiff(path: Path, is_labels: bool) -> Section:
    """Read a TIFF that holds one section. Pages that are labelled as nothing else are its channels."""
    # The reader gives no palette, and takes pages without a label for planes.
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
    plane = _section_of(path.name, str(path), replace(image, axes=axes, channels=RGB if is_colour else image.channels))
    if colours is None:
        return plane
    return replace(plane, channels=RGB, palette=(colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))


def _read_array(name: str, array: Any) -> Section:
    """Take a NumPy or dask array of (y, x) or (y, x, channel)."""
    if getattr(array, "ndim", 0) not in (2, 3):
        raise BigcountError(f"{name} is no image; give a path, or an array of (y, x) or (y, x, channel).")
    array = array if hasattr(array, "compute") else np.asarray(array)
    is_colour = array.shape[2:] == (3,) and array.dtype == np.uint8
    return _section_of(name, name, Image([Level(array)], "yxc"[: array.ndim], RGB if is_colour else ()))


def _read_volume(source: Any) -> list[Section]:
    """Return the planes of a file or store that holds all sections."""
    if isinstance(source, str | os.PathLike) and _is_tiff(Path(source)) and (pages := _unequal_pages(Path(source))):
        return pages
    opened = open_source(source)
    if opened.scenes[1:]:
        raise BigcountError(f"{opened.name} holds several stacks; save one with `bigcount convert --scene`.")
    with read_errors(opened.name):
        image = opened.scenes[0].open()
        image = replace(image, levels=image.levels[image.level :])
        shape = image.levels[0].array.shape
        depths = [i for i, axis in enumerate(image.axes) if axis not in "cyx" and shape[i] > 1]
        if len(depths) != 1:
            raise BigcountError(
                f"{opened.name} measures {show(shape)}, along {image.axes}, and is not one stack of sections; "
                "give a folder of them, or name its axes with `bigcount convert --axes`."
            )
        axes = "".join("z" if i in depths else axis.replace("z", "?") for i, axis in enumerate(image.axes))
        image, name = replace(image, axes=axes), Path(opened.name).name
        return [_section_of(f"{name} plane {z}", opened.name, image, z) for z in range(shape[depths[0]])]


def _unequal_pages(path: Path) -> list[Section]:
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
            planes.append(_section_of(f"{path.name} plane {z}", str(path), image))
        return planes


def _section_of(name: str, title: str, image: Image, z: int = 0) -> Section:
    """Make a section of plane ``z`` of a reader's image."""
    full = image.levels[0].array
    axes = "".join(axis if size > 1 or axis in "yx" else "?" for axis, size in zip(image.axes, full.shape, strict=True))
    count, dtype = math.prod(_along(full.shape, axes, "c")), np.dtype(full.dtype)
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise BigcountError(f"{title} holds {dtype} values; give integers or floats of up to 64 bits.")
    if axes.count("c") > 1 or count > MOST_CHANNELS:
        raise BigcountError(f"{title} measures {show(full.shape)}; give sections of at most {MOST_CHANNELS} channels.")
    # A level that has fewer planes has mixed the sections.
    planes = _along(full.shape, axes, "z")
    arrays = [each.array for each in image.levels if _along(each.array.shape, axes, "z") == planes]
    wholes = [_index(each.shape, axes, z, *(slice(0, side) for side in _size(each.shape, axes))) for each in arrays]
    is_stored = isinstance(full, StoredArray)
    return Section(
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
    """Digest the pixels, or the state of their files. Where neither can be had, the stamp is new each time."""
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


def _area_average(
    read: Read, extent: tuple[float, float], channels: int, chunk_rows: int, shape: Size
) -> NDArray[np.float32]:
    """Average an image to another shape, a part at a time. Its last row and column may lie only partly in ``extent``.

    >>> image = np.array([[[0, 3, 6]]])
    >>> _area_average(lambda ys, xs: image[:, ys, xs], (1, 3), 1, 1, (1, 2))
    array([[[1., 5.]]], dtype=float32)
    """
    down, across = (_overlaps(*pair) for pair in zip(extent, shape, strict=True))
    height, width = down.shape[1], across.shape[1]
    rows = max(_VALUES_AT_ONCE // (channels * width), 1)
    band_rows = -(-rows // chunk_rows) * chunk_rows
    means = np.zeros((channels, *shape), np.float32)
    for top in range(0, height, band_rows):
        band = read(slice(top, min(top + band_rows, height)), slice(0, width))
        for start in range(0, band.shape[1], rows):
            part = band[:, start : start + rows]
            weights = down[:, top + start : top + start + part.shape[1]]
            reached = slice(weights.indices.min(), weights.indices.max() + 1)
            for mean, pixels in zip(means, part, strict=True):
                if pixels.dtype.kind == "f":
                    pixels = np.where(np.abs(pixels) < np.float32(_LARGEST), pixels, 0)
                mean[reached] += (across @ (weights[reached] @ pixels.astype(np.float32)).T).T
    return means


def _overlaps(extent: float, count: int) -> Any:
    """Return the sparse (count, pixels) matrix of the share that each pixel has in each of ``count`` equal spans."""
    pixels = int(np.ceil(extent))
    cuts = np.union1d(np.linspace(0, extent, count + 1), np.arange(pixels))
    middles = (cuts[:-1] + cuts[1:]) / 2
    spans = np.minimum(middles * count / extent, count - 1).astype(int)
    shares = (np.diff(cuts) * count / extent).astype(np.float32)
    return sparse.csc_array((shares, (spans, np.minimum(middles, pixels - 1).astype(int))), (count, pixels))
