"""Compare found nuclei with true ones: open each pair, settle its units and diameter, and apply the rule."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bigcount.errors import BigcountError
from bigcount.evaluation.labels import Labels, measure_labels
from bigcount.evaluation.matching import Coordinates, Evaluation, Pair, Score, reach_of, score_centres, score_overlaps
from bigcount.geometry import Box, Lengths, PerAxis, Shape, as_lengths, as_shape, per_axis
from bigcount.io.output import LABELS, SUMMARY, TABLES
from bigcount.io.points import Points, as_points, read_points
from bigcount.io.selection import SeveralChannelsError
from bigcount.io.sources import open_volume
from bigcount.results.result import Result, load
from bigcount.text import show

_TABLE = TABLES["csv"]
_VOLUME_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".zip")
logger = logging.getLogger("bigcount")


def evaluate(
    *sources: Any,
    rule: str = "centre",
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    marker_channels: int = 1,
) -> Evaluation:
    """Compare found nuclei with true ones: count error, MAPE, precision, recall and F1.

    Parameters
    ----------
    *sources
        Found and truth in turn, for one volume or several. Each is a ``Result``, a DataFrame with columns z, y, x,
        an (n, 3) array of points, a (z, y, x) array of labels, or the path of results, points or labels.
    rule
        ``"centre"`` matches a detection that lies in the true label or within half a diameter of its centre.
        ``"overlap"`` matches one that covers half of the true label, and ``"mutual"`` a label that shares more
        than half of both.
    diameter
        The width of a typical nucleus, one number or (z, y, x): in µm where the spacing is known, and in voxels
        where it is not. By default it is the one that the count used, or else is measured from the labels, as it
        always is for ``"overlap"``.
    spacing
        The voxel size in µm, (z, y, x). By default it comes from the results or the labels.
    marker_channels
        The number of channels of the stack on which Cell Counter's markers were set.

    Returns
    -------
    Evaluation
        The ``overall`` score, one for each of the ``pairs``, and the ``mape``.

    Raises
    ------
    BigcountError
        If a source or an option cannot be used.

    Examples
    --------
    >>> evaluate([[5, 10, 10], [5, 30, 30]], [[5, 11, 10]], diameter=8).overall
    Score(matched=1, extra=1, missed=0, ignored_found=0, ignored_true=0)
    """
    if not sources or len(sources) % 2:
        raise BigcountError(f"Sources come in pairs, and there are {len(sources)}; give FOUND TRUTH for each volume.")
    if rule not in ("centre", "overlap", "mutual"):
        raise BigcountError(f"--rule must be centre, overlap or mutual, not {rule!r}.")
    lengths = None if diameter is None else per_axis("--diameter", diameter)
    spacing_um = None if spacing is None else per_axis("--spacing", spacing)
    pairs = []
    for number, (found, truth) in enumerate(zip(sources[::2], sources[1::2], strict=True), 1):
        found = _open_nuclei(found, f"found {number}", marker_channels, grown=rule == "mutual")
        truth = _open_nuclei(truth, f"truth {number}", marker_channels)
        pairs.append(_compare(found, truth, rule, lengths, spacing_um or found.spacing_um or truth.spacing_um))
    return Evaluation(rule, tuple(pairs))


@dataclass(frozen=True, eq=False)
class _Nuclei:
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


def _open_nuclei(source: Any, name: str, marker_channels: int, *, grown: bool = False) -> _Nuclei:
    """Open one side, called ``name`` if it has no path. Of a count, ``grown`` takes the labels if there are any."""
    if isinstance(source, Result):
        name = str(source.path or name)
        if grown and (labels := source.labels) is not None:
            return _open_labels(labels, name)
        return _counted(Points(name, source.points), source.summary)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if grown and (path / LABELS).is_dir():
            return _open_labels(path / LABELS, str(path))
        if (path / SUMMARY).is_file():
            # Its CSV is taken as it stands, with any rows that a person has removed or added.
            result = load(path)
            points = read_points(path / _TABLE) if result.summary["table"] == _TABLE else Points("", result.points)
            return _counted(replace(points, name=str(path)), result.summary)
        if (path / _TABLE).is_file():
            raise BigcountError(f"{path} has no {SUMMARY}; let the count finish, or give {path / _TABLE} itself.")
        if path.is_dir() or path.suffix.lower() in _VOLUME_SUFFIXES:
            return _open_labels(source, str(path))
        return _Nuclei(read_points(path, marker_channels))
    if isinstance(source, pd.DataFrame | list | tuple) or (isinstance(source, np.ndarray) and source.ndim < 3):
        return _Nuclei(as_points(name, source))
    if not hasattr(source, "store") and not hasattr(source, "shape"):
        raise BigcountError(f"Cannot evaluate a {type(source).__name__}; give a path, Result, DataFrame or array.")
    return _open_labels(source, name)


def _counted(points: Points, summary: dict[str, Any]) -> _Nuclei:
    shape = as_shape(summary["shape"])
    spacing, diameter = (summary.get(key) and as_lengths(summary[key]) for key in ("spacing_um", "diameter_voxels"))
    box = Box.spanning(summary["box"])
    return _Nuclei(points, None, shape, spacing, diameter, None if box == Box.of(shape) else box)


def _open_labels(source: Any, name: str) -> _Nuclei:
    try:
        volume = open_volume(source)
    except SeveralChannelsError as error:
        raise BigcountError(f"{name} has several channels or colours; save the labels alone, as ids.") from error
    labels = measure_labels(volume)
    return _Nuclei(Points(name, labels.centres), labels, volume.shape, volume.spacing_um)


def _compare(found: _Nuclei, truth: _Nuclei, rule: str, diameter: Lengths | None, spacing_um: Lengths | None) -> Pair:
    if found.shape and truth.shape and found.shape != truth.shape:
        raise BigcountError(
            f"{found.name} is of {show(found.shape)} voxels and {truth.name} of {show(truth.shape)}; "
            "count the very volume that was marked."
        )
    if rule == "mutual" and not found.labels:
        raise BigcountError(f"{found.name} has no labels for --rule mutual to compare; count with --labels.")
    if rule != "centre" and not truth.labels:
        raise BigcountError(f"{truth.name} has only points, which nothing overlaps; give labels, or use --rule centre.")
    if rule != "centre" and found.box:
        raise BigcountError(f"{found.name} was counted with --box; use --rule centre, or count the whole volume.")
    ours, theirs = found.points.voxels(spacing_um), truth.points.voxels(spacing_um)
    needs_diameter = len(ours) and len(theirs) and not (rule != "centre" and found.labels)
    voxels = _choose_diameter(found, truth, rule, diameter, spacing_um) if needs_diameter else None
    width = np.array(voxels or (1.0, 1.0, 1.0))
    for nuclei, points, shape in ((found, ours, truth.shape), (truth, theirs, found.shape)):
        if shape and not nuclei.shape:
            _require_inside(nuclei.name, points, shape, reach_of(width))

    if rule != "centre" and truth.labels:
        score = score_overlaps(found.labels or ours, truth.labels, width, mutual=rule == "mutual")
    else:
        score = score_centres(ours, theirs, truth.labels, width, found.box)
    _log_doubts(found, truth, score, width, spacing_um)
    return Pair(found.name, truth.name, voxels, score)


def _choose_diameter(
    found: _Nuclei, truth: _Nuclei, rule: str, given: Lengths | None, spacing_um: Lengths | None
) -> Lengths:
    """Return the diameter in voxels, and show where it came from."""
    labels = truth.labels or found.labels
    if given:
        if not spacing_um and any(side.labels and side.labels.volume.spacing_is_partial for side in (found, truth)):
            raise BigcountError(
                "The labels give only part of their voxel size, or no unit; pass --spacing Z,Y,X in µm."
            )
        voxels, origin = as_lengths(np.divide(given, spacing_um or 1)), "given in µm" if spacing_um else "given"
    # A count survives a diameter that is a quarter too small, but a ball of that size covers half of nothing.
    elif rule == "centre" and (counted := found.diameter_voxels or truth.diameter_voxels):
        voxels, origin = counted, "as counted"
    elif labels:
        voxels, origin = as_lengths(np.median(labels.extents[labels.whole], axis=0)), "measured from the labels"
    else:
        raise BigcountError(
            f"Neither {found.name} nor {truth.name} says how wide a nucleus is; "
            f"pass --diameter in {'µm' if spacing_um else 'voxels'}."
        )
    logger.info("%s: diameter %s voxels (%s)", found.name, show(voxels), origin)
    return voxels


def _require_inside(name: str, points: Coordinates, shape: Shape, reach: Coordinates) -> None:
    outside = ((points < -reach) | (points > np.subtract(shape, 1) + reach)).any(axis=1)
    if outside.any():
        remedy = "name the columns z_um, y_um, x_um if they are in µm"
        if name.lower().endswith(".xml"):
            remedy = "pass --marker-channels if the marked stack had several"
        raise BigcountError(
            f"{name} has {outside.sum()} of {len(points)} points outside the volume of {show(shape)} voxels, first "
            f"z, y, x = {', '.join(f'{value:g}' for value in points[outside][0])}; check that it is of this volume, "
            f"and {remedy}."
        )


def _log_doubts(found: _Nuclei, truth: _Nuclei, score: Score, width: Coordinates, spacing_um: Lengths | None) -> None:
    """Log what the figures leave out, and warn of a poor score that a table's units may explain."""
    if score.ignored_true or score.ignored_found:
        message = "%s: %d true and %d found objects are too small or too cut off to count"
        logger.info(message, found.name, score.ignored_true, score.ignored_found)
    if not score.true:
        logger.warning("%s has no nuclei, so this pair has no count error and is left out of the MAPE.", truth.name)
    tables = [side for side in (found, truth) if not side.shape]
    possible = min(score.found, score.true)
    if not tables or score.matched >= 0.75 * possible:
        return

    def matches(as_um: _Nuclei | None) -> int:
        ours, theirs = (
            replace(side.points, in_um=side.points.in_um or side is as_um).voxels(spacing_um) for side in (found, truth)
        )
        return score_centres(ours, theirs, None, width).matched

    # Points in µm may all fall inside the volume, where only their poor match gives them away.
    if spacing_um and (suspects := [table for table in tables if matches(table) > 1.5 * matches(None) + 1]):
        logger.warning("%s matches far better as µm; if it is, name its columns z_um, y_um, x_um.", suspects[0].name)
    elif score.matched < 0.25 * possible:
        logger.warning("Few nuclei of %s match; check the diameter, and the tables' axes and units.", found.name)
