"""Open whatever the user gave as volumes, or only describe it."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis, Shape
from bigcount.io.folders import find_sources, read_path
from bigcount.io.image import (
    AxisSpacing,
    ForeignArray,
    Image,
    Level,
    Scene,
    assumed_axes,
    axis_letter,
    plain_image,
    to_micrometres,
)
from bigcount.io.readers.zarr import read_node, read_url
from bigcount.io.readers.zarr_stores import Folder, Zip, location_of
from bigcount.io.remote import is_url, without_credentials
from bigcount.io.selection import (
    NotAVolumeError,
    Selection,
    Source,
    channel_names,
    choose_scenes,
    name_scenes,
    require_volume,
    select_volumes,
    size_along,
    spatial_shape,
)
from bigcount.io.volume import Volume, read_errors

_PLAUSIBLE_UM = (0.005, 1000)  # steps of coordinates without a unit that can only be µm
_EVEN = 0.01  # the share by which steps of coordinates may differ

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Failure:
    """Why a source, or a scene or time point of it, gives no volume. It has the fields that name a ``Volume``."""

    error: BigcountError
    listed_as: str
    well: str | None = None
    scene: str | None = None
    timepoint: int | None = None


def open_volume(
    source: Any,
    channel: str | int | None = None,
    *,
    scene: str | int | None = None,
    timepoint: int | None = None,
    box: Sequence[tuple[int | None, int | None]] | None = None,
    level: int | None = None,
    axes: str | None = None,
    spacing: PerAxis | None = None,
) -> Volume:
    """Open one channel of one 3D image, without reading its voxels.

    Parameters
    ----------
    source
        The path or URL of an image, or any array with a shape, a dtype and slicing.
    channel
        The name or index of a channel, where there are several and none is named for a nuclear stain.
    scene, timepoint
        A scene or well, by name or index, and a time point from 0, where there are several.
    box
        Start and stop along z, y and x of the part to open, in voxels.
    level
        Of a pyramid. By default, the full resolution.
    axes
        Such as ``"czyx"``, where the source names none or the wrong ones.
    spacing
        The voxel size in µm, (z, y, x), in place of the file's.

    Raises
    ------
    BigcountError
        If the source cannot be read, or the keywords do not choose exactly one volume.

    Examples
    --------
    >>> volume = open_volume(np.zeros((2, 8, 16, 16), "uint8"), 1, axes="czyx", spacing=(2, 0.5, 0.5))
    >>> volume.shape, volume.spacing_um, volume[3, :4].shape
    ((8, 16, 16), (2.0, 0.5, 0.5), (4, 16))
    """
    scenes, timepoints = (None if one is None else [one] for one in (scene, timepoint))
    selection = Selection(channel, scenes, timepoints, box, level, axes)  # type: ignore[arg-type]
    try:
        first, *others = volumes = open_volumes(source, selection)
    except BigcountError as error:
        if scenes or timepoints:  # the keywords are in the singular here
            error.args = (error.args[0].replace(" --scene ", " scene= ").replace(" --time ", " timepoint= "),)
        raise
    if others:
        counts = {
            ("scenes", "scene="): len({(volume.well, volume.scene) for volume in volumes}),
            ("time points", "timepoint="): len({volume.timepoint or 0 for volume in volumes}),
        }
        several = {words: count for words, count in counts.items() if count > 1}
        raise BigcountError(
            f"{first.source} has {' and '.join(f'{count} {kind}' for (kind, _), count in several.items())}, but one "
            f"volume is needed; save one with `bigcount convert`, or in Python choose it with "
            f"{' and '.join(keyword for _, keyword in several)} of bigcount.open_volume."
        )
    return first if spacing is None else first.with_spacing(spacing)


def open_volumes(source: Any, selection: Selection | None = None) -> list[Volume]:
    """Open every chosen scene and time point of a source, and refuse it if any cannot be opened."""
    return list(map(require_opened, try_volumes(source, selection)))


def require_opened(found: Volume | Failure) -> Volume:
    """Return a volume, or raise the error of a failure."""
    if isinstance(found, Failure):
        raise found.error
    return found


def try_volumes(source: Any, selection: Selection | None = None) -> list[Volume | Failure]:
    """Open every chosen scene and time point of a source. A scene that cannot be opened gives a ``Failure``."""
    selection = selection or Selection()
    if isinstance(source, Volume):
        if chosen := [name for name, value in vars(selection).items() if value is not None]:
            raise BigcountError(f"A Volume is opened already, so {chosen[0]}= cannot apply; choose as you open it.")
        return [source]
    opened = open_source(source)
    found: list[Volume | Failure] = []
    for scene in choose_scenes(opened, selection.scenes):
        try:
            found += select_volumes(opened, scene, opened.open_scene(scene), selection)
        except BigcountError as error:
            found.append(Failure(error, opened.name, scene.well, scene.name))
    # Microscopes keep snapshots and overviews beside the stacks.
    flat = [each for each in found if isinstance(each, Failure) and isinstance(each.error, NotAVolumeError)]
    if selection.scenes is not None or len(flat) == len(found):
        return found
    for each in flat:
        logger.warning("Passed over: %s", each.error)
    return [each for each in found if not (isinstance(each, Failure) and each in flat)]


def open_source(source: Any) -> Source:
    """Open a path, a URL, an array or a ``Volume`` as far as needed to list its scenes."""
    path: Path | None = None
    if isinstance(source, Volume):
        steps = tuple((size, "um") if size else None for size in source.spacing_um or (None,) * 3)
        image = Image([Level(ForeignArray(source.voxels, source.shape, source.dtype, source.chunks), steps)], "zyx")
        name, path, scenes = source.name, source.path, [Scene.of(replace(image, channels=[source.channel or ""]))]
    elif isinstance(source, zarr.Array | zarr.Group):
        place, root = location_of(source.store)
        name = f"{root}/{source.path}".rstrip("/")
        if isinstance(place, Folder):
            return open_source(name)
        with read_errors(name):
            path, scenes = place.path if isinstance(place, Zip) else None, read_node(name, place, source.path)
    elif is_url(source) and not source.startswith("file://"):
        with read_errors(name := without_credentials(source)):
            scenes = read_url(source)
    elif isinstance(source, str | os.PathLike):
        with read_errors(name := os.fspath(source)):
            given = Path(name.removeprefix("file://"))
            scenes, path = read_path(given), given.resolve()
    else:
        name, scenes = "The array", [Scene.of(read_array(source))]
    if not scenes:
        raise BigcountError(f"{name} holds no image; give one that holds a volume.")
    return Source(name, path, name_scenes(scenes))


@dataclass(frozen=True)
class Description:
    """One image of a source, as ``describe`` finds it: its shape, voxel size, channels and time points."""

    name: str
    shape: Shape  #: z, y, x, in voxels
    dtype: str
    spacing_um: tuple[float | None, ...]  #: z, y, x; None on an axis where it is unknown
    channels: tuple[str, ...]  #: one that has no name goes by its index
    timepoints: int
    label: str  #: what selects it among several
    well: str | None
    scene: str | None
    axes: tuple[tuple[str, int], ...]  #: the letter and size of each axis that is longer than one, as stored
    levels: tuple[Shape, ...]
    problem: str | None  #: why it cannot be counted as it is

    def to_json(self) -> dict[str, Any]:
        """Return the name, shape, dtype, spacing, channels and time points as plain values."""
        fields = {key: getattr(self, key) for key in ("name", "shape", "dtype", "spacing_um", "channels", "timepoints")}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}


def describe(source: Any, *, axes: str | None = None) -> list[Description]:
    """Describe each image in a file, a folder, a URL or an array, without reading its voxels.

    Parameters
    ----------
    source, axes
        As for ``open_volume``. Of a folder's images, those that cannot be read are passed over with a warning.

    Examples
    --------
    >>> describe(np.zeros((2, 8, 16, 16)), axes="tzyx")[0].timepoints
    2
    """
    found = find_sources([source]) if isinstance(source, str | os.PathLike) else []
    described: list[Description] = []
    errors: list[BigcountError] = []
    for each in found if found[1:] else [source]:
        with _noting(errors):
            for scene in (opened := open_source(each)).scenes:
                with _noting(errors):
                    described.append(_describe(opened, scene, axes))
    if not described:
        raise errors[0]
    for passed in errors:
        logger.warning("Passed over: %s", passed)
    return described


@contextlib.contextmanager
def _noting(errors: list[BigcountError]) -> Iterator[None]:
    try:
        yield
    except BigcountError as error:
        errors.append(error)


def _describe(source: Source, scene: Scene, axes: str | None) -> Description:
    image = source.open_scene(scene, axes)
    level, problem = image.levels[image.level], None
    try:
        require_volume("It", image, image.level)
    except BigcountError as error:
        problem = str(error)
    return Description(
        name=source.title(scene),
        shape=spatial_shape(image, image.level),
        dtype=np.dtype(level.array.dtype).name,
        spacing_um=tuple(map(to_micrometres, level.steps)),
        channels=tuple(channel_names(image)),
        timepoints=size_along(image, "t"),
        label=scene.label,
        well=scene.well,
        scene=scene.name,
        axes=tuple((axis, int(size)) for axis, size in zip(image.axes, level.array.shape, strict=True) if size != 1),
        levels=tuple(spatial_shape(image, each) for each in range(len(image.levels))),
        problem=problem,
    )


def read_array(source: Any) -> Image:
    """Return an array as an image. Of xarray's, the names of the dimensions and their coordinates are read."""
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise BigcountError(
            f"Cannot count a {type(source).__name__}; give a path, or an array with a shape, a dtype and slicing."
        )
    if not isinstance(getattr(source, "dims", None), tuple):  # h5py's are something else
        return plain_image(_lazy(source), getattr(source, "attrs", {}))
    # Unless dask holds it, asking for xarray's data would read all of it from its file.
    array = _lazy(source.data if getattr(source, "chunks", None) else getattr(source, "variable", source))
    axes = "".join(map(axis_letter, source.dims))
    axes = axes if axes.strip("?") else assumed_axes(array.shape)
    coordinates = getattr(source, "coords", {})
    along = {axis: coordinates[name] for axis, name in zip(axes, source.dims, strict=True) if name in coordinates}
    steps = tuple(_step(along[axis]) if axis in along else None for axis in "zyx")
    return Image([Level(array, steps)], axes, list(map(str, along["c"].values)) if "c" in along else ())


