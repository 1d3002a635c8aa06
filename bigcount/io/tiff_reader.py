"""TIFF stacks: plain, ImageJ, BigTIFF, and OME-TIFF in one file or several."""

import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import tifffile

from bigcount.errors import BigcountError
from bigcount.geometry import show
from bigcount.io.image import Image, Level, Scene, Step, StoredArray
from bigcount.io.ome_xml import OmeImage, OmeSet, describe_images, find_set
from bigcount.io.planes import RawArray, split_scenes, to_axes
from bigcount.io.tiff_pages import PagedTiff, raising_complaints


def read_tiff(path: Path) -> list[Scene]:
    if found := tiff_set(path):
        return _read_set(found)
    with raising_complaints(), tifffile.TiffFile(path) as tiff:
        if tiff.is_lsm and tiff.filehandle.size >= 2**32:  # the offsets in its pages have wrapped around
            raise BigcountError(f"{path} is an LSM file of over 4 GiB; export it as CZI or OME-TIFF.")
        return _read_series(tiff, None)


def read_companion(path: Path) -> list[Scene]:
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
    for one, about in zip(
        series, described if len(described) == len(series) else described[:1] * len(series), strict=True
    ):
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
    steps: tuple[Step, ...], axes: str, full: tifffile.TiffPageSeries, level: tifffile.TiffPageSeries
) -> tuple[Step, ...]:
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


def _tagged_steps(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[Step, ...]:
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
