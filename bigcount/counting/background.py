"""Tell plain background from places where a nucleus could be, for far less than the generator costs.

The image is averaged onto cells half a nucleus wide. A cell has relief if it differs from the cells around it by
more than noise does, and by more than a hair. The distance map is 0 wherever no cell nearby has relief. That rule
holds at every voxel, so leaving out a box or a block without relief cannot change the answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend
from bigcount.blockwise.run import Reader
from bigcount.counting.intensity import Intensity
from bigcount.counting.scale import Scale, read_resampled
from bigcount.geometry import Box, Shape, as_shape

_CELLS_ACROSS = 2
_SMOOTHING, _REACH = 1.5, 2  # cells: σ and reach of the surroundings
# Of a nucleus's brightness, and of the noise averaged over one nucleus. Faint nuclei that the generator still
# finds have more relief than both, and plain noise has less.
_LEAST_SHARE, _LEAST_SIGMAS = 0.004, 5.5


@dataclass(frozen=True)
class Relief:
    cells: Scale  #: from the grid that is read, onto the cells
    model_shape: Shape
    background: float
    levels: tuple[float, ...]  #: above the background
    least: tuple[float, ...]  #: the relief that counts, at each of them

    @classmethod
    def fit(
        cls,
        shape: Shape,
        model_shape: Shape,
        model_diameter: float,
        intensity: Intensity,
        noise: Sequence[Sequence[float]],
    ) -> Relief:
        """Look at voxels on a grid of ``shape``, for a model whose grid has the same outer faces."""
        cells = np.clip(np.rint(np.multiply(model_shape, _CELLS_ACROSS / model_diameter)), 1, shape)
        hair = _LEAST_SHARE * (intensity.nucleus - intensity.background)
        levels = tuple(level - intensity.background for level in noise[0])
        least = tuple(max(hair, _LEAST_SIGMAS * sigma) for sigma in noise[1])
        return cls(Scale(shape, as_shape(cells)), model_shape, intensity.background, levels, least)

    def source(self, block: Box) -> Box:
        return self.cells.source(self._seen(block))

    def near(self, backend: Backend, read: Reader, block: Box) -> Array | bool:
        """Mark a block's voxels that have relief nearby, or return one bool for all of them."""
        xp, seen = backend.xp, self._seen(block)
        level = read_resampled(backend, read, self.cells, seen)
        level = xp.where(xp.isfinite(level), level - np.float32(self.background), 0)
        around = backend.ndimage.gaussian_filter(level, _SMOOTHING, mode="nearest", truncate=_REACH / _SMOOTHING)
        least = xp.interp(around, xp.asarray(np.array(self.levels)), xp.asarray(np.array(self.least)))
        relief = backend.ndimage.maximum_filter(abs(level - around) - least, 3) > 0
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
