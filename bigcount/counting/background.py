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
from bigcount.blockwise.run import Reader
from bigcount.counting.scale import Scale, read_resampled
from bigcount.geometry import Box, Shape, as_shape

_CELLS_ACROSS = 2
_SMOOTHING, _REACH = 1.5, 2  # cells: σ and reach of the surroundings
_LEAST_SHARE = 0.006  # of a typical nucleus's contrast; the faintest that the generator finds have more relief


@dataclass(frozen=True)
class Relief:
    cells: Scale  #: from the grid that is read, onto the cells
    model_shape: Shape
    least: float  #: the relief that counts

    @classmethod
    def fit(cls, shape: Shape, model_shape: Shape, model_diameter: float, contrast: float) -> Relief:
        """Look at voxels on a grid of ``shape``, for a model whose grid has the same outer faces."""
        cells = np.clip(np.rint(np.multiply(model_shape, _CELLS_ACROSS / model_diameter)), 1, shape)
        return cls(Scale(shape, as_shape(cells)), model_shape, _LEAST_SHARE * contrast)

    def source(self, block: Box) -> Box:
        return self.cells.source(self._seen(block))

    def near(self, backend: Backend, read: Reader, block: Box) -> Array | bool:
        """Mark a block's voxels that have relief nearby, or return one bool for all of them."""
        xp, seen = backend.xp, self._seen(block)
        level = read_resampled(backend, read, self.cells, seen)
        level = xp.where(xp.isfinite(level), level, np.float32(0))
        around = backend.ndimage.gaussian_filter(level, _SMOOTHING, mode="nearest", truncate=_REACH / _SMOOTHING)
        relief = backend.ndimage.maximum_filter(abs(level - around), 3) > self.least
        own = self._own(block)
        relief = relief[own.within(seen)]
        if relief.all() or not relief.any():
            return bool(relief.any())
        for axis in (2, 1, 0):
            relief = relief.take(xp.asarray(self._cells_of(block)[axis] - own.start[axis]), axis)
        return relief

    def _cells_of(self, block: Box) -> list[NDArray[np.intp]]:
        return [Scale(self.cells.model_shape, self.model_shape).nearest(axis, block) for axis in range(3)]

    def _own(self, block: Box) -> Box:
        cells = self._cells_of(block)
        return Box(as_shape(along[0] for along in cells), as_shape(along[-1] + 1 for along in cells))

    def _seen(self, block: Box) -> Box:
        return self._own(block).grow(_REACH + 1).intersect(Box.of(self.cells.model_shape))
