"""Plain zarr arrays, and OME-Zarr 0.4 and 0.5: images, plates and the series of bioformats2raw."""

import functools
import itertools
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr

from bigcount.errors import BigcountError
from bigcount.io.image import Image, Level, Scene, assumed_axes, axis_letter, element_steps
from bigcount.io.remote import file_system, refusal
from bigcount.io.zarr_array import ZarrArray
from bigcount.io.zarr_stores import METADATA_FILES, CheckedStore, Folder, Place, Remote, Zip

_AXIS_OF_TYPE = {"channel": "c", "time": "t"}


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in METADATA_FILES)


def read_zarr(path: Path) -> list[Scene]:
    # It may be one level of an OME-Zarr image, whose axes and spacing are in a group above.
    place = path.resolve()
    root = [place, *itertools.takewhile(is_zarr, place.parents)][-1]
    return read_node(str(path), Folder(root), "/".join(place.relative_to(root).parts))


def zipped_root(path: Path) -> str | None:
    """Return where in a zip file its zarr hierarchy starts, or None if it has none."""
    with zipfile.ZipFile(path) as archive:
        folders = [name.rpartition("/")[0] for name in archive.namelist() if name.rpartition("/")[2] in METADATA_FILES]
    root = min(folders, key=len, default="")
    if root and not all(f"{folder}/".startswith(f"{root}/") for folder in folders):
        raise BigcountError(f"{path} holds several zarr stores; unzip it.")
    return root if folders else None


def read_zipped(path: Path) -> list[Scene]:
    if (root := zipped_root(path)) is None:
        raise BigcountError(f"{path} is a zip file that holds no zarr array or OME-Zarr image; unzip it.")
    return read_node(str(path), Zip(path.resolve()), root)


def read_url(url: str) -> list[Scene]:
    file_system(url)  # refuses a URL with credentials before any message can quote it
    parent, _, last = url.rstrip("/").rpartition("/")
    try:
        if isinstance(_open(Remote(url), ""), zarr.Array) and not parent.endswith("/"):
            return read_node(url, Remote(parent), last)  # it may be a level, as above
        return read_node(url, Remote(url), "")
    except OSError as error:
        raise refusal(url, error) from None


def read_node(name: str, place: Place, key: str) -> list[Scene]:
    node = _open(place, key)
    if isinstance(node, zarr.Array):
        return [Scene.of(_as_level(name, place, key) or _read_plain(place, node))]
    ome = _ome(node)

    def scene(path: str, label: str, well: str | None = None) -> Scene:
        return Scene(lambda: _read_ome(name, place, _open(place, f"{key}/{path}")), label, well)

    def well_scenes(path: str) -> list[Scene]:
        well = path.replace("/", "")
        try:
            images = _ome(node[path])["well"]["images"]
        except (KeyError, ValueError):
            return [Scene(functools.partial(_refuse_well, name, well), well=well)]
        return [scene(f"{path}/{image['path']}", image["path"], well) for image in images]

    if "plate" in ome:
        return [found for well in ome["plate"]["wells"] for found in well_scenes(well["path"])]
    if "well" in ome:
        return [scene(image["path"], image["path"]) for image in ome["well"]["images"]]
    if ome.get("multiscales"):
        return [Scene.of(_read_ome(name, place, node))]
    if "bioformats2raw.layout" in ome:
        listed = _ome(node["OME"]).get("series") if "OME" in node else None
        series = listed or itertools.takewhile(node.__contains__, map(str, itertools.count()))
        return [scene(path, path) for path in series]
    members = sorted(member for member in node if member != "OME")
    if len(members) != 1:
        inside = f"add one of {', '.join(members[:10])} to the path" if members else "give one that holds a volume"
        raise BigcountError(f"{name} is a zarr group, not one image; {inside}.")
    return read_node(f"{name}/{members[0]}", place, f"{key}/{members[0]}".lstrip("/"))


def _open(place: Place, key: str) -> Any:
    store = CheckedStore(place.store())
    try:
        return zarr.open_array(store, path=key, mode="r")
    except (zarr.errors.NodeNotFoundError, zarr.errors.NodeTypeValidationError):
        # Consolidated metadata may be older than the arrays.
        return zarr.open_group(store, path=key, mode="r", use_consolidated=False)


def _refuse_well(name: str, well: str) -> Image:
    raise BigcountError(f"{name} lists well {well}, which is missing or damaged; copy or export the plate again.")


def _as_level(name: str, place: Place, key: str) -> Image | None:
    """Return the OME-Zarr image of which an array is a level, if there is one."""
    for parent in PurePosixPath(key).parents:
        try:
            group = _open(place, "/".join(parent.parts))
        except (FileNotFoundError, PermissionError, ValueError):
            break
        paths = [level["path"] for level in (_ome(group).get("multiscales") or [{}])[0].get("datasets", ())]
        if (path := str(PurePosixPath(key).relative_to(parent))) in paths:
            return _read_ome(name, place, group, paths.index(path))
    return None


def _read_plain(place: Place, array: zarr.Array[Any]) -> Image:
    attributes: Any = array.attrs
    stated = getattr(array.metadata, "dimension_names", None)
    axes = "".join(map(_axis, stated or attributes.get("_ARRAY_DIMENSIONS") or attributes.get("axes") or ()))
    named = len(axes) == array.ndim and axes.strip("?")
    level = Level(ZarrArray.of(place, array), element_steps(attributes))
    return Image([level], axes if named else assumed_axes(array.shape, level.steps))


def _axis(stated: Any) -> str:
    """Return the letter of an axis that is given by its name, or as OME-Zarr describes one."""
    if isinstance(stated, dict):
        return _AXIS_OF_TYPE.get(stated.get("type", "")) or axis_letter(stated.get("name"))
    return axis_letter(stated)


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _read_ome(name: str, place: Place, group: zarr.Group, level: int = 0) -> Image:
    multiscale = _ome(group)["multiscales"][0]
    datasets = multiscale["datasets"]
    # Stores are often copied without their coarser levels.
    found: list[Any] = [group[dataset["path"]] for dataset in datasets[: level + 1]]
    found += itertools.takewhile(lambda a: a is not None, (group.get(d["path"]) for d in datasets[level + 1 :]))
    arrays = [array for array in found if isinstance(array, zarr.Array)]
    if len(arrays) < len(found) or "coordinateSystems" in multiscale:
        raise BigcountError(f"{name} is not OME-Zarr 0.4 or 0.5; convert it to one of those.")
    described = [{"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx"[-arrays[0].ndim :])]
    axes = "".join(map(_axis, described))

    levels = []
    for array, dataset in zip(arrays, datasets, strict=False):
        scale = np.ones(array.ndim)
        for holder in (dataset, multiscale):
            for transform in holder.get("coordinateTransformations") or ():
                scale *= transform.get("scale", 1)
        steps = {axis: (float(size), a.get("unit")) for axis, size, a in zip(axes, scale, described, strict=True)}
        levels.append(Level(ZarrArray.of(place, array), tuple(map(steps.get, "zyx"))))
    channels = (_ome(group).get("omero") or {}).get("channels", ())
    return Image(levels, axes, [str(channel.get("label") or "") for channel in channels], level)
