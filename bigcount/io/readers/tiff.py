"""TIFF stacks: plain, ImageJ, BigTIFF, and OME-TIFF in one file or several."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import json
import logging
import math
import pickle
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.io.image import (
    AxisSpacing,
    Image,
    Index,
    Level,
    Position,
    RawArray,
    Region,
    Scene,
    StoredArray,
    assemble,
    error_context,
    map_plane,
    split_scenes,
    to_axes,
    to_box,
    to_ranges,
)
from bigcount.text import show

_Value = TypeVar("_Value")
_errors: contextvars.ContextVar[list[str]] = contextvars.ContextVar("errors")


def read_tiff(path: Path) -> list[Scene]:
    """Return the scenes of a TIFF file, or of the OME-TIFF set to which it belongs."""
    if found := tiff_set(path):
        return _read_set(found)
    with raising_complaints(), tifffile.TiffFile(path) as tiff:
        if tiff.is_lsm and tiff.filehandle.size >= 2**32:  # the offsets in its pages have wrapped around
            raise BigcountError(f"{path} is an LSM file of over 4 GiB; export it as CZI or OME-TIFF.")
        return _read_series(tiff, None)


def read_companion(path: Path) -> list[Scene]:
    """Return the scenes of the OME-TIFF set that a companion file of OME-XML describes."""
    return _read_set(find_set(path))


def tiff_set(path: Path) -> OmeSet | None:
    """Return the set of several files to which a TIFF belongs, if there is one."""
    with raising_complaints(), tifffile.TiffFile(path) as tiff:
        found = find_set(path, tiff.ome_metadata) if tiff.ome_metadata else None
    return found if found and found.members else None


def read_slice(path: Path) -> Image | None:
    """Return a TIFF's image if it is a single plane, of any number of channels."""
    if tiff_set(path):
        return None
    with raising_complaints(), tifffile.TiffFile(path) as tiff:
        first, *others = _without_thumbnails(tiff)
        if others or any(size > 1 and axis not in "CSYX" for axis, size in zip(first.axes, first.shape, strict=True)):
            return None
        described = _describe(tiff, [first])[0]
        array = PagedTiff.of([first], first.shape, None)
        return Image([Level(array, described.steps)], to_axes(first.axes, ""), _channels(first, described))


@contextlib.contextmanager
def raising_complaints() -> Iterator[None]:
    """Raise the errors that tifffile would only log, before it returned the planes that remain."""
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


def _read_set(found: OmeSet) -> list[Scene]:
    if missing := [member.name for member in found.members if not member.is_file()]:
        more = f" and {len(missing) - 1} more files" if missing[1:] else ""
        raise BigcountError(f"The OME-TIFF set of {found.header} lacks {missing[0]}{more}; put every file beside it.")
    with found.header.open("rb") as file:
        is_companion = file.read(2) not in (b"II", b"MM")
    if is_companion and not found.members:
        return []
    entry = found.members[0] if is_companion else found.header
    with raising_complaints(), tifffile.TiffFile(entry, omexml=found.xml.strip(), is_shaped=False) as tiff:
        return _read_series(tiff, found.header.resolve())


