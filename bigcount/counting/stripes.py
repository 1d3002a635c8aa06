"""Lift the shadows that run through a light sheet, and the planes that flicker has dimmed.

The generator bears those that are fainter than the nuclei. In glowing tissue they are far deeper, and are divided out:
a line of voxels whose ground lies in a narrow valley among its neighbours' is raised to their level.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bigcount.backend import get_backend, is_usable
from bigcount.blockwise.run import Reader, Runner
from bigcount.counting.scale import Scale
from bigcount.counting.survey import USUAL_DIAMETER, sample_windows
from bigcount.geometry import Box, Shape, as_shape
from bigcount.io.volume import Volume

_LENGTH, _WIDEST = 96, 9  # voxels: of a piece of a line that shares one ground, and of a valley
_MOST_GAIN = 2
_WINDOWS = 8
_SMOOTHER = 0.04  # the share of the roughness that dividing out stripes must remove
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

    def removed(self, read: Reader) -> Reader:
        """Return a reader of the volume without its stripes. A voxel comes out the same in any box."""
        if (axis := self.axis) is None:
            return read

        def read_evenly(box: Box) -> NDArray[np.float32]:
            source = self.source(box)
            voxels, cuts = read(source), self._cuts - source.start[axis]
            pieces = np.split(voxels, cuts[(cuts > 0) & (cuts < source.shape[axis])], axis)
            gains = np.stack([_gains(piece, axis) for piece in pieces], axis)
            lines = [slice(None) if along == axis else part for along, part in enumerate(box.within(source))]
            positions, weights = self._pieces.taps(axis, box)
            gains = get_backend("cpu").mixer(positions - positions.min(), weights, axis)(gains[*lines].copy())
            with np.errstate(over="ignore"):  # what float32 cannot hold is no data
                return np.multiply(gains, voxels[box.within(source)], out=gains, casting="unsafe")

        return read_evenly

    def memory(self, box: Box, itemsize: int) -> int:
        """Return the most bytes that reading a box adds: its source, a sorted piece, and the gains."""
        return 0 if self.axis is None else (itemsize + 4) * self.source(box).size + 8 * box.size

    @property
    def _pieces(self) -> Scale:
        """From a grid with one value for each piece of a line, to the volume's."""
        sides = (max(round(size / _LENGTH), 1) if axis == self.axis else size for axis, size in enumerate(self.shape))
        return Scale(as_shape(sides), self.shape)

    @property
    def _cuts(self) -> NDArray[np.int64]:
        assert self.axis
        pieces = self._pieces.input_shape[self.axis]
        return np.arange(pieces + 1) * self.shape[self.axis] // pieces


def find_stripes(runner: Runner, volume: Volume) -> int | None:
    """Return the axis along which dividing out stripes makes a few windows smoother, if there is one."""
    before, after = np.sum(sample_windows(runner, volume, USUAL_DIAMETER, _WINDOWS, _roughnesses), axis=0)
    gained = (1 - _SMOOTHER) * before - after
    return 1 + int(gained.argmax()) if gained.max() > 0 else None


def _gains(piece: NDArray[Any], axis: int) -> NDArray[np.float32]:
    """Return the factor that raises each line's ground, its lower quartile, out of a valley among its neighbours'."""
    grounds = np.sort(piece, axis).take(piece.shape[axis] // 4, axis)
    grounds = np.where(is_usable(grounds), grounds, 0).astype(np.float32)
    around, gains = ndimage.grey_closing(grounds, _WIDEST, mode="nearest"), np.ones(grounds.shape, np.float32)
    # A far darker line is no shadow, but a gap in the tissue.
    np.divide(around, grounds, out=gains, where=(grounds > 0) & (around <= _MOST_GAIN * grounds))
    return gains


def _roughnesses(voxels: NDArray[Any], _: Box) -> NDArray[np.float64]:
    """Sum the steps between a window's lines along y, and along x: as they are, and without stripes."""
    image, sums = np.where(is_usable(voxels), voxels, 0).astype(np.float64), np.zeros((2, 2))
    for axis in (1, 2):
        if image.shape[axis] >= _SHORTEST:
            lines, gains = np.moveaxis(image, axis, 2), _gains(image, axis)[..., None]
            for each, by in ((lines, gains), (lines.swapaxes(0, 1), gains.swapaxes(0, 1))):
                steps = (each[1:] - each[:-1], each[1:] * (by[1:] / by[:-1]) - each[:-1])
                sums[:, axis - 1] += [abs(step).sum() for step in steps]
    return sums
