"""Plain zarr arrays, and OME-Zarr images of versions 0.4 and 0.5 at full resolution."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

from bigcount.errors import BigcountError
from bigcount.io.volume import Image

_AXIS_OF_TYPE = {"channel": "c", "time": "t"}
_AXIS_OF_NAME = {"z": "z", "y": "y", "x": "x", "c": "c", "channel": "c", "t": "t", "time": "t"}


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def read_zarr(path: Path) -> Image:
    node = zarr.open(path.absolute(), mode="r")
    if isinstance(node, zarr.Array) and is_zarr(parent := path.absolute().parent):
        # One level of an OME-Zarr image: its axes and spacing are in the group above.
        group = zarr.open_group(parent, mode="r")
        if any(level["path"] == path.name for level in _multiscale(group).get("datasets", ())):
            return _read_ome(str(path), group, path.name)
    return describe_zarr(str(path), node)


def describe_zarr(name: str, node: zarr.Array[Any] | zarr.Group) -> Image:
    if isinstance(node, zarr.Array):
        stated: Any = getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS")
        axes = "".join(_AXIS_OF_NAME.get(str(axis).lower(), "?") for axis in stated or ())
        return Image(name, node, axes if axes.strip("?") else assumed_axes(node.ndim), node.chunks)
    if multiscale := _multiscale(node):
        return _read_ome(name, node, multiscale["datasets"][0]["path"])
    members = sorted(key for key in node if key != "OME")
    if len(members) != 1:
        inside = f"add one of {', '.join(members[:10])} to the path" if members else "give one that holds a volume"
        raise BigcountError(f"{name} is a zarr group, not one image; {inside}.")
    return describe_zarr(f"{name}/{members[0]}", node[members[0]])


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
    axes = "".join(_AXIS_OF_TYPE.get(a.get("type", "")) or _AXIS_OF_NAME.get(a["name"].lower(), "?") for a in described)

    level = next(level for level in multiscale["datasets"] if level["path"] == level_path)
    scale = np.ones(array.ndim)
    for holder in (level, multiscale):
        for transform in holder.get("coordinateTransformations") or ():
            scale *= transform.get("scale", 1)
    steps = {axis: (float(size), a.get("unit")) for axis, size, a in zip(axes, scale, described, strict=True)}
    channels = (_ome(group).get("omero") or {}).get("channels", ())
    names = [str(channel.get("label") or index) for index, channel in enumerate(channels)]
    return Image(name, array, axes, array.chunks, tuple(map(steps.get, "zyx")), names)
