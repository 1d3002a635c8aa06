"""Plain zarr arrays, and OME-Zarr images of versions 0.4 and 0.5 at full resolution."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from bigcount.errors import BigcountError
from bigcount.io.volume import Image

_AXIS_OF_TYPE = {"channel": "c", "time": "t"}
_AXIS_OF_NAME = {
    **dict.fromkeys(["z", "plane", "planes", "slice", "slices", "depth"], "z"),
    **dict.fromkeys(["y", "row", "rows", "height"], "y"),
    **dict.fromkeys(["x", "col", "cols", "column", "columns", "width"], "x"),
    **dict.fromkeys(["c", "ch", "channel", "channels"], "c"),
    **dict.fromkeys(["t", "time", "timepoint", "frame", "frames"], "t"),
}


def is_zarr(path: Path) -> bool:
    return _metadata_file(path) is not None


def _metadata_file(path: Path) -> Path | None:
    return next((path / name for name in ("zarr.json", ".zarray", ".zgroup") if (path / name).is_file()), None)


def read_zarr(path: Path) -> Image:
    place = path.resolve()
    # It may be one level of an OME-Zarr image, whose axes and spacing are in a group above.
    for folder in itertools.takewhile(is_zarr, place.parents):
        group, level = zarr.open(folder, mode="r"), place.relative_to(folder).as_posix()
        if isinstance(group, zarr.Group) and any(d["path"] == level for d in _multiscale(group).get("datasets", ())):
            image = _read_ome(str(path), group, level)
            break
    else:
        image = describe_zarr(str(path), zarr.open(place, mode="r"))
    metadata = _metadata_file(local_path(image.array) or place)
    return replace(image, paths=(place, metadata or place))


def local_path(node: zarr.Array[Any] | zarr.Group) -> Path | None:
    return node.store.root / node.path if isinstance(node.store, LocalStore) else None


def describe_zarr(name: str, node: zarr.Array[Any] | zarr.Group) -> Image:
    if isinstance(node, zarr.Array):
        attributes: Any = node.attrs
        stated = getattr(node.metadata, "dimension_names", None)
        axes = "".join(map(_axis, stated or attributes.get("_ARRAY_DIMENSIONS") or attributes.get("axes") or ()))
        named = len(axes) == node.ndim and axes.strip("?")
        return Image(name, node, axes if named else assumed_axes(node.ndim), node.chunks)
    if multiscale := _multiscale(node):
        return _read_ome(name, node, multiscale["datasets"][0]["path"])
    members = sorted(key for key in node if key != "OME")
    if len(members) != 1:
        inside = f"add one of {', '.join(members[:10])} to the path" if members else "give one that holds a volume"
        raise BigcountError(f"{name} is a zarr group, not one image; {inside}.")
    return describe_zarr(f"{name}/{members[0]}", node[members[0]])


def _axis(stated: Any) -> str:
    """Return the letter of an axis that is given by its name, or as OME-Zarr describes one."""
    if isinstance(stated, dict):
        return _AXIS_OF_TYPE.get(stated.get("type", "")) or _axis(stated.get("name"))
    return _AXIS_OF_NAME.get(str(stated).lower(), "?")


def assumed_axes(ndim: int) -> str:
    """Return the axes of an array that names none: the last three are z, y, x, and others are unknown."""
    return ("?" * ndim + "zyx")[3:]


def _ome(group: zarr.Group) -> Any:
    return group.attrs.get("ome", group.attrs)


def _multiscale(group: zarr.Group) -> Any:
    return (_ome(group).get("multiscales") or [{}])[0]


def _read_ome(name: str, group: zarr.Group, level_path: str) -> Image:
    multiscale = _multiscale(group)
    array = group[level_path]
    if not isinstance(array, zarr.Array) or "coordinateSystems" in multiscale:
        raise BigcountError(f"{name} is not OME-Zarr 0.4 or 0.5; convert it to one of those.")
    described = [{"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx"[-array.ndim :])]
    axes = "".join(map(_axis, described))

    level = next(level for level in multiscale["datasets"] if level["path"] == level_path)
    scale = np.ones(array.ndim)
    for holder in (level, multiscale):
        for transform in holder.get("coordinateTransformations") or ():
            scale *= transform.get("scale", 1)
    steps = {axis: (float(size), a.get("unit")) for axis, size, a in zip(axes, scale, described, strict=True)}
    channels = (_ome(group).get("omero") or {}).get("channels", ())
    names = [str(channel.get("label") or index) for index, channel in enumerate(channels)]
    return Image(name, array, axes, array.chunks, tuple(map(steps.get, "zyx")), names)