def _read_series(tiff: tifffile.TiffFile, header: Path | None) -> list[Scene]:
    series = _without_thumbnails(tiff)
    first, described = series[0], _describe(tiff, series)
    if tiff.is_ome and (
        first.kind in ("generic", "uniform") or (first.kind == "ome" and len(described) != len(series))
    ):
        raise EOFError("its pages do not match its OME-XML")
    plane = (first.keyframe.imagelength, first.keyframe.imagewidth)
    if not tiff.is_ome and series[1:] and all((s.size, s.dtype) == (math.prod(plane), first.dtype) for s in series):
        # Planes that were appended one by one are a series each.
        array = PagedTiff.of(series, (len(series), *plane), header)
        labels = {axis.lower() for one in series for axis in one.axes if axis in "TCZ"} or {"z"}
        axis = labels.pop() if len(labels) == 1 else "?"
        return [Scene.of(Image([Level(array, described[0].steps)], f"{axis}yx"))]

    scenes = []
    described = described if len(described) == len(series) else described[:1] * len(series)
    for one, about in zip(series, described, strict=True):
        # Stage positions are R for Micro-Manager, and M or P in LSM files.
        axes = to_axes(one.axes, "RMP" if tiff.is_lsm else "RM")
        unnamed = [i for i, axis in enumerate(one.axes) if axis in "QI" and one.shape[i] > 1]
        if "z" not in axes and unnamed:  # a stack that says nothing of its axes
            axes = f"{axes[: unnamed[-1]]}z{axes[unnamed[-1] + 1 :]}"
        levels = [Level(_to_array(level, header), _coarsen(about.steps, axes, one, level)) for level in one.levels]
        found = split_scenes(Image(levels, axes, _channels(one, about)), about.name if series[1:] else None)
        scenes += [replace(scene, well=about.well) for scene in found]
    return scenes


