"""Lift the shadows that run through a light sheet, and the planes that flicker has dimmed.

The generator bears those that are fainter than the nuclei. In glowing tissue they are far deeper, and are removed:
a line of voxels whose ground lies in a narrow valley among its neighbours' is raised to their level.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bigcount.backend import get_backend, is_usable
from bigcount.blockwise.run import Runner
from bigcount.counting.calibration.survey import USUAL_DIAMETER, sample_windows
from bigcount.geometry import Box, Reader, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.resample import Resampling

_LENGTH, _WIDEST = 96, 9  # voxels: of a piece of a line that shares one ground, and of a valley
_WINDOWS = 8
_SMOOTHER = 0.04  # the share of the roughness that removing stripes must remove
_SHORTEST = 32  # voxels; in a shorter line, a nucleus could pass for the ground


@dataclass(frozen=True)
class Stripes:
    """The stripes of a volume of ``shape``. They run along ``axis``, which is None where there are none."""

    shape: Shape
    axis: int | None = None

    def source(self, box: Box) -> Box:
        """Return the voxels that ``removed`` reads for a box: whole pieces of its lines and of their neighbours."""
        if self.axis is None:
            return box
        spans, pieces = box.grow(_WIDEST - 1).intersect(Box.of(self.shape)).spans, self._pieces.source(box)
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
    around, lifts = ndimage.grey_closing(grounds, _WIDEST, mode="nearest"), np.full(grounds.shape, np.nan, np.float32)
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
