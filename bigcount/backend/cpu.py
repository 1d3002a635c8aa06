"""The array operations on NumPy and SciPy. ``Backend`` describes their arguments and results."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.float32]
_IN_CACHE = 2**16  # voxels
_SPARSE = 40  # voxels for each run, from which joining runs is quicker than visiting every voxel


def label(mask: NDArray[np.bool_], flat: NDArray[np.intp]) -> tuple[NDArray[np.int32], int]:
    """Label the 26-connected components of a mask. In a sparse one, only the runs along x are visited."""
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


def nearest(ids: NDArray[np.uint32], flat: NDArray[np.intp], reach: float) -> NDArray[np.uint32]:
    """Return the nearest id within ``reach`` voxels of each flat index, or 0.

    This distance transform looks no further than it must, and so takes a tenth of SciPy's time. Each voxel keeps the
    least of some integers, whose high digit is a squared distance and whose low ones are steps.
    """
    most, too_far = int(reach), int(reach**2) + 1
    base = 2 * most + 1
    dtype = np.min_scalar_type((too_far + most**2 + 1) * base**3)
    far = dtype.type(too_far * base**3)
    best = np.pad((ids == 0) * far, most, constant_values=far)
    for axis in range(3):
        stride = math.prod(best.shape[axis + 1 :])
        source, result = best.ravel(), np.full(best.size, far)
        for start in range(most * stride, best.size - most * stride, _IN_CACHE):
            part = result[start : min(start + _IN_CACHE, best.size - most * stride)]
            for step in range(-most, most + 1):
                cost = step**2 * base**3 + (step + most) * base ** (2 - axis)
                np.minimum(part, source[start + step * stride :][: len(part)] + cost, out=part)
        best = result.reshape(best.shape)
    found = best[(slice(most, -most or None),) * 3].ravel()[flat]
    offsets = np.array([ids[0].size, ids.shape[2], 1]) @ (np.indices((base,) * 3).reshape(3, -1) - most)
    return np.asarray(ids.take(flat + offsets[found % base**3], mode="clip") * (found < far))


def interpolator(positions: NDArray[np.intp], weights: Floats, axis: int) -> Callable[[Floats], Floats]:
    """Return a function that resamples one axis by a sparse matrix, which needs no array for each tap."""

    @functools.cache
    def matrix(repeats: int, size: int) -> sparse.csr_array:
        columns = (positions.T + size * np.arange(repeats)[:, None, None]).ravel()
        firsts = np.arange(0, len(columns) + 1, len(positions))
        shape = (len(firsts) - 1, repeats * size)
        taps = sparse.csr_array((np.tile(weights.T, (repeats, 1)).ravel(), columns, firsts), shape)
        taps.eliminate_zeros()
        return taps

    def mix(voxels: Floats, axis: int) -> Floats:
        before, size, after = voxels.shape[:axis], voxels.shape[axis], voxels.shape[axis + 1 :]
        mixed: Floats = matrix(math.prod(before), size) @ voxels.reshape(-1, math.prod(after))
        return mixed.reshape(*before, -1, *after)

    if axis == 2:
        return lambda voxels: _transposed(mix(_transposed(voxels), 1))
    return functools.partial(mix, axis=axis)


def _transposed(planes: Floats) -> Floats:
    width = planes.shape[2]
    if not width % 64:  # a column would fall into a few sets of the cache, and take five times as long
        planes = np.concatenate([planes, planes[..., :8]], axis=2)[..., :width]
    return planes.swapaxes(1, 2).copy()
