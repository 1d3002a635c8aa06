"""Resample the sections at full size through their transforms, and write the volume as OME-Zarr.

Each task writes one square of a plane at every level, and a later run keeps the squares that are finished.
"""

import bisect
import contextlib
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client
from numpy.typing import NDArray

from bigcount.blockwise.checkpoint import Arrays, map_pieces
from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.pyramid import write_onward
from bigcount.blockwise.run import WAIT_SECONDS, Runner
from bigcount.blockwise.staging import is_shared, shared_disk_errors
from bigcount.blockwise.task import release
from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_lengths
from bigcount.io import ome_zarr
from bigcount.io.ome_zarr import ContrastLimits, Pyramid, omero, plan_plane_levels, shrink_box
from bigcount.io.output import OutputFolder, discard, local_path, require_new, require_outside
from bigcount.registration.ordering import stem
from bigcount.registration.sections import PixelFormat, Read, Section, open_stack
from bigcount.registration.transforms import Floats, SavedTransforms, Size, Transform, load_transforms
from bigcount.text import Bar, Progress, few, show

_SIDES = (4096, 2048, 1024, 512)  # of a square: the first within ``_SQUARE_BYTES`` is taken
_SQUARE_BYTES = 2**26
_IN_CACHE = (1, 256, 256)  # pixels whose coordinates are computed at once
_PATCHES_A_SIDE, _PATCH_SIDE = 5, 16  # from which a section's background is taken
_PREFIX = "warp-"
_PRIMARIES = ("FF0000", "00FF00", "0000FF")

_Placed = tuple[Section, Transform]
logger = logging.getLogger("bigcount")


def warp(
    registration: str | os.PathLike[str],
    sections: Any,
    out: str | os.PathLike[str],
    *,
    labels: bool = False,
    workers: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    wait: float = WAIT_SECONDS,
    progress: Progress = False,
) -> Path:
    """Warp other channels or labels as their sections were warped, into a new OME-Zarr image.

    Parameters
    ----------
    registration
        The folder that ``register`` wrote, or what it returned.
    sections
        In any form that ``register`` takes, with the sizes of the registered sections. They are matched by name if
        all names are known, and otherwise by order.
    out
        The folder to make. It must not exist, and it appears only once it is whole.
    labels
        Take the nearest pixel, and 0 wherever there is none. Labels may be given for only some sections.
    workers, scheduler, client, wait, progress
        As for ``register``.

    Returns
    -------
    Path
        ``out``, which holds (z, y, x), or (channel, z, y, x) for several channels.
    """
    cluster, saved = Cluster("cpu", workers, scheduler, client, wait), load_transforms(registration)
    path, stack = local_path(out), open_stack(sections, is_labels=labels)
    matched = _match(stack.sections, saved, labels)
    pixel_format = PixelFormat.of(matched, labels)
    for source in stack.paths:
        require_outside(path, source)
    require_new(path)
    hidden = path.with_name(f".{path.name}.unfinished")
    with OutputFolder(hidden).locked() as output, cluster.start() as runner:
        require_shared(runner, output.work)
        warped = warp_stack(runner, matched, saved, pixel_format, output.work, progress)
        require_new(path)
        warped.pyramid.folder.rename(path)
    discard(output.work)
    with contextlib.suppress(OSError):
        hidden.rmdir()
    return path


def require_shared(runner: Runner, work: Path) -> None:
    """Refuse a work folder that some worker cannot write to."""
    if not is_shared(runner, work.absolute()):  # a worker's current folder is its own
        raise BigcountError(f"Not all workers can write to {work}; choose an output on a disk that they share.")


@dataclass(frozen=True)
class Warped:
    """A finished volume, and how many tiles it was written in."""

    pyramid: Pyramid  #: whole, but still in the work folder
    tiles: int
    tiles_reused: int


