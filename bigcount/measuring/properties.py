"""Sums over each label's voxels, which add up across boxes, and the measurements that follow from them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import is_usable
from bigcount.blockwise.checkpoint import Arrays
from bigcount.geometry import Box, Lengths, Shape, runs_along_x
from bigcount.io.tables import Columns

_PAIRS = list(itertools.combinations_with_replacement(range(3), 2))
#: Voxels, those on a face of the volume, z, y and x, and their products. Then come two for each channel.
SHAPE_SUMS = 5 + len(_PAIRS)


def sum_up(labels: NDArray[np.uint32], voxels: NDArray[Any], box: Box, shape: Shape | None) -> Arrays:
    """Return the ``ids`` in a box and their ``sums``: of the outline, given the volume's ``shape``, and of voxels."""
    # Along x a label comes in runs, whose sums have closed forms. There are several times fewer of them than voxels.
    starts, lengths = runs_along_x(labels)
    is_label = labels.ravel()[starts] > 0
    starts, lengths = starts[is_label], lengths[is_label]
    ids, rows = np.unique(labels.ravel()[starts], return_inverse=True)

    values, ends, counts = voxels[labels > 0], np.cumsum(lengths) - lengths, lengths
    if values.dtype.kind == "f" and not (usable := is_usable(values)).all():
        values, counts = np.where(usable, values, 0), np.add.reduceat(usable, ends, dtype=np.intp)
    terms = [counts, np.add.reduceat(values.astype(np.float64), ends)]
    if shape:
        firsts = [along + start for along, start in zip(np.unravel_index(starts, box.shape), box.start, strict=True)]
        lasts = [*firsts[:2], firsts[2] + lengths - 1]
        on_face = np.any([(a == 0) | (b == size - 1) for a, b, size in zip(firsts, lasts, shape, strict=True)], axis=0)
        middles = [(a + b) / 2 for a, b in zip(firsts, lasts, strict=True)]
        products = [lengths * middles[a] * middles[b] for a, b in _PAIRS]
        products[-1] += (lengths**3 - lengths) / 12
        terms = [lengths, on_face, *(lengths * along for along in middles), *products, *terms]
    return {"ids": ids, "sums": np.stack([np.bincount(rows, term) for term in terms], axis=1, dtype=np.float64)}


def measurements(sums: NDArray[np.float64], spacing_um: Lengths | None, means: Sequence[str]) -> Columns:
    """Return the table's columns. ``means`` names one for each channel."""
    steps, voxels = np.array(spacing_um or (1, 1, 1)), sums[:, 0]
    moments = sums[:, 2:SHAPE_SUMS] / np.maximum(voxels, 1)[:, None]
    spread = np.empty((len(sums), 3, 3))
    for (a, b), product in zip(_PAIRS, moments[:, 3:].T, strict=True):
        # A voxel is a box and no point, which adds a twelfth and keeps a flat label from having no depth.
        spread[:, a, b] = spread[:, b, a] = (
            (product - moments[:, a] * moments[:, b] + (a == b) / 12) * steps[a] * steps[b]
        )
    shortest, _, longest = np.linalg.eigvalsh(spread).T

    columns: Columns = {"touches_face": sums[:, 1] > 0, "volume_voxels": voxels.astype(np.int64)}
    if spacing_um:
        columns["volume_um3"] = _rounded(voxels * steps.prod())
    columns["equivalent_diameter"] = _rounded(np.cbrt(6 / math.pi * voxels * steps.prod()))
    columns["elongation"] = np.sqrt(longest / shortest).round(3)
    for name, counted, total in zip(means, sums[:, SHAPE_SUMS::2].T, sums[:, SHAPE_SUMS + 1 :: 2].T, strict=True):
        columns[name] = _rounded(total / np.where(counted, counted, np.nan))
    return columns


def _rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keep six digits, whatever the unit."""
    shift = 10 ** np.clip(5 - np.floor(np.log10(abs(values), where=abs(values) > 0, out=np.zeros_like(values))), 0, 300)
    return np.asarray(np.rint(values * shift) / shift)