def _without_thumbnails(tiff: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    try:
        if not tiff.series:
            raise EOFError("it has no pages")
    except RuntimeError:  # tifffile judges by a few pages that all are alike, and then meets one that is not
        _require_equal_pages(tiff)
        raise
    first = tiff.series[0]
    if first.kind == "generic" and len(tiff.series) > 1:
        _require_equal_pages(tiff)
    if first.kind == "ome":
        return tiff.series
    # Single pages of another size are thumbnails and labels, and an LSM file has a whole series of them.
    others = [s for s in tiff.series[1:] if s.keyframe.shape == first.keyframe.shape or s.size > s.keyframe.size]
    return [first] if tiff.is_lsm else [first, *others]


def _require_equal_pages(tiff: tifffile.TiffFile) -> None:
    """Refuse a lone page that differs from the others, but by too little to be a thumbnail or a label."""
    tiff.pages.cache = tiff.pages.useframes = False
    sizes = [(page.imagelength, page.imagewidth) for page in (each.aspage() for each in tiff.pages)]
    uses = Counter(sizes)
    usual, most = uses.most_common(1)[0]
    for index, size in enumerate(sizes):
        if uses[size] == 1 < most and any(abs(a - b) <= b / 10 for a, b in zip(size, usual, strict=True)):
            raise BigcountError(
                f"Page {index + 1} of {tiff.filehandle.path} is {show(size)}, where the other pages are {show(usual)}; "
                "make them equal, or remove it."
            )


def _to_array(series: tifffile.TiffPageSeries, header: Path | None) -> StoredArray:
    if series.dataoffset is None or series.is_multifile or header:
        return PagedTiff.of([series], series.shape, header)
    tiff, shape = series.keyframe.parent, series.shape
    plane = shape[next(i for i in range(len(shape)) if math.prod(shape[i:]) <= series.keyframe.size) :]
    dtype = series.dtype.newbyteorder(tiff.byteorder)
    return RawArray.of(Path(tiff.filehandle.path), series.dataoffset, shape, dtype, plane)


def _coarsen(
    steps: tuple[AxisSpacing, ...], axes: str, full: tifffile.TiffPageSeries, level: tifffile.TiffPageSeries
) -> tuple[AxisSpacing, ...]:
    factors = {axis: a / b for axis, a, b in zip(axes, full.shape, level.shape, strict=True)}
    return tuple(step and (step[0] * factors.get(axis, 1), step[1]) for axis, step in zip("zyx", steps, strict=True))


def _channels(series: tifffile.TiffPageSeries, described: OmeImage) -> list[str]:
    samples = series.keyframe.samplesperpixel
    if series.keyframe.photometric == tifffile.PHOTOMETRIC.RGB and len(described.channels) != samples:
        return list("RGBA"[:samples])
    return described.channels


def _describe(tiff: tifffile.TiffFile, series: list[tifffile.TiffPageSeries]) -> list[OmeImage]:
    described = tiff.ome_metadata and describe_images(tiff.ome_metadata)
    return described or [OmeImage(None, None, _tagged_steps(tiff, one.keyframe), []) for one in series]


def _tagged_steps(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[AxisSpacing, ...]:
    """Read ImageJ's calibration, which tifffile's own files imitate, or else the resolution tags."""
    if tiff.lsm_metadata:
        return tuple((tiff.lsm_metadata[f"VoxelSize{axis}"], "m") for axis in "ZYX")
    shaped = page.shaped_description or ""
    metadata = tiff.imagej_metadata or (json.loads(shaped) if shaped.startswith("{") else {})
    unit = metadata.get("unit")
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


@dataclass(frozen=True)
class OmeSet:
    """The files of an OME-TIFF image, and the OME-XML that describes them."""

    header: Path  #: the master or companion file
    xml: str
    members: list[Path]  #: the other files that hold planes


def find_set(path: Path, xml: str | None = None) -> OmeSet:
    """Follow a file's OME-XML to the file that describes all planes. Without ``xml``, the file is a companion."""
    xml = xml or path.read_text("utf-8-sig")
    root = ElementTree.fromstring(xml)
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        header = path.parent / pointer.attrib["MetadataFile"]
        if not header.is_file():
            raise BigcountError(f"{path} is one part of an OME-TIFF set that lacks {header.name}; put that beside it.")
        path, xml = header, _read_xml(header)
        root = ElementTree.fromstring(xml)
    # A file that was renamed still knows itself by its UUID.
    others = [link for link in root.iterfind(".//{*}TiffData/{*}UUID") if link.text != root.get("UUID", "")]
    names = dict.fromkeys(link.attrib["FileName"] for link in others if link.get("FileName", path.name) != path.name)
    return OmeSet(path, xml, [path.parent / name for name in names])


def _read_xml(path: Path) -> str:
    try:
        with tifffile.TiffFile(path) as tiff:
            return tiff.ome_metadata or ""
    except tifffile.TiffFileError:
        return path.read_text("utf-8-sig")


@dataclass(frozen=True)
class OmeImage:
    """What a TIFF's metadata says of one image."""

    name: str | None
    well: str | None
    steps: tuple[AxisSpacing, ...]
    channels: list[str]


def describe_images(xml: str) -> list[OmeImage]:
    """Describe the images that have planes in TIFF files."""
    root = ElementTree.fromstring(xml)
    wells = {
        image.get("ID"): f"{_row_letters(int(well.attrib['Row']))}{int(well.attrib['Column']) + 1}"
        for well in root.iterfind("{*}Plate/{*}Well")
        for image in well.iterfind("{*}WellSample/{*}ImageRef")
    }
    images = []
    for image in root.iterfind("{*}Image"):
        if (pixels := image.find("{*}Pixels[{*}TiffData]")) is None:
            continue
        steps = tuple(
            (float(pixels.attrib[key]), pixels.get(f"{key}Unit", "µm")) if key in pixels.attrib else None
            for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
        )
        channels = [channel.get("Name") or channel.get("Fluor", "") for channel in pixels.iterfind("{*}Channel")]
        images.append(OmeImage(image.get("Name"), wells.get(image.get("ID")), steps, channels))
    return images


def _row_letters(row: int) -> str:
    return (_row_letters(row // 26 - 1) if row >= 26 else "") + chr(ord("A") + row % 26)


@dataclass(frozen=True)
class PagedTiff(StoredArray):
    """Voxels in TIFF pages. Each read opens its own files and goes straight to its pages, so threads share nothing."""

    paths: tuple[str, ...]
    pages: NDArray[np.int64]  #: (..., 2), along the leading axes: the index of a page's file, and its offset there
    start: Position  #: the position of the first of ``pages``
    header: Path | None = None  #: the file that says which page is which plane

    @classmethod
    def of(cls, stack: Sequence[tifffile.TiffPageSeries], shape: tuple[int, ...], header: Path | None) -> PagedTiff:
        """Index the pages of some series, which together have ``shape``."""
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
            with error_context(f"the page at byte {offset} of {Path(self.paths[file]).name}"), raising_complaints():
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
    box = to_box(region[1:4])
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
