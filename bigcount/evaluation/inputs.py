"""Open either side of a comparison: results, points or labels."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.csv

from bigcount.errors import BigcountError
from bigcount.evaluation.labels import Labels, measure_labels
from bigcount.geometry import Box, Lengths, Shape, as_lengths, as_shape
from bigcount.io.points import Points, as_points, read_points
from bigcount.io.results import LABELS, SUMMARY, TABLES
from bigcount.io.sources import open_volume

TABLE = TABLES["csv"]
_VOLUME_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".zip")


@dataclass(frozen=True, eq=False)
class Nuclei:
    """One side of a comparison, with whatever its source says of the volume."""

    points: Points
    labels: Labels | None = None
    shape: Shape | None = None
    spacing_um: Lengths | None = None
    diameter_voxels: Lengths | None = None  #: that a count was made with
    box: Box | None = None  #: where only a part of the volume was counted

    @property
    def name(self) -> str:
        return self.points.name


def open_nuclei(source: Any, name: str, marker_channels: int, *, grown: bool = False) -> Nuclei:
    """``name`` stands for a source that has no path. Of a count, ``grown`` takes the labels if there are any."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if grown and (path / LABELS).is_dir():
            return _open_labels(path / LABELS, str(path))
        if (path / SUMMARY).is_file():
            return _read_results(path)
        if (path / TABLE).is_file():
            raise BigcountError(f"{path} has no {SUMMARY}; let the count finish, or give {path / TABLE} itself.")
        if path.is_dir() or path.suffix.lower() in _VOLUME_SUFFIXES:
            return _open_labels(source, str(path))
        return Nuclei(_read_plain(path) or read_points(path, marker_channels))
    # A Result is known by its attributes, since its class would bring torch with it.
    if hasattr(source, "nuclei") and hasattr(source, "summary"):
        if grown and source.labels is not None:
            return _open_labels(source.labels, name)
        return _counted(as_points(name, source.nuclei), source.summary)
    if isinstance(source, pd.DataFrame | list | tuple) or (isinstance(source, np.ndarray) and source.ndim < 3):
        return Nuclei(as_points(name, source))
    if not hasattr(source, "store") and not hasattr(source, "shape"):
        raise BigcountError(f"Cannot evaluate a {type(source).__name__}; give a path, Result, DataFrame or array.")
    return _open_labels(source, name)


def _read_plain(path: Path) -> Points | None:
    """Read a CSV of nothing but a header and numbers, many times faster than one that a spreadsheet has touched."""
    with contextlib.suppress(BigcountError, OSError, ValueError):  # the slower reader says what is wrong
        if path.suffix.lower() == ".csv" and path.is_file():
            table = pyarrow.csv.read_csv(path)
            if set(table.schema.types) <= {pyarrow.int64(), pyarrow.float64(), pyarrow.bool_()}:
                return as_points(str(path), table.to_pandas().select_dtypes("number"))
    return None


def _read_results(folder: Path) -> Nuclei:
    parquet = folder / TABLES["parquet"]
    points = (
        as_points(str(parquet), pd.read_parquet(parquet, columns=list("zyx")))
        if parquet.is_file()
        else _read_plain(folder / TABLE) or read_points(folder / TABLE)
    )
    try:
        return _counted(Points(str(folder), points.zyx, points.in_um), json.loads((folder / SUMMARY).read_bytes()))
    except (KeyError, TypeError, ValueError) as error:
        raise BigcountError(
            f"{folder / SUMMARY} is not a summary of bigcount count; count again, or give {folder / TABLE} itself."
        ) from error


def _counted(points: Points, summary: dict[str, Any]) -> Nuclei:
    shape = as_shape(summary["shape"])
    spacing, diameter = (summary.get(key) and as_lengths(summary[key]) for key in ("spacing_um", "diameter_voxels"))
    box = Box.spanning(summary["box"]) if "box" in summary else Box.of(shape)
    return Nuclei(points, None, shape, spacing, diameter, None if box == Box.of(shape) else box)


def _open_labels(source: Any, name: str) -> Nuclei:
    try:
        volume = open_volume(source)
    except BigcountError as error:
        if "--channel" in str(error):  # an option of count, and no remedy here
            raise BigcountError(f"{name} has several channels or colours; save the labels alone, as ids.") from error
        raise
    labels = measure_labels(volume)
    return Nuclei(Points(name, labels.centres), labels, volume.shape, volume.spacing_um)