def warp_stack(
    runner: Runner,
    sections: Sequence[Section | None],
    saved: SavedTransforms,
    pixel_format: PixelFormat,
    work: Path,
    progress: Progress,
) -> Warped:
    """Write the volume under ``work``, going on from a run that had the same sections and transforms."""
    stamps = [section and section.stamp for section in sections]
    key = hashlib.sha256(repr((release(), pixel_format, stamps)).encode() + saved.to_bytes()).hexdigest()[:32]
    folder = work.absolute() / f"{_PREFIX}{key}"
    discard_warps(work, but=folder.name)
    pyramid = _plan(folder / "volume", (len(sections), *saved.alignment.shape), pixel_format)
    if not (pyramid.folder / str(len(pyramid.levels) - 1) / "zarr.json").is_file():
        discard(folder)
        ome_zarr.create_levels(pyramid)

    tiles, windows, reused = _Tiles(sections, saved, pyramid), [ContrastLimits()] * len(pixel_format.channels), 0
    write, stamp = functools.partial(_write, pyramid, pixel_format), functools.partial(_files_stamp, pyramid)
    with (
        contextlib.closing(map_pieces(runner, write, tiles, folder / "journal", stamp)) as done,
        Bar(progress, "Warping", Box.of(pyramid.levels[0].shape).size, unit=" pixels", unit_scale=True) as bar,
    ):
        for index, arrays, is_reused in done:
            windows = [old | ContrastLimits(*new) for old, new in zip(windows, arrays["windows"].tolist(), strict=True)]
            reused += is_reused
            bar.advance(tiles[index].box.size, is_reused=is_reused)
    for left in pyramid.folder.rglob(".*.partial"):  # of tasks that were killed
        left.unlink(missing_ok=True)
    _describe(pyramid, pixel_format, saved.spacing_um, windows)
    return Warped(pyramid, len(tiles), reused)


def discard_warps(work: Path, but: str = "") -> None:
    """Remove the volumes and checkpoints that runs have left in ``work``, except the folder named ``but``."""
    for folder in list(work.glob(f"{_PREFIX}*")):
        if folder.name != but:
            discard(folder)


@dataclass(frozen=True)
class _Tile:
    box: Box  #: whole shards of one plane
    sources: list[_Placed]  #: its section, or those that bridge it
    share: float  #: of the second source


