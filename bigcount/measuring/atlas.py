"""Open an atlas or a mask with the names of its regions, and check that it covers the image."""

from __future__ import annotations

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_shape, runs_along_x
from bigcount.io.image import Image, Level
from bigcount.io.selection import Selection, select_volumes, size_along, spatial_shape
from bigcount.io.sources import open_source
from bigcount.io.tables import is_statistic, read_sheet
from bigcount.io.volume import Volume, read_errors
from bigcount.text import show

Sizes = Sequence[int]
Names = str | os.PathLike[str] | Mapping[int, str]
_Entry = tuple[str, object, object]  # where it stands, its id and its name

MAX_REGIONS = 2**16 - 1
_SAMPLE = (32, 512, 512)
_JUDGED_VOXELS = 1000  # fewer do not show whether they are labels
_REMEDY = "give --regions a label volume or a mask, and not an intensity image"
_ROUNDING = 0.01  # of a stated voxel size
_RESAMPLED = 1.5  # sizes that differ by less are more likely cropped than resampled
# Headings without their spaces and marks, the surest first. "label" and "region" serve for whichever is missing.
_IDS = ("annotationvalue", "id", "regionid", "labelid", "structureid", "value", "label", "region", "index")
_NAMES = ("name", "regionname", "labelname", "structurename", "region", "structure", "label", "acronym")
# Digits, perhaps in thousands and with a fraction of zeros. "1.000" could be either, so it does not match.
_WHOLE = re.compile(r"(?!\d{1,3}[.,]000$)(\d{1,20}|\d{1,3}([.,\s'])\d{3}(?:\2\d{3}){0,5})(?:[.,]0+)?")
logger = logging.getLogger("bigcount")


