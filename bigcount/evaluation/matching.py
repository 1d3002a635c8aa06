"""Which found nucleus may stand for which true one, and how many can be paired one to one.

Relations are sparse matrices with a row for each found nucleus and a column for each true one.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from bigcount.errors import BigcountError
from bigcount.evaluation.labels import Labels
from bigcount.geometry import show

Coordinates = NDArray[np.float64]

_MAX_PAIRS = 50_000_000
_LOOKUPS = 2**20  # voxels of balls that are looked up at once


def most_matches(allowed: sparse.csr_array) -> int:
    return int((maximum_bipartite_matching(allowed) >= 0).sum())


def near(found: Coordinates, true: Coordinates, reach: Coordinates) -> sparse.csr_array:
    """Relate the points that lie within an ellipsoid with half-axes ``reach`` of each other."""
    trees = [KDTree(points / reach, balanced_tree=False) for points in (found, true)]
    stride = len(found) // 1000 + 1
    if trees[1].query_ball_point(found[::stride] / reach, 1, return_length=True).sum() * stride > _MAX_PAIRS:
        raise BigcountError(
            f"Too many points lie within {show(reach)} voxels of each other; check --diameter and the tables' units."
        )
    pairs = trees[0].sparse_distance_matrix(trees[1], 1, output_type="ndarray")
    return _tally([(pairs["i"], pairs["j"])], len(found), len(true)) > 0


def inside(found: Coordinates, truth: Labels) -> sparse.csr_array:
    """Relate each point to the label at its nearest voxel."""
    return ball_overlaps(np.clip(found, 0, np.subtract(truth.volume.shape, 1)), np.ones(3), truth) > 0


def ball_overlaps(found: Coordinates, diameter: Coordinates, truth: Labels) -> sparse.csr_array:
    """Count the voxels that each label shares with a ball around each point, which holds its nearest voxel."""
    # A ball needs to reach no further than across the volume.
    half = np.minimum((diameter + 1) // 2, truth.volume.shape).astype(int)
    offsets = np.indices(2 * half + 1).reshape(3, -1).T - half
    offsets = offsets[np.square(np.maximum(2 * abs(offsets) - 1, 0) / diameter).sum(axis=1) < 1]
    nearest = ~offsets.any(axis=1)
    order = np.argsort(found[:, 0])
    centres = np.rint(found[order]).astype(int)
    batch = max(_LOOKUPS // len(offsets), 1)

    def shared() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for z, keys in truth.slabs():
            first, stop = np.searchsorted(centres[:, 0], [z - half[0], z + len(keys) + half[0]])
            for start in range(first, stop, batch):
                part = slice(start, min(start + batch, stop))
                voxels = centres[part, None] + offsets
                within = nearest | (np.square(2 * (voxels - found[order[part], None]) / diameter).sum(axis=2) <= 1)
                voxels[..., 0] -= z
                within &= ((voxels >= 0) & (voxels < keys.shape)).all(axis=2)
                hit = keys[tuple(voxels[within].T)]
                yield order[start + np.nonzero(within)[0][hit != 0]], truth.nuclei(hit[hit != 0])

    return _tally(shared(), len(found), len(truth.sizes))


def label_overlaps(found: Labels, truth: Labels) -> sparse.csr_array:
    """Count the voxels that each found label shares with each true one."""

    def shared() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for (_, ours), (_, theirs) in zip(found.slabs(), truth.slabs(), strict=True):
            both = (ours != 0) & (theirs != 0)
            yield found.nuclei(ours[both]), truth.nuclei(theirs[both])

    return _tally(shared(), len(found.sizes), len(truth.sizes))


def _tally(batches: Iterable[tuple[NDArray[Any], NDArray[Any]]], rows: int, columns: int) -> sparse.csr_array:
    """Count how often each (row, column) occurs, holding only one batch's repeats at a time."""
    parts = [np.unique(row.astype(np.int64) * columns + column, return_counts=True) for row, column in batches]
    places, counts = np.hstack([np.empty((2, 0), np.int64), *parts])
    return sparse.csr_array((counts, np.divmod(places, max(columns, 1))), (rows, columns))
