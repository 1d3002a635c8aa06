"""Backend operations from NumPy and SciPy."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.float32]
_SPARSE = 40  # voxels for each run, from which joining runs is quicker than visiting every voxel


def label(mask: NDArray[np.bool_], flat: NDArray[np.intp]) -> tuple[NDArray[np.int32], int]:
    """Cores fill a few hundredths of a block, so their runs along x are joined and the rest is never visited."""
    if len(flat) < mask.size // 8:
        _, height, width = mask.shape
        # With a spare voxel after each row and a spare row after each plane, no neighbour wraps around.
        rows = flat // width
        places = flat + rows + rows // height * (width + 1)
        firsts = np.flatnonzero(np.diff(places, prepend=-2) > 1)
        if len(firsts) < mask.size // _SPARSE:
            lengths = np.diff(firsts, append=len(flat))
            count, labels = _join_runs(places[firsts], lengths, width + 1, (height + 1) * (width + 1))
            return labels.repeat(lengths), count
    labels, count = ndimage.label(mask, np.ones((3, 3, 3)))
    return labels.ravel()[flat] - 1, count


def _join_runs(
    starts: NDArray[np.intp], lengths: NDArray[np.intp], row: int, plane: int
) -> tuple[int, NDArray[np.int32]]:
    stops, links = starts + lengths, []
    for shift in (row, plane - row, plane, plane + row):
        runs, others = np.arange(len(starts)), np.searchsorted(stops, starts + shift)
        while len(runs):  # a run may touch several in one row
            touches = (others < len(starts)) & (starts.take(others, mode="clip") <= stops[runs] + shift)
            links.append((runs[touches], others[touches]))
            runs, others = links[-1][0], links[-1][1] + 1
    ends = np.concatenate([np.empty((2, 0), np.intp), *links], axis=1)
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(starts), len(starts)))
    count, labels = connected_components(graph, directed=False)
    return count, labels


def mixer(positions: NDArray[np.intp], weights: Floats, axis: int) -> Callable[[Floats], Floats]:
    """A sparse matrix adds whole rows at a time, so each tap is one pass in the cache and makes no array."""

    @functools.cache
    def matrix(repeats: int, size: int) -> sparse.csr_array:
        columns = (positions.T + size * np.arange(repeats)[:, None, None]).ravel()
        firsts = np.arange(0, len(columns) + 1, len(positions))
        return sparse.csr_array(
            (np.tile(weights.T.ravel(), repeats), columns, firsts), (len(firsts) - 1, repeats * size)
        )

    def mix(voxels: Floats, axis: int) -> Floats:
        before, size, after = voxels.shape[:axis], voxels.shape[axis], voxels.shape[axis + 1 :]
        mixed: Floats = matrix(math.prod(before), size) @ voxels.reshape(-1, math.prod(after))
        return mixed.reshape(*before, -1, *after)

    if axis == 2:
        return lambda voxels: mix(voxels.swapaxes(1, 2), 1).swapaxes(1, 2).copy()
    return functools.partial(mix, axis=axis)
