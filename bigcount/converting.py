"""Convert any source to an OME-Zarr image, series or plate."""

from __future__ import annotations

import glob
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from distributed import Client

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.pyramid import Frame, FrameGroup, write_coarser_levels, write_full_resolution
from bigcount.blockwise.run import WAIT_SECONDS, Runner
from bigcount.blockwise.staging import is_shared
from bigcount.errors import BigcountError
from bigcount.geometry import Lengths, PerAxis, as_lengths, per_axis
from bigcount.io.image import AxisSpacing, Index, Scene, StoredArray, to_micrometres
from bigcount.io.ome_zarr import (
    ContrastLimits,
    Placement,
    Pyramid,
    create_levels,
    multiscales,
    omero,
    plan_levels,
    write_group,
)
from bigcount.io.output import discard, local_path, replacing, require_new, require_outside
from bigcount.io.selection import NotAVolumeError, Selection, Source, choose_scenes, select_volumes, size_along
from bigcount.io.sources import open_source
from bigcount.io.volume import StoredVoxels, View, Volume
from bigcount.text import Bar, Progress, show

_IMAGES_SHOWN = 5
_WELL = re.compile(r"([A-Za-z]+|[0-9])([A-Za-z0-9]+)")
_FIELD = re.compile(r"[A-Za-z0-9]+")
#: What some file system, or zarr, does not take in a folder's name.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*]|(?<![^/])(?:[./ ]|__)|[./ ]$|[. ](?=/)')
_LONGEST_NAME = 200

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Conversion:
    """The OME-Zarr store that ``convert`` wrote."""

    path: Path  #: the store
    images: tuple[Path, ...]  #: ``path`` itself, or each image of the series or plate


@dataclass(frozen=True)
class FullImage:
    """One scene with all its chosen channels and time points."""

    first: Volume
    timepoints: int
    channels: tuple[str | None, ...]
    placement: Placement
    frame_groups: tuple[FrameGroup, ...]


@dataclass(frozen=True)
class Collection:
    """The layout of a store: one image, a series or a plate."""

    paths: Sequence[str]  #: of each image
    groups: dict[str, dict[str, Any] | None]  #: the OME metadata of every other group; the root comes last


def convert(
    source: Any,
    out: str | os.PathLike[str],
    *,
    spacing: PerAxis | None = None,
    channel: str | int | None = None,
    scenes: Sequence[str | int] | None = None,
    timepoints: Sequence[int] | None = None,
    box: Sequence[tuple[int | None, int | None]] | None = None,
    level: int | None = None,
    axes: str | None = None,
    workers: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    wait: float = WAIT_SECONDS,
    progress: Progress = False,
) -> Conversion:
    """Copy a source's voxels, spacing and channel names to chunked, multiscale OME-Zarr 0.5.

    Parameters
    ----------
    source
        Anything that ``count`` reads: a path, a URL, a ``Volume`` or an array.
    out
        The folder to make. It must not exist, and it appears only once it is whole.
    spacing
        The voxel size in µm, (z, y, x). By default, as much of it as the source states.
    channel, scenes, timepoints
        The one channel, and the scenes or wells and the time points, to keep. By default, all.
    box
        The start and stop to keep in z, y and x.
    level
        The level of a pyramid to start from.
    axes
        The source's axes, such as ``"czyx"``, where it names none or the wrong ones.
    workers, scheduler, client
        The number of threads, or else a dask cluster whose workers all reach the folder that will hold ``out``.
    wait
        How many seconds to wait for that cluster.
    progress
        True for a progress bar on standard error, or a function ``progress(step, done, total)``.

    Returns
    -------
    Conversion
        The paths of the store and of its images.

    Raises
    ------
    BigcountError
        If the source, an option or the disk cannot be used. Nothing is left behind then.

    Examples
    --------
    >>> import numpy as np, tempfile, zarr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     store = convert(np.ones((20, 100, 100), "uint8"), f"{folder}/a.ome.zarr", spacing=(2, 0.5, 0.5)).path
    ...     [zarr.open_group(store)[level].shape for level in "01"]
    [(20, 100, 100), (20, 50, 50)]
    """
    cluster = Cluster("cpu", workers, scheduler, client, wait)
    spacing_um = None if spacing is None else per_axis("--spacing", spacing)
    path, opened = local_path(out), open_source(source)
    require_outside(path, opened.path)
    require_new(path)
    images = gather_images(opened, Selection(channel, scenes, timepoints, box, level, axes), spacing_um)
    collection = arrange([image.first for image in images])
    _announce(images, path)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with cluster.start() as runner, replacing(path.absolute()) as partial:
            try:
                _write_store(runner, images, collection, partial, progress)
                require_new(path)
            except BaseException:
                discard(partial)
                raise
    except OSError as error:
        raise BigcountError(
            f"Cannot write {path} ({error.strerror or error}); make room for it, or choose another place."
        ) from error
    return Conversion(path, tuple(path / inner for inner in collection.paths))


