"""The array operations on CuPy and cuCIM. ``Backend`` describes their arguments and results."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
from cucim.core.operations import morphology
from cucim.skimage import measure
from numpy.typing import NDArray

_thread = threading.local()


def label(mask: Any, flat: Any) -> tuple[Any, int]:
    """Label the 26-connected components of a mask."""
    labels, count = measure.label(mask, return_num=True, connectivity=3)
    return labels.ravel()[flat].astype(np.int32) - 1, int(count)


def nearest(ids: Any, flat: Any, reach: float) -> Any:
    """Return the nearest id within ``reach`` voxels of each flat index, or 0."""
    indices = morphology.distance_transform_edt(ids == 0, return_distances=False, return_indices=True)
    owners = [along.ravel()[flat] for along in indices]
    z, y, x = ((owner - place) ** 2 for owner, place in zip(owners, cupy.unravel_index(flat, ids.shape), strict=True))
    return ids[tuple(owners)] * (z + y + x <= reach**2)


def interpolator(positions: NDArray[np.intp], weights: NDArray[np.float32], axis: int) -> Callable[[Any], Any]:
    """Return a function that resamples one axis, adding one tap at a time."""
    places, shares = cupy.asarray(positions), cupy.asarray(weights).reshape(len(weights), -1, *[1] * (2 - axis))

    def mix(voxels: Any) -> Any:
        total = voxels.take(places[0], axis) * shares[0]
        for tap in range(1, len(weights)):
            total += voxels.take(places[tap], axis) * shares[tap]
        return total

    return mix


@contextlib.contextmanager
def own_stream() -> Iterator[None]:
    """Work on a stream that the thread keeps, since CuPy and torch both keep freed memory for each stream."""
    if not hasattr(_thread, "stream"):
        _thread.stream = cupy.cuda.Stream(non_blocking=True)
    with _thread.stream:
        yield