def _lazy(source: Any) -> Any:
    """Return a NumPy or dask array, or wrap any other, of which one voxel is read to learn its NumPy dtype."""
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.float32), np.nan)
    if np.isnan(np.array(source.shape, float)).any():
        raise BigcountError("The array's size is unknown; if it is dask's, call its compute_chunk_sizes() first.")
    # Whoever holds a dask array has imported dask, which `bigcount info` should not wait for.
    if isinstance(source, np.ndarray | getattr(sys.modules.get("dask.array"), "Array", np.ndarray)):
        return source
    shape, chunks = tuple(map(int, source.shape)), getattr(source, "chunks", None)
    with read_errors(f"the {type(source).__name__}"):
        dtype = np.asarray(source[(slice(0, 1),) * len(shape)]).dtype
    is_grid = isinstance(chunks, tuple) and all(isinstance(side, int) for side in chunks)
    return ForeignArray(source, shape, dtype, chunks if chunks and is_grid else (1,) * len(shape))


def _step(coordinate: Any) -> AxisSpacing:
    """Return the step of a coordinate, without a unit where it is uneven or only numbers the voxels."""
    if coordinate.dtype.kind not in "iuf" or coordinate.size < 2:
        return None
    steps = np.diff(coordinate.values.astype(float))
    step, stated = float(f"{abs(steps.mean()):.6g}"), coordinate.attrs.get("units") or coordinate.attrs.get("unit")
    unit = re.sub(r"(?<=meter|metre)s$", "", str(stated or ""))
    if not unit and _PLAUSIBLE_UM[0] < step < _PLAUSIBLE_UM[1] and (step != 1 or coordinate.dtype.kind == "f"):
        unit = "um"
    return step, unit if unit and np.ptp(steps) <= _EVEN * step else None