def _write_store(
    runner: Runner, images: list[FullImage], collection: Collection, root: Path, progress: Progress
) -> None:
    root.mkdir()
    if not is_shared(runner, root):
        raise BigcountError(f"Not all workers can write to {root.parent}; choose an output on a disk that they share.")
    pyramids = {
        _plan_pyramid(image, root / inner): image for image, inner in zip(images, collection.paths, strict=True)
    }
    for pyramid in pyramids:
        create_levels(pyramid)
    frame_groups = [(pyramid, group) for pyramid, image in pyramids.items() for group in _with_content(image)]
    limits: dict[tuple[Path, int], ContrastLimits] = defaultdict(ContrastLimits)
    total = sum(len(group.frames) * math.prod(group.volume.shape) for _, group in frame_groups)
    with Bar(progress, "Converting", total, unit=" voxels", unit_scale=True) as bar:
        for done in write_full_resolution(runner, frame_groups, root / ".scratch"):
            bar.advance(done.share)
            for folder, channel, more in done.limits:
                limits[folder, channel] |= more
        write_coarser_levels(runner, frame_groups)

    # The groups come last, so that what a killed run leaves is no image to any reader.
    for pyramid, image in pyramids.items():
        name = image.first.scene or image.first.well or Path(image.first.source).name
        shown = omero(image.channels, [limits[pyramid.folder, c] for c in range(len(image.channels))], pyramid.dtype)
        write_group(pyramid.folder, multiscales(pyramid, image.placement, name, "local mean") | shown)
    for inner, ome in collection.groups.items():
        write_group(root / inner, ome)


def _plan_pyramid(image: FullImage, folder: Path) -> Pyramid:
    placement, sizes = image.placement, {"t": image.timepoints, "c": len(image.channels)}
    comparable = len(set(placement.in_um)) == 1
    levels = plan_levels(image.first.shape, placement.scale if comparable else (1.0, 1.0, 1.0))
    return Pyramid(folder, image.first.dtype, levels, tuple((axis, size) for axis, size in sizes.items() if size > 1))


def _with_content(image: FullImage) -> list[FrameGroup]:
    """Leave out what stores no chunk and reads as zeros, as it will in the output without being read."""
    corner = (slice(0, 1),) * 3
    kept = [g for g in image.frame_groups if not g.volume.is_blank() or any(g.volume.voxels[corner].tobytes())]
    if not kept:
        logger.warning("%s stores no chunks, so it is all zeros; check that it was copied whole.", image.first.name)
    return kept


def _announce(images: list[FullImage], out: Path) -> None:
    for image in images[:_IMAGES_SHOWN]:
        first, placement = image.first, image.placement
        steps = (f"{size:.4g}" if known else "?" for size, known in zip(placement.scale, placement.in_um, strict=True))
        logger.info("Image     %s", " ".join(filter(None, (first.source, first.well, first.scene))))
        logger.info("Volume    %s voxels (z, y, x) of %s", show(first.shape), first.dtype.name)
        logger.info("Spacing   %s", f"{' × '.join(steps)} µm" if any(placement.in_um) else "unknown")
        times = f", at {image.timepoints} time points" if image.timepoints > 1 else ""
        logger.info("Channels  %s%s", ", ".join(name or "one" for name in image.channels), times)
    if len(images) > _IMAGES_SHOWN:
        logger.info("and %d more images", len(images) - _IMAGES_SHOWN)
    for left in out.parent.glob(f".{glob.escape(out.name)}.*.partial*"):
        logger.warning("%s is from a conversion that was killed or still runs; once none runs, remove it.", left)


@dataclass(frozen=True)
class _JointView(View):
    """A view that reads several frames at once, as (frames, z, y, x)."""

    others: tuple[tuple[int, ...], ...]  #: ``fixed`` for each frame

    def index(self, part: tuple[slice, ...] = (slice(None),) * 3) -> Index:
        spans = zip(super().index(part), zip(*self.others, strict=True), strict=True)
        return tuple(slice(min(at), max(at) + 1) if len(set(at)) > 1 else own for own, at in spans)

    def read(self, array: Any, index: Index) -> Any:
        kept = [axis for axis, at in enumerate(index) if isinstance(at, slice)]
        held, view = array[index], View("".join(self.axes[axis] for axis in kept), (), self.box)
        places = (np.array(self.others) - np.min(self.others, axis=0))[:, kept].tolist()
        picks = [[slice(None) if a in "zyx" else at for a, at in zip(view.axes, p, strict=True)] for p in places]
        return np.stack([view.read(held, tuple(pick)) for pick in picks])


def gather_images(source: Source, selection: Selection, spacing_um: Lengths | None) -> list[FullImage]:
    """Open the chosen scenes. Unless they were asked for, those without depth are left out, as a count does."""
    images, flat = [], []
    for scene in choose_scenes(source, selection.scenes):
        try:
            images.append(_gather(source, scene, selection, spacing_um))
        except NotAVolumeError as error:
            flat.append(error)
    if flat and (selection.scenes is not None or not images):
        raise flat[0]
    for refusal in flat:
        logger.warning("Left out: %s", refusal)
    return images


