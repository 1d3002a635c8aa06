"""Write the volume at full size, one task for each square of a plane, and keep what is finished for a later run."""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bigcount.blockwise.checkpoint import Journal
from bigcount.blockwise.pyramid import write_onward
from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import is_shared, shared_disk_errors
from bigcount.blockwise.task import release
from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_lengths
from bigcount.io import ome_zarr as ome_writer
from bigcount.io.ome_zarr import ContrastLimits, Pyramid, omero, plan_plane_levels, shrink_box
from bigcount.io.output import discard
from bigcount.progress import Progress
from bigcount.registration.content import Content
from bigcount.registration.resample import background, blend, resample
from bigcount.registration.saved import Saved
from bigcount.registration.section import Section
from bigcount.registration.transform import Transform

_SIDES = (4096, 2048, 1024, 512)
_SQUARE_BYTES = 2**26
_PREFIX = "warp-"
_PRIMARIES = ("FF0000", "00FF00", "0000FF")

_Placed = tuple[Section, Transform]


@dataclass(frozen=True)
class Warped:
    pyramid: Pyramid  #: whole, but still in the work folder
    tiles: int
    tiles_reused: int


@dataclass(frozen=True)
class _Tile:
    number: int
    box: Box  #: whole shards of one plane
    sources: list[_Placed]  #: its section, or those that bridge it
    share: float  #: of the second source


def require_shared(runner: Runner, work: Path) -> None:
    if not is_shared(runner, work.absolute()):  # a worker's current folder is its own
        raise BigcountError(f"Not all workers can write to {work}; choose an output on a disk that they share.")


def warp_stack(
    runner: Runner, sections: Sequence[Section | None], saved: Saved, content: Content, work: Path, progress: Progress
) -> Warped:
    """Write the volume under ``work``, going on from a run that had the same sections and transforms."""
    stamps = [section and section.stamp for section in sections]
    key = hashlib.sha256(repr((release(), content, stamps)).encode() + saved.to_bytes()).hexdigest()[:32]
    folder = work.absolute() / f"{_PREFIX}{key}"
    forget(work, but=folder.name)
    pyramid = _plan(folder / "volume", (len(sections), *saved.alignment.shape), content)
    if not (pyramid.folder / str(len(pyramid.levels) - 1) / "zarr.json").is_file():
        discard(folder)
        ome_writer.create_levels(pyramid)

    windows, pixels = [ContrastLimits()] * len(content.channels), Box.of(pyramid.levels[0].shape).size
    tiles = reused = 0
    with (
        contextlib.closing(Journal(folder / "journal")) as journal,
        tqdm(desc="Warping", total=pixels, unit=" pixels", unit_scale=True, smoothing=0, disable=not progress) as bar,
    ):

        def unfinished() -> Iterator[_Tile]:
            nonlocal tiles, reused
            for tile in _tiles(sections, saved, pyramid):
                tiles += 1
                if (stamp := journal.stamp(tile.number)) and stamp == _files_stamp(pyramid, tile.box):
                    reused += 1
                    finish(tile, journal.load(tile.number))
                else:
                    yield tile

        def finish(tile: _Tile, payload: bytes) -> None:
            windows[:] = [old | ContrastLimits(*new) for old, new in zip(windows, json.loads(payload), strict=True)]
            bar.update(tile.box.size)

        for tile, (stamp, payload) in runner.each(functools.partial(_write, pyramid, content), unfinished()):
            journal.save(tile.number, stamp, payload)
            finish(tile, payload)
    for left in pyramid.folder.rglob(".*.partial"):  # of tasks that were killed
        left.unlink(missing_ok=True)
    _describe(pyramid, content, saved.spacing_um, windows)
    return Warped(pyramid, tiles, reused)


def forget(work: Path, but: str = "") -> None:
    """Remove what runs have kept of their warping."""
    for folder in list(work.glob(f"{_PREFIX}*")):
        if folder.name != but:
            discard(folder)


