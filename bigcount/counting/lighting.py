"""Even out the lighting: scale each place by its own brightness, and remove the stripes of a light sheet.

The image is averaged over cells about half a nucleus wide. The darkest cell nearby is the *ground* of a place, and
its *span* runs from there to the brightest. Both follow from the voxels within ``REACH``, so no block can change them.

The generator tolerates stripes that are fainter than the nuclei. In glowing tissue they are far deeper, and are
removed: a line of voxels whose ground lies in a narrow valley among its neighbours' is raised to their level.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bigcount.backend import Array, Backend, get_backend, is_usable
from bigcount.blockwise.run import Runner
from bigcount.counting.calibration.survey import USUAL_DIAMETER, sample_windows
from bigcount.geometry import Box, Reader, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.networks.model import CELL, INPUT_ZERO
from bigcount.resample import Resampling, slabs

REACH = 7 * CELL // 2  #: voxels: two cells for extremes and medians, one to spread them, and half to interpolate
# A voxel's height over the ground is measured against the span plus this share of a typical nucleus's contrast.
# So places without nuclei stay faint, while nuclei in a tenth of the light still look like nuclei.
_FLOOR = 0.25
_DEEPEST = 1.25  # contrasts by which the median level of a place may lie above its ground
_WIDEST = 6  # contrasts in a span
_MISSING = np.float32("-inf")
_KNEE = 0.9  # the height that takes half of the bytes above the ground; brighter things are compressed

_LENGTH, _VALLEY = 96, 9  # voxels: of a piece of a line that shares one ground, and of the valley that a stripe makes
_WINDOWS = 8
_SMOOTHER = 0.04  # the share of the roughness that removing stripes must remove
_SHORTEST = 32  # voxels; in a shorter line, a nucleus could pass for the ground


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
        """Return each known cell's height over its neighbours along every axis: none at edges, ramps and sheets."""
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


@dataclass(frozen=True)
class Stripes:
    """The stripes of a volume of ``shape``. They run along ``axis``, which is None where there are none."""

    shape: Shape
    axis: int | None = None

    def source(self, box: Box) -> Box:
        """Return the voxels that ``removed`` reads for a box: whole pieces of its lines and of their neighbours."""
        if self.axis is None:
            return box
        spans, pieces = box.grow(_VALLEY - 1).intersect(Box.of(self.shape)).spans, self._pieces.source(box)
        spans[self.axis] = self._cuts[pieces.start[self.axis]], self._cuts[pieces.stop[self.axis]]
        return Box.spanning(spans)

    def removed(self, read: Reader, blanks: tuple[float, ...] = ()) -> Reader:
        """Return a reader of the volume without its stripes. A voxel comes out the same in any box.

        ``blanks`` and 0 are no data, and stay as they are.
        """
        if (axis := self.axis) is None:
            return read

        def read_evenly(box: Box) -> NDArray[np.float32]:
            source = self.source(box)
            voxels, cuts = read(source), self._cuts - source.start[axis]
            pieces = np.split(voxels, cuts[(cuts > 0) & (cuts < source.shape[axis])], axis)
            lines = [slice(None) if along == axis else part for along, part in enumerate(box.within(source))]
            lifts = np.stack([_lifts(piece, axis, blanks) for piece in pieces], axis)[*lines]
            positions, weights = self._pieces.taps(axis, box)
            spread = get_backend("cpu").interpolator(positions - positions.min(), weights, axis)
            evened = spread(np.nan_to_num(lifts))
            if np.isnan(lifts).any():
                evened /= np.maximum(spread(np.isfinite(lifts).astype(np.float32)), np.float32(1e-6))
            evened *= _is_data(voxels := voxels[box.within(source)], blanks)
            with np.errstate(over="ignore"):  # what float32 cannot hold is no data
                return np.asarray(np.add(evened, voxels, out=evened, casting="unsafe"))

        return read_evenly

    def memory(self, box: Box, itemsize: int) -> int:
        """Return the most bytes that reading a box adds: its source, a sorted piece, and the lifts."""
        return 0 if self.axis is None else (itemsize + 6) * self.source(box).size + 12 * box.size

    @property
    def _pieces(self) -> Resampling:
        """The resampling from a grid with one value for each piece of a line to the volume's."""
        sides = (max(round(size / _LENGTH), 1) if axis == self.axis else size for axis, size in enumerate(self.shape))
        return Resampling(as_shape(sides), self.shape)

    @property
    def _cuts(self) -> NDArray[np.int64]:
        assert self.axis
        pieces = self._pieces.input_shape[self.axis]
        return np.arange(pieces + 1) * self.shape[self.axis] // pieces


def find_stripes(runner: Runner, volume: Volume) -> int | None:
    """Return the axis along which removing stripes makes a few windows smoother, if there is one."""
    before, after = np.sum(sample_windows(runner, volume, USUAL_DIAMETER, _WINDOWS, _roughnesses), axis=0)
    gained = (1 - _SMOOTHER) * before - after
    return 1 + int(gained.argmax()) if gained.max() > 0 else None


def _is_data(voxels: NDArray[Any], blanks: tuple[float, ...] = ()) -> NDArray[np.bool_]:
    return np.asarray(functools.reduce(np.logical_and, (voxels != b for b in (0, *blanks)), is_usable(voxels)))


def _lifts(piece: NDArray[Any], axis: int, blanks: tuple[float, ...] = ()) -> NDArray[np.float32]:
    """Return how deep each line's ground, its lower quartile, lies in a valley; or NaN if it has too few data."""
    is_data, ordered = _is_data(piece, blanks), np.full(piece.shape, np.inf, np.float32)
    np.copyto(ordered, piece, "unsafe", where=is_data)
    ordered.sort(axis)
    counts = is_data.sum(axis, keepdims=True)
    grounds = np.where(counts >= _SHORTEST, np.take_along_axis(ordered, counts // 4, axis), -np.inf).squeeze(axis)
    around, lifts = ndimage.grey_closing(grounds, _VALLEY, mode="nearest"), np.full(grounds.shape, np.nan, np.float32)
    np.subtract(around, grounds, out=lifts, where=np.isfinite(grounds))
    return lifts


def _roughnesses(voxels: NDArray[Any], _: Box) -> NDArray[np.float64]:
    """Sum the steps between a window's lines along y, and along x: as they are, and without stripes."""
    image, sums = np.where(_is_data(voxels), voxels.astype(np.float64), np.nan), np.zeros((2, 2))
    for axis in (1, 2):
        lifts = np.expand_dims(np.nan_to_num(_lifts(voxels, axis)), axis)
        for across in (0, 3 - axis):
            steps = np.diff(image, axis=across)
            sums[:, axis - 1] += np.nansum(abs(steps)), np.nansum(abs(steps + np.diff(lifts, axis=across)))
    return sums
