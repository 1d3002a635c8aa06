"""A baseline: the distance-transform watershed.

A watershed floods one basin from each marker, so the table follows from the markers alone and the flood is never
run. Every step up to the markers has a bounded reach, which a halo makes exact. Lengths here are voxels of a grid
on which nuclei are round and ``_DIAMETER`` wide; resampling onto it takes care of anisotropy.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend, get_backend
from bigcount.blockwise.run import Runner
from bigcount.blockwise.tiling import choose_tile
from bigcount.counting.calibration import Calibration
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.survey import calibrate_baseline, sample_windows
from bigcount.counting.cores import NO_BLOCK_CORES, BlockCores, find_cores
from bigcount.counting.methods import Method
from bigcount.geometry import Box, Lengths, Reader, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.measuring.labels import LabelGrowth
from bigcount.resample import Resampling, read_resampled, reading_bytes, regrid
from bigcount.results.result import MethodInfo

if TYPE_CHECKING:
    from bigcount.counting.options import Options

_DIAMETER = 10
_FINE, _BROAD = (0.8, 2), (3.0, 6)  # Gaussians: σ and reach
_HOLE = 4  # the widest dark spot that is closed
_DEEPEST = 8  # the distance transform stops here
_SHALLOWEST = 1.2  # the smoothed depth of a speck with about a twentieth of a nucleus's volume
_APART = 3  # a marker is the deepest place within this reach
_SUMMIT = 0.3  # a marker's neighbours that are at most this much shallower refine its position
_MARKER_HALO = _DEEPEST + _FINE[1] + _APART + 1
_HALO = _FINE[1] + _BROAD[1] + _HOLE + _MARKER_HALO
_PIECE = 160  # the longest side of one distance transform, without its margins
_OTSU_WINDOWS = 32


@dataclass(frozen=True)
class Watershed(Method):
    """The watershed baseline, fitted to one volume."""

    INFO = MethodInfo(
        "baseline",
        "The volume was resampled to make nuclei round, smoothed, sharpened and thresholded at {threshold}. Each "
        "local maximum of the smoothed Euclidean distance transform, the marker of a watershed basin, was one "
        "nucleus, except for specks.",
    )
    SAMPLED_CELL = 48, 2
    growth = LabelGrowth(127, _DIAMETER)

    background: float  #: the intensity around the nuclei

    @classmethod
    def calibrate(
        cls, runner: Runner, volume: Volume, options: Options, diameter: Lengths | None, sampler: Callable[[], Sampler]
    ) -> Calibration:
        assert diameter

        def sample(background: float) -> list[NDArray[Any]]:
            look = functools.partial(_filtered_values, diameter, background)
            return sample_windows(runner, volume, diameter, _OTSU_WINDOWS, look)

        return calibrate_baseline(runner, volume, Calibration(diameter, options.threshold), sample, options.progress)

    @classmethod
    def fit(cls, shape: Shape, calibration: Calibration, options: Options) -> Self:
        assert calibration.diameter_voxels
        assert calibration.intensity
        grid = Resampling.fit(shape, calibration.diameter_voxels, _DIAMETER)
        return cls(grid, calibration.threshold or 0.0, calibration.intensity.background)

    @property
    def tile(self) -> Shape:
        return choose_tile(self.grid.model_shape, self.grid.step, 1)

    def source(self, block: Box) -> Box:
        return self.grid.source(self._around(block, _HALO))

    def memory(self, block: Box, itemsize: int) -> int:
        seen = self._around(block, _HALO)
        piece = min(seen.size, (_PIECE + 2 * _DEEPEST) ** 3)
        return max(
            reading_bytes(self.grid, seen, itemsize) + 4 * seen.size, 32 * seen.size, 10 * seen.size + 60 * piece
        )

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        seen, near = self._around(block, _HALO), self._around(block, _MARKER_HALO)
        image = read_resampled(backend, read, self.grid, seen)
        # The filter at most doubles a rise above the background. The margin is for rounding.
        brightest = max(float(image.max()), self.background)
        if 2 * brightest - self.background + 1e-4 * (abs(brightest) + abs(self.background)) < self.threshold:
            return NO_BLOCK_CORES
        image = _filter(backend, image, self.background)
        mask = _close_holes(backend, image >= self.threshold)[near.within(seen)]
        markers = _markers(backend, _smooth(backend, _depth(backend, mask), *_FINE))
        body = mask[block.within(near)].astype(np.uint8) * 255 if mapped else None
        return find_cores(backend, markers[block.within(near)], 0, block, self.grid.model_shape, body)

    def _around(self, block: Box, halo: int) -> Box:
        return block.grow(halo).intersect(Box.of(self.grid.model_shape))


def _filtered_values(diameter: Lengths, background: float, voxels: NDArray[Any], window: Box) -> NDArray[Any]:
    backend = get_backend("cpu")  # on every device, so that all of them arrive at one threshold
    image = regrid(voxels, Resampling.fit(window.shape, diameter, _DIAMETER).model_shape)
    return np.array(_filter(backend, image, background)[::2, ::2, ::2])


def _smooth(backend: Backend, image: Array, sigma: float, reach: int) -> Array:
    return backend.ndimage.gaussian_filter(image, sigma, mode="nearest", truncate=reach / sigma)


def _filter(backend: Backend, image: Array, background: float) -> Array:
    """Smooth, and deepen the gaps that haze fills between nuclei with an unsharp mask. Flat areas keep their level."""
    # Margins and missing voxels are raised to the background, or the unsharp mask would give them a bright rim.
    image = _smooth(backend, backend.xp.maximum(image, background), *_FINE)
    return image + (image - _smooth(backend, image, *_BROAD))


def _close_holes(backend: Backend, mask: Array) -> Array:
    """Add the voxels with foreground nearby in all six directions. Unlike a closing, this joins no neighbours."""
    enclosed = backend.xp.ones_like(mask)
    for axis, sign in itertools.product(range(3), (1, -1)):
        shadow = mask.copy()
        source, target = (backend.xp.moveaxis(array, axis, 0)[::sign] for array in (mask, shadow))
        for step in range(1, _HOLE + 1):
            target[step:] |= source[:-step]
        enclosed &= shadow
    return enclosed


def _depth(backend: Backend, mask: Array) -> Array:
    """Return the distance to the background or to the outside, up to ``_DEEPEST``."""
    xp, whole = backend.xp, Box.of(mask.shape)
    depth = xp.zeros(mask.shape, np.float32)
    # In pieces, because SciPy takes some 50 bytes a voxel and cuCIM pads its input to a cube.
    for piece in whole.split(as_shape(np.ceil(whole.shape / np.ceil(np.divide(whole.shape, _PIECE))))):
        if mask[piece.slices].any():
            seen = piece.grow(_DEEPEST).intersect(whole)
            distance = backend.distance(xp.pad(mask[seen.slices], 1))
            depth[piece.slices] = xp.minimum(distance[piece.within(seen.grow(1))], _DEEPEST)
    return depth


def _markers(backend: Backend, depth: Array) -> Array:
    """Return the depth on the summit around each marker, as uint8 with 255 for ``_DEEPEST``, and 0 elsewhere."""
    xp, dilate = backend.xp, backend.ndimage.maximum_filter
    # A cube with a layer added to each face is nearly a ball, and far cheaper.
    cube = dilate(depth, 2 * _APART - 1)
    deepest = functools.reduce(xp.maximum, (dilate(cube, size) for size in ((3, 1, 1), (1, 3, 1), (1, 1, 3))))
    peak = dilate(depth * ((depth == deepest) & (depth >= _SHALLOWEST)), 3)
    summit = (peak > 0) & (depth >= peak - _SUMMIT)
    return xp.rint(depth * summit * (255 / _DEEPEST)).astype(np.uint8)
