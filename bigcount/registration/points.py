"""Map tables of points between the sections and the volume."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from bigcount.errors import BigcountError
from bigcount.geometry import nearest_voxels
from bigcount.io.output import REGISTRATION, OutputFolder
from bigcount.io.points import as_points, coordinate_columns, read_point_table
from bigcount.registration.transforms import load_transforms

_DECIMALS = 4
_FURTHEST = 1e9
_MANIFEST = "mapped"
logger = logging.getLogger("bigcount")


def map_points(
    registration: str | os.PathLike[str], points: Any, to: str = "volume", *, out: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Map points from their sections to the volume, or back.

    Parameters
    ----------
    registration
        The folder that ``register`` wrote, or what it returned.
    points
        A DataFrame or a CSV file with the columns z, y and x, or rows of those three. z is the plane, from 0, and a
        point between planes goes with the nearest. y and x are pixels, whose centres lie at integers.
    to
        ``"volume"`` or ``"section"``.
    out
        A CSV file to write the result to.

    Returns
    -------
    DataFrame
        The same rows and columns, with y and x replaced. Those are NaN in a plane whose section is missing, and
        only there may the input lack them too.
    """
    if to not in ("volume", "section"):
        raise BigcountError(f"Points cannot be mapped to {to!r}; choose volume or section.")
    placements = load_transforms(registration).alignment.placements
    source = Path(points) if isinstance(points, str | os.PathLike) else None
    folder = OutputFolder(Path(registration), REGISTRATION)
    if out is not None:
        if source and Path(out).resolve() == source.resolve():
            raise BigcountError(f"{out} is the input, which is never written to; choose another name with -o.")
        folder.require_replaceable(Path(out), _MANIFEST)
    name = str(source or "The table")
    if source:
        table = read_point_table(source)
    elif isinstance(points, pd.DataFrame):
        table = points.copy()
    else:
        table = pd.DataFrame(as_points(name, points).zyx, columns=list("zyx"))
    places, in_um = coordinate_columns(name, table)
    if in_um:
        raise BigcountError(f"{name} is in µm; give z as the plane, and y and x in pixels.")
    cells = table.iloc[:, places].to_numpy(copy=True)
    is_empty = pd.isna(cells[:, 1:]).all(axis=1)  # as this function leaves the points of a missing plane
    cells[is_empty, 1:] = 0
    zyx = as_points(name, cells).zyx
    # A nucleus's centre may lie anywhere within the outermost planes.
    if (outside := (zyx[:, 0] < -0.5) | (zyx[:, 0] > len(placements) - 0.5)).any():
        raise BigcountError(
            f"Point {outside.argmax() + 1} of {name} has z = {zyx[outside.argmax(), 0]:g}; "
            f"give each section's place in the stack, from 0 to {len(placements) - 1}."
        )
    if (far := (np.abs(zyx) > _FURTHEST).any(axis=1)).any():
        raise BigcountError(f"Point {far.argmax() + 1} of {name} lies far beyond any image; give y and x in pixels.")

    planes = nearest_voxels(zyx[:, 0], 0, len(placements))
    if (stray := is_empty & np.array([each.transform is not None for each in placements])[planes]).any():
        raise BigcountError(f"Point {stray.argmax() + 1} of {name} has no y and x; give them, or remove the point.")
    mapped = np.full((len(zyx), 2), np.nan)
    for z, rows in pd.Series(planes).groupby(planes).indices.items():
        if transform := placements[z].transform:
            mapped[rows] = (transform.to_volume if to == "volume" else transform.to_section)(zyx[rows, 1:])
    if lost := int(np.isnan(mapped[:, 0]).sum()):
        logger.warning("Where a section is missing, y and x are left empty: %d of %d points.", lost, len(zyx))
    if source and (zyx[:, 0] == planes).all():
        table.isetitem(places[0], planes)
    for place, values in zip(places[1:], mapped.round(_DECIMALS).T + 0.0, strict=True):  # the sum turns -0 into 0
        table.isetitem(place, values)
    if out is not None:
        _write(table, places[1:], Path(out), folder)
    return table


def _write(table: pd.DataFrame, mapped: list[int], path: Path, folder: OutputFolder) -> None:
    table = table.copy(deep=False)
    for place in mapped:  # Arrow spells numbers several times as fast as pandas
        spelt = pyarrow.array(table.iloc[:, place], from_pandas=True).cast("string").fill_null("")
        table.isetitem(place, pd.Series(spelt.to_numpy(zero_copy_only=False), table.index, object))
    with folder.deriving(path, _MANIFEST) as draft:
        table.to_csv(draft, index=False, errors="surrogateescape", lineterminator="\n")
