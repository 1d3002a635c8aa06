"""Tell plain background from places where a nucleus could be, for far less than the generator costs.

The image is averaged onto cells half a nucleus wide. A cell has relief if it differs from the cells around it by
more than the faintest nucleus would. The distance map is 0 wherever no cell nearby has relief. That rule holds at
every voxel, so leaving out a box or a block without relief cannot change the answer.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend
from bigcount.geometry import Box, Reader, Shape, as_shape
from bigcount.resample import Resampling, read_resampled

_CELLS_ACROSS = 2
_SMOOTHING, _REACH = 1.5, 2  # cells: σ and reach of the surroundings
_LEAST_SHARE = 0.006  # of a typical nucleus's contrast; the faintest that the generator finds have more relief

_BOX_CELL = 16  # voxels; each new shape needs new kernels, so boxes are coarse
_START_VOXELS = 2**17  # what starting on a box costs, in voxels drawn
_FULL = 0.7  # the share of a box from which no cut can pay for its halos


@dataclass(frozen=True)
class ForegroundMask:
    """Marks the places in a volume where the generator needs to run."""

    cells: Resampling  #: from the grid that is read, onto the cells
    model_shape: Shape
    min_relief: float  #: in the intensities of the input

    @classmethod
    def fit(cls, shape: Shape, model_shape: Shape, model_diameter: float, contrast: float) -> ForegroundMask:
        """Set the mask up to read a grid of ``shape``, for nuclei of ``contrast`` that are ``model_diameter`` wide."""
        cells = np.clip(np.rint(np.multiply(model_shape, _CELLS_ACROSS / model_diameter)), 1, shape)
        return cls(Resampling(shape, as_shape(cells)), model_shape, _LEAST_SHARE * contrast)

    def source(self, block: Box) -> Box:
        """Return the voxels that ``near`` reads for a block of the model's grid."""
        return self.cells.source(self._seen(block))

    def near(self, backend: Backend, read: Reader, block: Box) -> Array | bool:
        """Mark a block's voxels that have relief nearby, or return one bool for all of them."""
        xp, seen = backend.xp, self._seen(block)
        level = read_resampled(backend, read, self.cells, seen)
        level = xp.where(xp.isfinite(level), level, np.float32(0))
        around = backend.ndimage.gaussian_filter(level, _SMOOTHING, mode="nearest", truncate=_REACH / _SMOOTHING)
        relief = backend.ndimage.maximum_filter(abs(level - around), 3) > self.min_relief
        own = self._own(block)
        relief = relief[own.within(seen)]
        if relief.all() or not relief.any():
            return bool(relief.any())
        for axis in (2, 1, 0):
            relief = relief.take(xp.asarray(self._cells_of(block)[axis] - own.start[axis]), axis)
        return relief

    def _cells_of(self, block: Box) -> list[NDArray[np.intp]]:
        return [Resampling(self.cells.model_shape, self.model_shape).nearest(axis, block) for axis in range(3)]

    def _own(self, block: Box) -> Box:
        cells = self._cells_of(block)
        return Box(as_shape(along[0] for along in cells), as_shape(along[-1] + 1 for along in cells))

    def _seen(self, block: Box) -> Box:
        return self._own(block).grow(_REACH + 1).intersect(Box.of(self.cells.model_shape))


def bounding_boxes(backend: Backend, mask: Array, margin: int) -> list[Box]:
    """Return disjoint boxes that hold every true voxel, and few voxels in all once each has grown by ``margin``."""
    cells = backend.xp.pad(mask, [(0, -side % _BOX_CELL) for side in mask.shape])
    for axis in range(3):
        cells = cells.reshape(*cells.shape[:axis], -1, _BOX_CELL, *cells.shape[axis + 1 :]).any(axis=axis + 1)
    boxes = _cheapest(backend.to_host(cells), Box.of(cells.shape), margin)
    return [box.scale(_BOX_CELL).intersect(Box.of(mask.shape)) for box in boxes]


def _cheapest(cells: NDArray[np.bool_], box: Box, margin: int) -> list[Box]:
    """Shrink a box to its marked cells, and cut it where it is emptiest if that costs less."""
    places = np.argwhere(cells[box.slices]) + box.start
    if not len(places):
        return []
    box = Box.spanning(zip(places.min(axis=0), places.max(axis=0) + 1, strict=True))
    if len(places) >= _FULL * box.size or box.scale(_BOX_CELL).size < _START_VOXELS:
        return [box]
    axis = int(np.argmax(box.shape))
    start, stop = box.spans[axis]
    marked = np.bincount(places[:, axis] - start)[1:]
    at = start + 1 + np.lexsort((abs(np.linspace(-1, 1, len(marked))), marked))[0]
    halves = (Box.spanning([*box.spans[:axis], span, *box.spans[axis + 1 :]]) for span in ((start, at), (at, stop)))
    apart = [part for half in halves for part in _cheapest(cells, half, margin)]
    return min([box], apart, key=lambda cut: sum(b.scale(_BOX_CELL).grow(margin).size + _START_VOXELS for b in cut))