def _plan(folder: Path, shape: tuple[int, int, int], content: Content) -> Pyramid:
    channels = len(content.channels)
    side = next((s for s in _SIDES if s * s * channels * content.dtype.itemsize <= _SQUARE_BYTES), _SIDES[-1])
    leading = (("c", channels),) if channels > 1 else ()
    return Pyramid(folder, content.dtype, plan_plane_levels(shape, side), leading, content.is_labels)


def _tiles(sections: Sequence[Section | None], saved: Saved, pyramid: Pyramid) -> Iterator[_Tile]:
    placements, layout = saved.alignment.placements, pyramid.levels[0]
    placed = {
        z: (section, placement.transform)
        for z, (section, placement) in enumerate(zip(sections, placements, strict=True))
        if section and placement.transform and placement.flag != "blank"
    }
    good = [z for z in placed if placements[z].flag != "unrelated"]
    number = 0
    for z, plane in enumerate(Box.of(layout.shape).split((1, *layout.shape[1:]))):
        after = bisect.bisect(good, z)
        planes = [z] if z in placed else [] if pyramid.is_labels else good[max(after - 1, 0) : after + 1]
        sources = [placed[each] for each in planes]
        share = (z - planes[0]) / (planes[1] - planes[0]) if planes[1:] else 0
        # What can only be decoded whole is decoded once, for all of its squares.
        is_whole = any(section.is_one_chunk for section, _ in sources)
        for box in [plane] if is_whole else plane.split(layout.shard):
            yield _Tile(number, box, sources, share)
            number += 1


def _write(pyramid: Pyramid, content: Content, tile: _Tile) -> tuple[bytes, bytes]:
    """Write a tile at every level. Return the stamp of its files, and its channels' windows."""
    warps = [_warper(*source, content) for source in tile.sources]
    windows = [ContrastLimits()] * len(content.channels)
    for shard in tile.box.split(pyramid.levels[0].shard) if warps else ():
        first, *second = (warp(shard) for warp in warps)
        for channel, pixels in enumerate(first):
            voxels = (blend(pixels, second[0][channel], tile.share) if second else pixels)[None]
            windows[channel] |= ContrastLimits.of(voxels)
            with shared_disk_errors(pyramid.folder):
                write_onward(pyramid, 0, (channel,) if pyramid.leading else (), shard, voxels)
    return _files_stamp(pyramid, tile.box), json.dumps(list(map(dataclasses.astuple, windows))).encode()


def _warper(section: Section, transform: Transform, content: Content) -> Callable[[Box], NDArray[Any]]:
    read = section.open()
    fill = None if content.is_labels else background(read, section.shape)

    def warp(box: Box) -> NDArray[Any]:
        return content.conform(resample(read, section.shape, transform, box, fill))

    return warp


def _files_stamp(pyramid: Pyramid, box: Box) -> bytes:
    """Digest the sizes of a tile's files, so that a tile which has lost one since is written again."""
    paths = [
        ome_writer.shard_path(pyramid, level, position, shard)
        for level, layout in enumerate(pyramid.levels)
        for position in np.ndindex(*dict(pyramid.leading).values())
        for shard in shrink_box(box, layout.factors).split(layout.shard)
    ]
    return hashlib.sha256(repr([path.exists() and path.stat().st_size for path in paths]).encode()).digest()


def _describe(
    pyramid: Pyramid, content: Content, spacing_um: Sequence[float | None], windows: list[ContrastLimits]
) -> None:
    placement = ome_writer.Placement(as_lengths(size or 1 for size in spacing_um), tuple(map(bool, spacing_um)))
    ome: dict[str, Any]
    if content.is_labels:
        ome = ome_writer.multiscales(pyramid, placement, "labels", "nearest") | {"image-label": {}}
    else:
        if content.is_colour:  # one range from zero, or the hues would change
            windows = [ContrastLimits(0, 0, *[max(window.most for window in windows[:3])] * 2)] * 3 + windows[3:]
        shown = omero(content.channels, windows, content.dtype)
        for index, channel in enumerate(shown["omero"]["channels"] if content.is_colour else ()):
            channel |= {"color": _PRIMARIES[index]} if index < len(_PRIMARIES) else {"active": False}
        ome = ome_writer.multiscales(pyramid, placement, "registered sections", "local mean") | shown
    ome_writer.write_group(pyramid.folder, ome)
