"""Open whatever the user gave as volumes."""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from bigcount.errors import BigcountError
from bigcount.io.folders import find_sources, read_path
from bigcount.io.image import Image, Level, Scene, assumed_axes
from bigcount.io.remote import is_url, without_credentials
from bigcount.io.selection import NotAVolumeError, Selection, Source, choose_scenes, name_scenes, select_volumes
from bigcount.io.volume import Volume, refusing_damage
from bigcount.io.zarr_reader import read_node, read_url
from bigcount.io.zarr_stores import Folder, Zip, place_of

__all__ = ["Refused", "Selection", "find_sources", "open_source", "open_volume", "open_volumes", "try_volumes"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Refused:
    """A scene that gives no volume."""

    well: str | None
    scene: str | None
    error: BigcountError


def open_volume(source: Any, channel: str | int | None = None) -> Volume:
    """Open a source that holds exactly one volume."""
    first, *others = volumes = open_volumes(source, Selection(channel))
    if others:
        counts = {
            ("scenes", "--scene"): len({(volume.well, volume.scene) for volume in volumes}),
            ("time points", "--time"): len({volume.timepoint or 0 for volume in volumes}),
        }
        several = {words: count for words, count in counts.items() if count > 1}
        raise BigcountError(
            f"{first.source} has {' and '.join(f'{count} {kind}' for (kind, _), count in several.items())}, but one "
            f"volume is needed; save one with `bigcount convert` and {' and '.join(o for _, o in several)}."
        )
    return first


def open_volumes(source: Any, selection: Selection | None = None) -> list[Volume]:
    """Open every scene and time point of a path, a URL, or a NumPy, zarr or dask array, without reading voxels."""
    volumes = []
    for found in try_volumes(source, selection):
        if isinstance(found, Refused):
            raise found.error
        volumes.append(found)
    return volumes


def try_volumes(source: Any, selection: Selection | None = None) -> list[Volume | Refused]:
    """Do as ``open_volumes``, but return the refusal of a single scene in its place, so that the rest can go on."""
    opened, selection = open_source(source), selection or Selection()
    found: list[Volume | Refused] = []
    for scene in choose_scenes(opened, selection.scenes):
        try:
            with refusing_damage(opened.title(scene)):
                image = scene.open()
            found += select_volumes(opened, scene, image, selection)
        except BigcountError as error:
            found.append(Refused(scene.well, scene.name, error))
    # Microscopes keep snapshots and overviews beside the stacks.
    flat = [each for each in found if isinstance(each, Refused) and isinstance(each.error, NotAVolumeError)]
    if selection.scenes is not None or len(flat) == len(found):
        return found
    for each in flat:
        logger.warning("Passed over: %s", each.error)
    return [each for each in found if not (isinstance(each, Refused) and each in flat)]


def open_source(source: Any) -> Source:
    """Find a source's scenes."""
    path: Path | None = None
    if isinstance(source, zarr.Array | zarr.Group):
        place, root = place_of(source.store)
        name = f"{root}/{source.path}".rstrip("/")
        if isinstance(place, Folder):
            return open_source(name)
        with refusing_damage(name):
            path, scenes = place.path if isinstance(place, Zip) else None, read_node(name, place, source.path)
    elif is_url(source) and not source.startswith("file://"):
        with refusing_damage(name := without_credentials(source)):
            scenes = read_url(source)
    elif isinstance(source, str | os.PathLike):
        with refusing_damage(name := os.fspath(source)):
            given = Path(name.removeprefix("file://"))
            scenes, path = read_path(given), given.resolve()
    else:
        array = _as_array(source)
        name, scenes = "The array", [Scene.of(Image([Level(array)], assumed_axes(array.shape)))]
    if not scenes:
        raise BigcountError(f"{name} holds no image; give one that holds a volume.")
    return Source(name, path, name_scenes(scenes))


def _as_array(source: Any) -> Any:
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.float32), np.nan)
    # Whoever holds a dask array has imported dask, which `bigcount info` should not wait for.
    if not isinstance(source, np.ndarray | getattr(sys.modules.get("dask.array"), "Array", np.ndarray)):
        raise BigcountError(f"Cannot count a {type(source).__name__}; give a path, or a NumPy, zarr or dask array.")
    if np.isnan(source.shape).any():
        raise BigcountError("The dask array's size is unknown; call its compute_chunk_sizes() first.")
    return source
