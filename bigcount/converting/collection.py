"""Where images go in a store: at its root, in the wells of a plate, or in a bioformats2raw series."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from bigcount.io.volume import Volume

_WELL = re.compile(r"([A-Za-z]+|[0-9])([A-Za-z0-9]+)")
_FIELD = re.compile(r"[A-Za-z0-9]+")
#: What some file system, or zarr, does not take in a folder's name.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*]|(?<![^/])(?:[./ ]|__)|[./ ]$|[. ](?=/)')
_LONGEST_NAME = 200
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Collection:
    paths: Sequence[str]  #: of each image
    groups: dict[str, dict[str, Any] | None]  #: the OME metadata of every other group; the root comes last


def arrange(volumes: Sequence[Volume]) -> Collection:
    """Place images so that their wells and scenes keep their names, as far as folders can bear them."""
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
    """Many file systems ignore case."""
    return len({path.casefold() for path in paths}) == len(paths)