def open_atlas(given: Any) -> tuple[Volume, bool]:
    """Open a volume of region ids, and tell whether it is flat: one plane that stands for all."""
    if not isinstance(given, str) and not any(hasattr(given, name) for name in ("__fspath__", "shape", "store")):
        raise BigcountError(f"regions is a {type(given).__name__}; give a path, or a NumPy, zarr or dask array.")
    if isinstance(given, Volume) and given.shape != given.levels[given.level]:
        raise BigcountError(f"{given.name} was opened with a box; give --regions the labels of the whole image.")
    source = open_source(given)
    if source.path is None and not isinstance(given, str):
        source = replace(source, name="The array of regions")
    scene = source.scenes[0]
    with read_errors(source.name):
        image = scene.open()
        sizes = {"images": len(source.scenes), "channels or colours": size_along(image, "c")}
        sizes |= {"time points": size_along(image, "t"), "volumes on an unnamed axis": size_along(image, "?")}
        if several := [f"{size} {kind}" for kind, size in sizes.items() if size > 1]:
            raise BigcountError(f"{source.name} has {several[0]}; give --regions one volume of ids, as z, y, x.")
        depth, *field = spatial_shape(image, image.level)
        if flat := depth == 1 and min(field) > 1:
            image = _as_stack(image)
        (labels,) = select_volumes(source, scene, image, Selection())
    # Most wrong files show in a sample, and then nothing is counted in vain.
    start = np.maximum(np.subtract(labels.shape, _SAMPLE) // 2, 0)
    middle = Box(as_shape(start), as_shape(start + _SAMPLE)).intersect(Box.of(labels.shape))
    runs = find_runs(labels.name, np.asarray(labels.voxels[middle.slices])[: 1 if flat else None])
    require_labels(labels.name, int(np.count_nonzero(runs.ids)), runs.run_totals())
    return labels, flat


def _as_stack(image: Image) -> Image:
    """Show a plane twice, which is the least that makes a volume, without a second copy."""
    level = image.levels[image.level]
    sizes = zip(image.axes, level.array.shape, strict=True)
    plane = np.asarray(level.array[tuple(slice(0, size) if axis in "yx" else 0 for axis, size in sizes)])
    axes = "z" + "".join(axis for axis in image.axes if axis in "yx")
    return Image([Level(np.broadcast_to(plane, (2, *plane.shape)), ((1, "um"), *level.steps[1:]))], axes)


@dataclass(frozen=True, eq=False)
class Runs:
    """Labels as runs of one id along x."""

    starts: NDArray[np.intp]  #: in the flattened voxels
    lengths: NDArray[np.intp]
    ids: NDArray[np.uint64]  #: those that occur, sorted
    owners: NDArray[np.intp]  #: the place of each run's id in ``ids``

    def run_totals(self) -> NDArray[np.int64]:
        """Return the number of runs and of voxels that are not 0."""
        lengths = self.lengths[self.ids[self.owners] > 0]
        return np.array([len(lengths), lengths.sum()], np.int64)


def find_runs(name: str, voxels: NDArray[Any]) -> Runs:
    """Encode (z, y, x) labels as runs, and refuse values that cannot be ids."""
    if voxels.dtype.kind == "f":
        voxels = np.where(np.isnan(voxels), 0, voxels)  # Fiji clears the background of a float image to NaN
    starts, lengths = runs_along_x(voxels)
    values, owners = np.unique(voxels.ravel()[starts], return_inverse=True)
    return Runs(starts, lengths, _as_ids(name, values), owners)


def require_few(name: str, regions: int) -> None:
    """Refuse more than ``MAX_REGIONS`` regions."""
    if regions > MAX_REGIONS:
        raise BigcountError(f"{name} has more than the limit of {MAX_REGIONS:,} different values; {_REMEDY}.")


def require_labels(name: str, regions: int, run_totals: NDArray[np.int64]) -> None:
    """Refuse what looks like an intensity image. A grid, with an id for each voxel, does not."""
    require_few(name, regions)
    runs, voxels = run_totals
    if voxels >= _JUDGED_VOXELS and runs > voxels / 2 and regions < runs:
        raise BigcountError(
            f"{name} changes its value at {runs / voxels:.0%} of its non-zero voxels, over the limit of 50%; {_REMEDY}."
        )


def _as_ids(name: str, values: NDArray[Any]) -> NDArray[np.uint64]:
    wrong = values < 0
    if values.dtype.kind == "f":
        wrong |= np.isinf(values) | (values != np.floor(values))
    if wrong.any():
        raise BigcountError(
            f"{name} holds the value {values[wrong][0]:g}, which is no id; give --regions whole numbers from 0, "
            "resampled by nearest neighbour, and not an intensity image."
        )
    if values.dtype.kind == "f" and values[-1] > (exact := 2 ** (np.finfo(values.dtype).nmant + 1)):
        raise BigcountError(
            f"{name} holds the id {int(values[-1])} as {values.dtype}, which merges ids above {exact:,}; "
            "give the labels as integers, as they were before they became floats."
        )
    return values.astype(np.uint64)


def require_fit(labels: Volume, flat: bool, volume: Volume) -> None:
    """Refuse labels that do not cover a volume's whole field. ``flat`` ones are judged by y and x alone."""
    first = int(flat)
    mine, whole = labels.shape[first:], volume.levels[volume.level][first:]
    steps = volume.spacing_um and volume.spacing_um[first:]
    # Many programs write 1 µm where they know no size.
    stated = None if mine == whole and labels.spacing_um == (1, 1, 1) else labels.spacing_um
    if stated and steps:
        own = stated[first:]
        # Labels that were drawn on the image have its file's voxel size, also where --spacing corrects that.
        spacings = filter(None, (volume.spacing_um, volume.file_spacing_um))
        if any(_same_extent(mine, own, whole, each[first:]) for each in spacings):
            return
        turned = any(_same_extent(a, b, whole, steps) for a, b in zip(_turns(mine), _turns(own), strict=True))
        remedy = "give labels of the whole image, or correct the voxel size of either"
    else:
        own, turned = None, _is_turned(mine, whole, steps)
        if not turned and _in_proportion(mine, whole, steps):
            return
        remedy = "give labels of the whole image, and if they are, give both a voxel size"
    cause = "seems to have its axes in another order than" if turned else "does not cover the same field as"
    if turned:
        remedy = "save it as z, y, x" + ", or if it is, give both a voxel size" * (not own)
    raise BigcountError(
        f"{labels.name} ({_extent(mine, own)}) {cause} {volume.name} ({_extent(whole, steps)}); {remedy}."
    )


def _same_extent(mine: Sequence[float], own: Sequence[float], whole: Sizes, steps: Sequence[float]) -> bool:
    return all(
        abs(m * a - n * b) < max(a, b, _ROUNDING * n * b) for m, a, n, b in zip(mine, own, whole, steps, strict=True)
    )


def _is_turned(mine: Sizes, whole: Sizes, steps: Sequence[float] | None) -> bool:
    if mine != whole and sorted(mine) == sorted(whole):
        return True
    if _alike(mine[-2:], whole[-2:]) or _are_cubes(mine, whole, steps):
        return False
    # A few voxels are in proportion to almost anything, to within their rounding.
    return min(mine[-2:]) > 4 and (
        _alike(mine[:-3:-1], whole[-2:])
        or any(_alike(turn, whole) or _are_cubes(turn, whole, steps) for turn in _turns(mine))
    )


def _in_proportion(mine: Sizes, whole: Sizes, steps: Sequence[float] | None) -> bool:
    pairs = [sorted(pair) for pair in zip(mine, whole, strict=True)]
    if all(_whole_factor(small, large) for small, large in pairs):
        return True
    resampled = [large >= _RESAMPLED * small for small, large in pairs]
    return (resampled[-1] and _alike(mine[-2:], whole[-2:])) or (any(resampled) and _are_cubes(mine, whole, steps))


def _whole_factor(small: int, large: int) -> bool:
    return any(abs(large / factor - small) < 1 for factor in (large // small, large // small + 1))


def _are_cubes(mine: Sequence[float], whole: Sizes, steps: Sequence[float] | None) -> bool:
    return bool(steps and _alike(mine, [size * step for size, step in zip(whole, steps, strict=True)]))


def _alike(mine: Sequence[float], whole: Sequence[float]) -> bool:
    """Tell whether one factor gives every size, rounded up or down."""
    pairs = list(zip(mine, whole, strict=True))
    return max((m - 1) / n for m, n in pairs) < min((m + 1) / n for m, n in pairs)


def _turns(values: Sequence[float]) -> list[tuple[float, ...]]:
    return list(itertools.permutations(values))[1:]


def _extent(sizes: Sizes, steps: Sequence[float] | None) -> str:
    lengths = f", {show(size * step for size, step in zip(sizes, steps, strict=True))} µm" if steps else ""
    return f"{show(sizes)} voxels{lengths}"


def read_names(given: Names) -> dict[int, str]:
    """Return the regions' names by id, from a mapping, a table or BrainGlobe's ``structures.json``."""
    if isinstance(given, Mapping):
        return _collect("region_names", ((f"key {key!r}", key, name) for key, name in given.items()))
    if not isinstance(given, str | os.PathLike):
        raise BigcountError(f"region_names is a {type(given).__name__}; give a path, or a mapping from id to name.")
    if not (path := Path(given)).is_file():
        raise BigcountError(f"{path} is no file; give --region-names a table with the columns id and name.")
    return _collect(str(path), _structures(path) if path.suffix.lower() == ".json" else _rows(path))


def _collect(source: str, entries: Iterable[_Entry]) -> dict[int, str]:
    names: dict[int, str] = {}
    places: dict[int, str] = {}
    for place, cell, text in entries:
        if (region := _whole(cell)) is None:
            raise BigcountError(
                f"{source} has the id {str(cell)[:40]!r} at {place}; write it as a whole number, in plain digits."
            )
        name = " ".join(str(text).split())
        if region in names:
            twice = f"{source} has the id {region} at {places[region]} and at {place}"
            if name != names[region]:
                raise BigcountError(f"{twice}, as {names[region]!r} and as {name!r}; keep one.")
            logger.warning("%s, with the same name.", twice)
        names[region], places[region] = name, place
    if not names:
        raise BigcountError(f"{source} names no region; give an id and a name for each, or leave it out.")
    return names


def _whole(cell: object) -> int | None:
    match = _WHOLE.fullmatch(str(cell).strip())
    return int(re.sub(r"\D", "", match[1])) if match else None


def _structures(path: Path) -> list[_Entry]:
    try:
        return [(f"entry {n}", each["id"], each["name"]) for n, each in enumerate(json.loads(path.read_bytes()), 1)]
    except (KeyError, TypeError, ValueError) as error:
        raise BigcountError(
            f"{path} is not a list of objects with an id and a name; give BrainGlobe's structures.json, or a CSV."
        ) from error


def _rows(path: Path) -> Iterator[_Entry]:
    def find_columns(header: list[str]) -> tuple[int, int] | None:
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
        pairs = ((a, b) for a in _IDS for b in _NAMES if a != b and a in headings and b in headings)
        if not (pair := next(pairs, None)):
            return None
        if repeated := [heading for heading in pair if headings.count(heading) > 1]:
            raise BigcountError(f"{path} has two columns called {repeated[0]}; rename or remove one.")
        return headings.index(pair[0]), headings.index(pair[1])

    sheet = read_sheet(path, find_columns, "id and name")
    ids, names = sheet.columns
    for line, row in sheet.rows():
        sheet.require_cells(line, row, ids + 1)
        # A region may be called "Median", but then it has an id beside that name.
        if is_statistic(row) and (_whole(row[ids]) is None or (ids and names and is_statistic(row[:1]))):
            logger.warning("Line %d of %s is a statistic and not a region, so it is skipped.", line, path)
        else:
            yield f"line {line}", row[ids], row[names] if names < len(row) else ""
