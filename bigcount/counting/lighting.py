"""Scale an image by the lighting of each place, so that nuclei look alike in a dim tile and in a bright one.

The image is averaged over cells about half a nucleus wide. The darkest cell nearby is the *ground* of a place, and
its *span* runs from there to the brightest. Both follow from the voxels within ``REACH``, so no block can change them.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from bigcount.backend import Array, Backend
from bigcount.geometry import Box
from bigcount.networks.layers import CELL, INPUT_ZERO
from bigcount.resample import Resampling, slabs

REACH = 7 * CELL // 2  #: voxels: two cells for extremes and medians, one to spread them, and half to interpolate
# A voxel's height over the ground is measured against the span plus this share of a typical nucleus's contrast.
# So places without nuclei stay faint, while nuclei in a tenth of the light still look like nuclei.
_FLOOR = 0.25
_DEEPEST = 1.25  # contrasts by which the median level of a place may lie above its ground
_WIDEST = 6  # contrasts in a span
_MISSING = np.float32("-inf")
_KNEE = 0.9  # the height that takes half of the bytes above the ground; brighter things are compressed


@dataclass(frozen=True, eq=False)
class Lighting:
    """The ground and the span at each cell of an image, in the image's units."""

    ground: Array
    span: Array
    means: Array  #: of the cells themselves; ``-inf`` where most of one is missing
    extremes: tuple[Array, Array]  #: the lowest and the highest mean nearby, before they are smoothed

    @classmethod
    def of(cls, backend: Backend, image: Array) -> Lighting:
        """Measure a float32 image whose sides are whole cells. Missing voxels are ``-inf``."""
        xp, means = backend.xp, _cell_sums(image) * np.float32(CELL**-3)
        if not xp.isfinite(means).all():
            present = xp.isfinite(image)
            counts = _cell_sums(present.view(np.uint8))
            means = _cell_sums(xp.where(present, image, np.float32(0))) / xp.maximum(counts, 1).astype(np.float32)
            means = xp.where(counts > CELL**3 // 4, means, _MISSING)
        top = backend.ndimage.maximum_filter(means, 5, mode="nearest")
        ground = -backend.ndimage.maximum_filter(xp.where(xp.isfinite(means), -means, means), 5, mode="nearest")
        known = xp.isfinite(top)
        ground, top = (xp.where(known, each, np.float32(0)) for each in (ground, top))
        weight = xp.maximum(_smooth(backend, known.astype(np.float32)), np.float32(1e-6))
        return cls(_smooth(backend, ground) / weight, _smooth(backend, top - ground) / weight, means, (ground, top))

    def relief(self, backend: Backend) -> Array:
        """Return how far each cell lies above its neighbours along every axis. Edges, ramps and sheets do not."""
        # Along an axis of one or two cells, each cell is its own median.
        medians = [_median(backend, self.means, axis) for axis, cells in enumerate(self.means.shape) if cells > 2]
        level = functools.reduce(backend.xp.maximum, medians or [self.ground])
        is_known = backend.xp.isfinite(level) & backend.xp.isfinite(self.means)
        return self.means[is_known] - level[is_known]

    def limited(self, backend: Backend, contrast: float, widest: float = _WIDEST) -> Lighting:
        """Bound the ground and the span, so that nuclei of ``contrast`` show beside far darker or brighter things."""
        xp, (lowest, highest) = backend.xp, self.extremes
        median = functools.reduce(functools.partial(_median, backend), range(3), self.means)
        depth = xp.maximum(median - lowest, np.float32(0))
        # Among nuclei the median level lies nearer to the lowest than to the highest. The further it lies above that,
        # the surer it is a plateau beside a drop, and the nearer the ground comes to it, up to the very edge.
        deepest = np.float32(_DEEPEST) * xp.maximum(highest - lowest - depth, np.float32(contrast))
        plateau = lowest + depth * (1 - xp.square(xp.square(deepest / xp.maximum(depth, deepest))))
        plateau = backend.ndimage.maximum_filter(xp.where(depth > deepest, plateau, _MISSING), 3, mode="nearest")
        ground = xp.maximum(self.ground, plateau)
        span = (self.span - (ground - self.ground)).clip(0, np.float32(widest * contrast))
        return replace(self, ground=ground, span=span)

    def to_bytes(self, backend: Backend, image: Array, contrast: float, box: Box | None = None) -> Array:
        """Return the image, or a box of it, as the generator sees it: ``INPUT_ZERO`` at the ground, and 0 if missing.

        ``contrast`` is a typical nucleus's height over its ground.
        """
        xp, box, cells = backend.xp, box or Box.of(image.shape), Resampling(self.span.shape, image.shape)
        along_y, along_x = (backend.interpolator(*cells.taps(axis, box), axis) for axis in (1, 2))
        knees = np.float32(_KNEE) * (self.span + np.float32(_FLOOR * contrast))
        grounds, knees = (along_y(along_x(each)) for each in (self.ground, knees))
        result = xp.empty(box.shape, np.uint8)
        for part in slabs(box, backend.batch_voxels // 4):
            along_z = backend.interpolator(*cells.taps(0, part), 0)
            height = xp.maximum(image[part.slices], np.float32(-1e37))
            height -= along_z(grounds)
            knee = along_z(knees)
            knee += abs(height)
            height /= knee
            height *= np.float32(255 - INPUT_ZERO)
            height += np.float32(INPUT_ZERO + 0.5)
            result[part.within(box)] = xp.maximum(height, np.float32(0))
        return result


def _cell_sums(image: Array) -> Array:
    """Add up each cell, in one order whatever the image's shape."""
    for axis in range(3):
        parts = [image[(slice(None),) * axis + (slice(first, None, CELL),)] for first in range(CELL)]
        image = parts[0] + parts[1]
        for part in parts[2:]:
            image += part
    return image


def _median(backend: Backend, cells: Array, axis: int) -> Array:
    """Take the median of five cells along an axis."""
    low, high, cells = backend.xp.minimum, backend.xp.maximum, backend.xp.swapaxes(cells, 0, axis)
    padded = backend.xp.concatenate([cells[:1], cells[:1], cells, cells[-1:], cells[-1:]])
    a, b, c, d = padded[:-4], padded[1:-3], padded[3:-1], padded[4:]
    one, other = high(low(a, b), low(c, d)), low(high(a, b), high(c, d))  # the middle two of these four
    return backend.xp.swapaxes(high(low(one, other), low(high(one, other), cells)), 0, axis)


def _smooth(backend: Backend, cells: Array) -> Array:
    """Filter with weights of 1, 2 and 1 along each axis."""
    for _ in range(3):
        padded = backend.xp.concatenate([cells[:1], cells, cells[-1:]])
        cells = ((padded[:-2] + padded[2:]) * np.float32(0.25) + cells * np.float32(0.5)).transpose(1, 2, 0)
    return backend.xp.ascontiguousarray(cells)