def _gather(source: Source, scene: Scene, selection: Selection, spacing_um: Lengths | None) -> FullImage:
    image = source.open_scene(scene, selection.axes)
    asked = range(size_along(image, "c")) if selection.channel is None else [selection.channel]
    series = [select_volumes(source, scene, image, replace(selection, channel=c, axes=None)) for c in asked]
    first = series[0][0]
    level = image.levels[first.level]
    steps = level.steps if spacing_um is None else [None] * 3
    known = spacing_um or [to_micrometres(step) for step in steps]
    scale = as_lengths(length or _without_unit(step) for length, step in zip(known, steps, strict=True))
    volumes = {(t, c): volume for c, channel in enumerate(series) for t, volume in enumerate(channel)}
    return FullImage(
        first=first,
        timepoints=len(series[0]),
        channels=tuple(channel[0].channel for channel in series),
        placement=Placement(scale, tuple(map(bool, known)), first.origin),
        frame_groups=_group_frames(level.array, dict(sorted(volumes.items()))),
    )


def _without_unit(step: AxisSpacing) -> float:
    """Return a voxel size of unknown unit, or 1. Keeping it tells a reader that the spacing is partial."""
    return abs(step[0]) if step and step[0] and math.isfinite(step[0]) else 1.0


def _group_frames(array: Any, volumes: dict[Frame, Volume]) -> tuple[FrameGroup, ...]:
    if not isinstance(array, StoredArray):
        return tuple(FrameGroup((frame,), volume) for frame, volume in volumes.items())
    sharing = defaultdict(list)
    for frame, volume in volumes.items():
        sharing[tuple(np.floor_divide(volume.voxels.view.fixed, array.chunks))].append(frame)
    return tuple(
        FrameGroup(tuple(group), _join(array, [volumes[frame] for frame in group])) for group in sharing.values()
    )


def _join(array: StoredArray, volumes: Sequence[Volume]) -> Volume:
    first, view = volumes[0], volumes[0].voxels.view
    if len(volumes) == 1:
        return first
    joint = _JointView(view.axes, view.fixed, view.box, tuple(volume.voxels.view.fixed for volume in volumes))
    return replace(first, voxels=StoredVoxels(first.name, array, joint))


def arrange(volumes: Sequence[Volume]) -> Collection:
    """Lay out a store as a plate, a series or one image. Wells and scenes keep their names where folders can."""
    wells = [match for volume in volumes if (match := _WELL.fullmatch(volume.well or ""))]
    if len(wells) == len(volumes):
        return _plate([f"{well[1]}/{well[2]}" for well in wells], [volume.scene or "0" for volume in volumes])
    if len(volumes) == 1:
        return Collection([""], {})
    return _series([" ".join(filter(None, (volume.well, volume.scene))) or "0" for volume in volumes])


def _plate(wells: Sequence[str], scenes: Sequence[str]) -> Collection:
    named = all(map(_FIELD.fullmatch, scenes)) and _distinct([f"{w}/{s}" for w, s in zip(wells, scenes, strict=True)])
    fields: dict[str, list[str]] = defaultdict(list)
    paths = []
    for well, scene in zip(wells, scenes, strict=True):
        fields[well].append(scene if named else str(len(fields[well])))
        paths.append(f"{well}/{fields[well][-1]}")
    if not named:
        logger.warning("The fields of each well are numbered from 0, as a plate allows only letters and digits.")
    places = {well: well.split("/") for well in fields}
    rows, columns = (sorted(set(names), key=lambda n: (len(n), n)) for names in zip(*places.values(), strict=True))
    plate = {
        "rows": [{"name": row} for row in rows],
        "columns": [{"name": column} for column in columns],
        "wells": [
            {"path": well, "rowIndex": rows.index(row), "columnIndex": columns.index(column)}
            for well, (row, column) in places.items()
        ],
        "field_count": max(map(len, fields.values())),
    }
    groups = {well: {"well": {"images": [{"path": field} for field in held]}} for well, held in fields.items()}
    return Collection(paths, {**groups, **dict.fromkeys(rows), "": {"plate": plate}})


def _series(names: Sequence[str]) -> Collection:
    paths = [_UNSAFE.sub("_", name) for name in names]
    parents = {str(parent) for path in paths for parent in PurePosixPath(path).parents[:-1]}
    too_long = max(len(path.encode()) for path in paths) > _LONGEST_NAME
    if too_long or not _distinct([*paths, *parents, "OME"]) or any("zarr.json" in path for path in paths):
        paths, parents = [str(index) for index in range(len(names))], set()
    for name, path in zip(names, paths, strict=True):
        if name != path:
            logger.warning("Scene %r becomes %r, which a folder can be called.", name, path)
    return Collection(paths, {**dict.fromkeys(parents), "OME": {"series": paths}, "": {"bioformats2raw.layout": 3}})


def _distinct(paths: Sequence[str]) -> bool:
    """Tell whether paths differ even on a file system that ignores case."""
    return len({path.casefold() for path in paths}) == len(paths)
