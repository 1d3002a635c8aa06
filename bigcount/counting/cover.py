"""Cover a mask with boxes, so that the generator draws little else and yet spends little on halos."""

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend
from bigcount.geometry import Box

_CELL = 16  # voxels; each new shape needs new kernels, so boxes are coarse
_START_VOXELS = 2**17  # what starting on a box costs, in voxels drawn
_FULL = 0.7  # the share of a box from which no cut can pay for its halos


def cover(backend: Backend, mask: Array, margin: int) -> list[Box]:
    """Return boxes that hold every true voxel once. Drawing one costs as much as its voxels within ``margin``."""
    cells = backend.xp.pad(mask, [(0, -side % _CELL) for side in mask.shape])
    for axis in range(3):
        cells = cells.reshape(*cells.shape[:axis], -1, _CELL, *cells.shape[axis + 1 :]).any(axis=axis + 1)
    boxes = _cheapest(backend.to_host(cells), Box.of(cells.shape), margin)
    return [_in_voxels(box).intersect(Box.of(mask.shape)) for box in boxes]


def _cheapest(cells: NDArray[np.bool_], box: Box, margin: int) -> list[Box]:
    """Shrink a box to its marked cells, and cut it where it is emptiest if that costs less."""
    places = np.argwhere(cells[box.slices]) + box.start
    if not len(places):
        return []
    box = Box.spanning(zip(places.min(axis=0), places.max(axis=0) + 1, strict=True))
    if len(places) >= _FULL * box.size or _in_voxels(box).size < _START_VOXELS:
        return [box]
    axis = int(np.argmax(box.shape))
    start, stop = box.spans[axis]
    marked = np.bincount(places[:, axis] - start)[1:]
    at = start + 1 + np.lexsort((abs(np.linspace(-1, 1, len(marked))), marked))[0]
    halves = (Box.spanning([*box.spans[:axis], span, *box.spans[axis + 1 :]]) for span in ((start, at), (at, stop)))
    apart = [part for half in halves for part in _cheapest(cells, half, margin)]
    return min([box], apart, key=lambda boxes: sum(_in_voxels(b).grow(margin).size + _START_VOXELS for b in boxes))


def _in_voxels(box: Box) -> Box:
    return Box.spanning(np.multiply(box.spans, _CELL))