class _Tiles(Sequence[_Tile]):
    """The tiles of a volume, plane by plane. Each is made when it is asked for, since there may be millions."""

    def __init__(self, sections: Sequence[Section | None], saved: SavedTransforms, pyramid: Pyramid) -> None:
        placements, layout = saved.alignment.placements, pyramid.levels[0]
        placed = {
            z: (section, placement.transform)
            for z, (section, placement) in enumerate(zip(sections, placements, strict=True))
            if section and placement.transform and placement.flag != "blank"
        }
        good = [z for z in placed if placements[z].flag != "unrelated"]
        whole = Box.of((1, *layout.shape[1:]))
        squares = list(whole.split(layout.shard))
        self._planes: list[tuple[list[Box], list[_Placed], float]] = []
        for z in range(len(sections)):
            after = bisect.bisect(good, z)
            planes = [z] if z in placed else [] if pyramid.is_labels else good[max(after - 1, 0) : after + 1]
            sources = [placed[each] for each in planes]
            share = (z - planes[0]) / (planes[1] - planes[0]) if planes[1:] else 0
            # What can only be decoded whole is decoded once, for all of its squares.
            is_whole = any(section.is_one_chunk for section, _ in sources)
            self._planes.append(([whole] if is_whole else squares, sources, share))
        self._starts = [0, *itertools.accumulate(len(boxes) for boxes, _, _ in self._planes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> _Tile:  # type: ignore[override]
        z = bisect.bisect(self._starts, index) - 1
        boxes, sources, share = self._planes[z]
        box = boxes[index - self._starts[z]]
        return _Tile(Box((z, *box.start[1:]), (z + 1, *box.stop[1:])), sources, share)


def _match(given: Sequence[Section | None], saved: SavedTransforms, is_labels: bool) -> list[Section | None]:
    """Return the image for each plane."""
    present = list(filter(None, given))
    planes = [z for z, name in enumerate(saved.names) if name is not None]
    by_name = {stem(name): z for z, name in enumerate(saved.names) if name is not None}
    named = [by_name.get(stem(section.name), -1) for section in present]
    if len(by_name) == len(planes) and -1 not in named and len(set(named)) == len(named):
        places = named
    elif len(present) == len(planes):
        places = planes
    elif len(given) == len(saved.names):
        places = [z for z, section in enumerate(given) if section]
    else:
        raise BigcountError(
            f"{len(present)} images cannot be matched with the {len(planes)} sections that were registered; "
            "give one for each, or name them as those were named."
        )
    matched = dict(zip(places, present, strict=True))
    if lacking := [str(saved.names[z]) for z in planes if z not in matched]:
        if not is_labels:
            raise BigcountError(f"There is no image for {few(lacking)}; give one for each section that was registered.")
        logger.warning("There are no labels for %s, whose planes are left 0.", few(lacking))
    for z in planes:
        if z in matched and matched[z].shape != (shape := saved.shapes[z]):
            raise BigcountError(
                f"{matched[z].name} measures {show(matched[z].shape)}, but {saved.names[z]} was registered at "
                f"{show(shape or ())}; give images of the same size as their sections."
            )
    return [matched.get(z) if name else None for z, name in enumerate(saved.names)]


def _plan(folder: Path, shape: tuple[int, int, int], pixel_format: PixelFormat) -> Pyramid:
    channels = len(pixel_format.channels)
    side = next((s for s in _SIDES if s * s * channels * pixel_format.dtype.itemsize <= _SQUARE_BYTES), _SIDES[-1])
    leading = (("c", channels),) if channels > 1 else ()
    return Pyramid(folder, pixel_format.dtype, plan_plane_levels(shape, side), leading, pixel_format.is_labels)


def _write(pyramid: Pyramid, pixel_format: PixelFormat, tile: _Tile) -> Arrays:
    """Write a tile at every level, and return its channels' contrast limits as (channel, 4)."""
    warps = [_warper(*source, pixel_format) for source in tile.sources]
    windows = [ContrastLimits()] * len(pixel_format.channels)
    for shard in tile.box.split(pyramid.levels[0].shard) if warps else ():
        first, *second = (warp(shard) for warp in warps)
        for channel, pixels in enumerate(first):
            voxels = (_blend(pixels, second[0][channel], tile.share) if second else pixels)[None]
            windows[channel] |= ContrastLimits.of(voxels)
            with shared_disk_errors(pyramid.folder):
                write_onward(pyramid, 0, (channel,) if pyramid.leading else (), shard, voxels)
    return {"windows": np.array(list(map(astuple, windows)), float)}


def _warper(section: Section, transform: Transform, pixel_format: PixelFormat) -> Callable[[Box], NDArray[Any]]:
    """Return a function that gives a section's (channel, y, x) in a box of the volume."""
    read = section.open()
    fill = None if pixel_format.is_labels else _background(read, section.shape)
    return lambda box: pixel_format.conform(_resample(read, section.shape, transform, box, fill))


def _files_stamp(pyramid: Pyramid, tile: _Tile) -> str:
    """List the sizes of a tile's files, so that a tile which has lost one since is written again."""
    paths = [
        ome_zarr.shard_path(pyramid, level, position, shard)
        for level, layout in enumerate(pyramid.levels)
        for position in np.ndindex(*dict(pyramid.leading).values())
        for shard in shrink_box(tile.box, layout.factors).split(layout.shard)
    ]
    return repr([path.exists() and path.stat().st_size for path in paths])


def _describe(
    pyramid: Pyramid, pixel_format: PixelFormat, spacing_um: Sequence[float | None], windows: list[ContrastLimits]
) -> None:
    """Write the volume's OME metadata."""
    placement = ome_zarr.Placement(as_lengths(size or 1 for size in spacing_um), tuple(map(bool, spacing_um)))
    ome: dict[str, Any]
    if pixel_format.is_labels:
        ome = ome_zarr.multiscales(pyramid, placement, "labels", "nearest") | {"image-label": {}}
    else:
        if pixel_format.is_colour:  # one range from zero, or the hues would change
            windows = [ContrastLimits(0, 0, *[max(window.most for window in windows[:3])] * 2)] * 3 + windows[3:]
        shown = omero(pixel_format.channels, windows, pixel_format.dtype)
        for index, channel in enumerate(shown["omero"]["channels"] if pixel_format.is_colour else ()):
            channel |= {"color": _PRIMARIES[index]} if index < len(_PRIMARIES) else {"active": False}
        ome = ome_zarr.multiscales(pyramid, placement, "registered sections", "local mean") | shown
    ome_zarr.write_group(pyramid.folder, ome)


def _background(read: Read, shape: Size) -> NDArray[Any]:
    """Return each channel's median over patches along a section's border. They are few, as it may be huge."""
    sides = [min(max(side // 32, 1), _PATCH_SIDE) for side in shape]
    ys, xs = (np.linspace(0, size - side, _PATCHES_A_SIDE, dtype=int) for size, side in zip(shape, sides, strict=True))
    corners = [(y, x) for y, x in itertools.product(ys, xs) if y in ys[[0, -1]] or x in xs[[0, -1]]]
    patches = np.concatenate([read(slice(y, y + sides[0]), slice(x, x + sides[1])) for y, x in corners], axis=1)
    finite = [np.sort(channel[np.isfinite(channel)]) for channel in patches]
    return np.array([values[len(values) // 2] if len(values) else 0 for values in finite], patches.dtype)


def _resample(read: Read, shape: Size, transform: Transform, box: Box, fill: NDArray[Any] | None) -> NDArray[Any]:
    """Return (channel, y, x): linear, with ``fill`` outside the section, or without it nearest, with 0 outside."""
    _, ys, xs = (np.arange(*span, dtype=float) for span in box.spans)
    # The map does not fold, so the rectangle's outline reaches furthest.
    outline = np.hstack([transform.grid(*lines).reshape(2, -1) for lines in ((ys[[0, -1]], xs), (ys, xs[[0, -1]]))])
    start = np.clip(np.floor(outline.min(axis=1)) - 1, 0, np.subtract(shape, 2)).astype(int)
    stop = np.clip(np.ceil(outline.max(axis=1)) + 2, start + 2, shape).astype(int)
    region = np.ascontiguousarray(read(*map(slice, start.tolist(), stop.tolist())))
    warped = np.empty((len(region), len(ys), len(xs)), region.dtype)
    warped[:] = 0 if fill is None else fill[:, None, None]
    for part in box.split(_IN_CACHE):
        _, rows, columns = part.within(box)
        y, x = transform.grid(ys[rows], xs[columns])
        inside = (y >= -0.5) & (y < shape[0] - 0.5) & (x >= -0.5) & (x < shape[1] - 0.5)
        if inside.any():
            y, x = np.clip(y - start[0], 0, region.shape[1] - 1), np.clip(x - start[1], 0, region.shape[2] - 1)
            np.copyto(warped[:, rows, columns], (_nearest if fill is None else _linear)(region, y, x), where=inside)
    return warped


def _blend(first: NDArray[Any], second: NDArray[Any], share: float) -> NDArray[Any]:
    """Interpolate linearly between two images, with the weight ``share`` on the second."""
    wide = np.result_type(first, np.float32)
    with np.errstate(invalid="ignore"):
        return _rounded(_between(first.astype(wide), second.astype(wide), wide.type(share)), first.dtype)


def _nearest(region: NDArray[Any], y: Floats, x: Floats) -> NDArray[Any]:
    places = (y + 0.5).astype(np.intp) * region.shape[2] + (x + 0.5).astype(np.intp)
    return np.asarray(region.reshape(len(region), -1).take(places, axis=1))


def _linear(region: NDArray[Any], y: Floats, x: Floats) -> NDArray[Any]:
    channels, height, width = region.shape
    wide = np.result_type(region, np.float32)
    top, left = np.minimum(y.astype(np.intp), height - 2), np.minimum(x.astype(np.intp), width - 2)
    down, across, places = (y - top).astype(wide), (x - left).astype(wide), top * width + left
    values = np.empty((channels, *y.shape), region.dtype)
    with np.errstate(invalid="ignore", over="ignore"):  # what is not finite spreads to its neighbours
        for channel, pixels in enumerate(region.reshape(channels, -1)):
            a, b, c, d = (pixels[offset:].take(places).astype(wide) for offset in (0, 1, width, width + 1))
            values[channel] = _rounded(_between(_between(a, b, across), _between(c, d, across), down), region.dtype)
    return values


def _between(first: Floats, second: Floats, share: Any) -> Floats:
    """Interpolate in place, in ``second``."""
    second -= first
    second *= share
    second += first
    return second


def _rounded(values: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    return (values if dtype.kind == "f" else np.rint(values, out=values)).astype(dtype, copy=False)
