"""The measurements of each nucleus, which ``--labels`` adds to the table.

A nucleus may lie in several blocks. So each block gives sums over its voxels, which add up across blocks, and every
measurement follows from the totals. To add a measurement:

1. Give it a column in ``measure``. The table, ``Result.nuclei`` and the exports follow.
2. If it needs a new sum, add that to ``SHAPE_SUMS`` and ``_shape_terms``, or, if it reads the image, to
   ``INTENSITY_SUMS`` and ``_intensity_terms``.

Those terms are always added. A maximum also needs its own way of joining in ``sum_block`` and ``labels.Labelling``,
and a surface area needs the labels beyond a block.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import is_usable
from bigcount.blockwise.checkpoint import Arrays
from bigcount.geometry import Box, Lengths, Shape, runs_along_x
from bigcount.io.tables import Columns

_PRODUCTS = ("zz", "zy", "zx", "yy", "yx", "xx")
SHAPE_SUMS = ("voxels", "runs_on_face", "z", "y", "x", *_PRODUCTS)
INTENSITY_SUMS = ("usable_voxels", "intensity")  #: taken in each channel, whose index ends their names
Sums = NDArray[np.void]  #: a record of ``sums_dtype`` for each nucleus


def measure(sums: Sums, spacing_um: Lengths | None, channels: Sequence[str | None]) -> Columns:
    """Return the table's columns for some nuclei. Lengths are in µm, or in voxels where the spacing is unknown."""
    steps = np.array(spacing_um or (1, 1, 1))
    columns: Columns = {"touches_face": sums["runs_on_face"] > 0, "volume_voxels": sums["voxels"].astype(np.int64)}
    if spacing_um:
        columns["volume_um3"] = _rounded(sums["voxels"] * steps.prod())
    columns["equivalent_diameter"] = _rounded(np.cbrt(6 / math.pi * sums["voxels"] * steps.prod()))
    columns["elongation"] = _elongation(sums, steps).round(3)
    for index, suffix in enumerate(_suffixes(channels)):
        usable = sums[f"usable_voxels_{index}"]
        columns[f"mean_intensity{suffix}"] = _rounded(sums[f"intensity_{index}"] / np.where(usable, usable, np.nan))
    return columns


def sums_dtype(channels: int) -> np.dtype[np.void]:
    """Return the record that holds all sums of one nucleus."""
    names = [*SHAPE_SUMS, *(f"{name}_{index}" for index in range(channels) for name in INTENSITY_SUMS)]
    return np.dtype([(name, np.float64) for name in names])


def sum_block(labels: NDArray[np.uint32], voxels: NDArray[Any], channel: int, box: Box, shape: Shape | None) -> Arrays:
    """Return a block's ``ids`` with their intensity sums, and their shape sums if the volume's ``shape`` is given."""
    # Along x a label comes in runs, whose sums have closed forms. There are several times fewer of them than voxels.
    starts, lengths = runs_along_x(labels)
    is_label = labels.ravel()[starts] > 0
    starts, lengths = starts[is_label], lengths[is_label]
    ids, rows = np.unique(labels.ravel()[starts], return_inverse=True)
    terms = {f"{name}_{channel}": term for name, term in _intensity_terms(voxels[labels > 0], lengths).items()}
    terms |= _shape_terms(starts, lengths, box, shape) if shape else {}
    return {"ids": ids} | {name: np.bincount(rows, term) for name, term in terms.items()}


def _shape_terms(starts: NDArray[np.intp], lengths: NDArray[np.intp], box: Box, shape: Shape) -> Arrays:
    """Return what each run along x adds to the ``SHAPE_SUMS``."""
    firsts = [along + start for along, start in zip(np.unravel_index(starts, box.shape), box.start, strict=True)]
    lasts = [*firsts[:2], firsts[2] + lengths - 1]
    on_face = np.any([(a == 0) | (b == size - 1) for a, b, size in zip(firsts, lasts, shape, strict=True)], axis=0)
    middle = {axis: (a + b) / 2 for axis, a, b in zip("zyx", firsts, lasts, strict=True)}
    terms = {"voxels": lengths, "runs_on_face": on_face} | {axis: lengths * middle[axis] for axis in "zyx"}
    terms |= {pair: lengths * middle[pair[0]] * middle[pair[1]] for pair in _PRODUCTS}
    terms["xx"] += (lengths**3 - lengths) / 12
    return terms


def _intensity_terms(values: NDArray[Any], lengths: NDArray[np.intp]) -> Arrays:
    """Return what each run along x adds to the ``INTENSITY_SUMS``, from the values of one run after another."""
    starts, counts = np.cumsum(lengths) - lengths, lengths
    if values.dtype.kind == "f" and not (usable := is_usable(values)).all():
        values, counts = np.where(usable, values, 0), np.add.reduceat(usable, starts, dtype=np.intp)
    return {"usable_voxels": counts, "intensity": np.add.reduceat(values.astype(np.float64), starts)}


def _elongation(sums: Sums, steps: NDArray[Any]) -> NDArray[np.float64]:
    mean = {name: sums[name] / np.maximum(sums["voxels"], 1) for name in (*"zyx", *_PRODUCTS)}
    covariance = np.empty((len(sums), 3, 3))
    for pair in _PRODUCTS:
        a, b = map("zyx".index, pair)
        # A voxel is a box and no point, which adds a twelfth and keeps a flat label from having no depth.
        in_voxels = mean[pair] - mean[pair[0]] * mean[pair[1]] + (a == b) / 12
        covariance[:, a, b] = covariance[:, b, a] = in_voxels * steps[a] * steps[b]
    shortest, _, longest = np.linalg.eigvalsh(covariance).T
    return np.asarray(np.sqrt(longest / shortest))


def _suffixes(channels: Sequence[str | None]) -> list[str]:
    """Return what ends each channel's columns: nothing if it is alone, else its name, or if need be its index."""
    words = [re.sub(r"\W+", "_", name or "").strip("_") for name in channels]
    are_distinct = len(set(words)) == len(words) and all(words)
    return [""] if len(words) == 1 else [f"_{word if are_distinct else index}" for index, word in enumerate(words)]


def _rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keep six digits, whatever the unit."""
    shift = 10 ** np.clip(5 - np.floor(np.log10(abs(values), where=abs(values) > 0, out=np.zeros_like(values))), 0, 300)
    return np.asarray(np.rint(values * shift) / shift)
