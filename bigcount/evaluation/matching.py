"""The rules for what is a match, and which objects count at all.

Relations are sparse matrices with a row for each found nucleus and a column for each true one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from bigcount.errors import BigcountError
from bigcount.evaluation.labels import Labels
from bigcount.evaluation.scores import Score
from bigcount.geometry import Box, runs_along_x
from bigcount.text import show

_LEAST_REACH = 1.5  # voxels: marks are made on whole voxels, so a neighbouring one has to do
_SPECK = 0.05  # of a typical label's size
_HALF = 0.5
_MAX_PAIRS = 50_000_000
_LOOKUPS = 2**17  # voxels of balls that are looked up at once

Coordinates = NDArray[np.float64]  #: z, y and x in voxels: (n, 3) points, or three lengths
_Pairs = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # the two sides of each, and how often it occurs


def reach_of(diameter: Coordinates) -> Coordinates:
    """Return how far from a true centre a detection may lie, in voxels along z, y and x."""
    return np.maximum(diameter / 2, _LEAST_REACH)


def score_centres(
    found: Coordinates, true: Coordinates, labels: Labels | None, diameter: Coordinates, box: Box | None = None
) -> Score:
    """Match what lies in a true label or near its centre. Specks and nuclei mostly cut off count neither way.

    Nor do those centred outside the ``box`` that was counted.
    """
    allowed, required = _near(found, true, reach_of(diameter)), np.ones(len(true), bool)
    if labels and len(true):
        allowed += inside(found, labels)
        required = labels.sizes >= np.median(labels.sizes[labels.whole]) * np.where(labels.cut, _HALF, _SPECK)
    if box:
        required &= ((true + 0.5 >= box.start) & (true + 0.5 < box.stop)).all(axis=1)
    # One matching reaches both maxima, since extending a matching never unmatches a nucleus.
    hits = _most_matches(allowed[:, required])
    excused = 0 if required.all() else _most_matches(allowed) - hits
    return _score(hits, len(found) - excused, required, len(found))


def score_overlaps(found: Coordinates | Labels, truth: Labels, diameter: Coordinates, *, mutual: bool = False) -> Score:
    """Match what covers half of a true label, after dropping small objects: section 3 of Han et al.

    A ``mutual`` match shares more than half of both labels.
    """
    least = _SPECK * truth.sizes.mean() if len(truth.sizes) else 0
    if isinstance(found, Labels):
        shared, kept = label_overlaps(found, truth), found.sizes >= least
    else:
        shared, kept = ball_overlaps(found, diameter, truth), np.ones(len(found), bool)
    covers = shared.data >= _HALF * truth.sizes[shared.indices]
    if mutual and isinstance(found, Labels):
        covers = shared.data > _HALF * np.maximum(
            truth.sizes[shared.indices], found.sizes.repeat(np.diff(shared.indptr))
        )
    allowed = sparse.csr_array((covers, shared.indices, shared.indptr), shared.shape)
    allowed.eliminate_zeros()
    required = truth.sizes >= least
    return _score(_most_matches(allowed[kept][:, required]), int(kept.sum()), required, len(kept))


def _score(hits: int, counted: int, required: NDArray[np.bool_], found: int) -> Score:
    true = int(required.sum())
    return Score(hits, counted - hits, true - hits, found - counted, len(required) - true)


def _most_matches(allowed: sparse.csr_array) -> int:
    return int((maximum_bipartite_matching(allowed) >= 0).sum())


def _near(found: Coordinates, true: Coordinates, reach: Coordinates) -> sparse.csr_array:
    """Relate the points that lie within an ellipsoid with half-axes ``reach`` of each other."""
    trees = [KDTree(points / reach, 16, compact_nodes=False, balanced_tree=False) for points in (found, true)]
    stride = len(found) // 1000 + 1
    if trees[1].query_ball_point(found[::stride] / reach, 1, return_length=True).sum() * stride > _MAX_PAIRS:
        raise BigcountError(
            f"Too many points lie within {show(reach)} voxels of each other; check --diameter and the tables' units."
        )
    pairs = trees[0].sparse_distance_matrix(trees[1], 1, output_type="ndarray")
    return sparse.csr_array((np.ones(len(pairs), bool), (pairs["i"], pairs["j"])), (len(found), len(true)))


def inside(found: Coordinates, truth: Labels) -> sparse.csr_array:
    """Relate each point to the label at its nearest voxel."""
    return ball_overlaps(np.clip(found, 0, np.subtract(truth.volume.shape, 1)), np.ones(3), truth) > 0


def ball_overlaps(found: Coordinates, diameter: Coordinates, truth: Labels) -> sparse.csr_array:
    """Count the voxels that each label shares with a ball around each point, which holds its nearest voxel."""
    # A ball needs to reach no further than across the volume.
    half = np.minimum(np.ceil((diameter - 1) / 2), truth.volume.shape).astype(int)
    order = np.argsort(found[:, 0])
    centres = np.rint(found[order]).astype(int)
    batch = max(_LOOKUPS // int((2 * half + 1).prod()), 1)

    def look_up(part: slice, z: int, keys: NDArray[Any]) -> _Pairs:
        squares, places = [], []
        for axis, (start, size) in enumerate(zip((z, 0, 0), keys.shape, strict=True)):
            voxels = centres[part, axis, None] + np.arange(-half[axis], half[axis] + 1)
            square = np.square(2 * (voxels - found[order[part], axis, None]) / diameter[axis])
            square[(voxels < start) | (voxels >= start + size)] = np.inf
            shape = (len(voxels), *(-1 if other == axis else 1 for other in range(3)))
            squares.append(square.reshape(shape))
            places.append((voxels - start).reshape(shape) * math.prod(keys.shape[axis + 1 :]))
        distances = squares[0] + squares[1] + squares[2]
        within = distances <= 1
        within[:, *half] = distances[:, *half] < np.inf
        hit = keys.take((places[0] + places[1] + places[2])[within])
        rows, hit, lengths = _runs(order[part].repeat(within.sum(axis=(1, 2, 3))), hit)
        return rows[hit != 0], truth.nuclei(hit[hit != 0]), lengths[hit != 0]

    def shared() -> Iterator[_Pairs]:
        for z, keys in truth.slabs():
            first, stop = np.searchsorted(centres[:, 0], [z - half[0], z + len(keys) + half[0]])
            for start in range(first, stop, batch):
                yield look_up(slice(start, min(start + batch, stop)), z, keys)

    return _add_up(shared(), len(found), len(truth.sizes))


def label_overlaps(found: Labels, truth: Labels) -> sparse.csr_array:
    """Count the voxels that each found label shares with each true one."""

    def shared() -> Iterator[_Pairs]:
        for (_, our_slab), (_, their_slab) in zip(found.slabs(), truth.slabs(), strict=True):
            ours, theirs, lengths = _runs(our_slab.ravel(), their_slab.ravel())
            both = (ours != 0) & (theirs != 0)
            yield found.nuclei(ours[both]), truth.nuclei(theirs[both]), lengths[both]

    return _add_up(shared(), len(found.sizes), len(truth.sizes))


def _runs(left: NDArray[Any], right: NDArray[Any]) -> _Pairs:
    """Take each run of equal pairs once, with its length."""
    starts, lengths = runs_along_x(left, right)
    return left[starts], right[starts], lengths


def _add_up(batches: Iterable[_Pairs], rows: int, columns: int) -> sparse.csr_array:
    """Add up the numbers of each (row, column), holding only one batch's repeats at a time."""
    parts = [np.empty((2, 0), np.int64)]
    for row, column, numbers in batches:
        places, inverse = np.unique(row.astype(np.int64) * columns + column, return_inverse=True)
        parts.append(np.stack([places, np.bincount(inverse, numbers).astype(np.int64)]))
    places, counts = np.hstack(parts)
    return sparse.csr_array((counts, np.divmod(places, max(columns, 1))), (rows, columns))
