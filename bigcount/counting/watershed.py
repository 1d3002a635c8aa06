"""A baseline: the distance-transform watershed.

A watershed floods one basin from each marker, so the table follows from the markers alone and the flood is never
run. Every step up to the markers has a bounded reach, which a halo makes exact. Lengths here are voxels of a grid
on which nuclei are round and ``_DIAMETER`` wide; resampling onto it takes care of anisotropy.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend, get_backend
from bigcount.blockwise.run import Reader, Runner
from bigcount.blockwise.tiling import choose_tile
from bigcount.counting.components import NO_BLOCK_CORES, BlockCores, Cores, find_cores
from bigcount.counting.levels import measure_levels
from bigcount.counting.otsu import default_threshold
from bigcount.counting.plan import Growth, Measures, Plan
from bigcount.counting.scale import Scale, read_resampled, reading_bytes
from bigcount.counting.survey import sample_windows
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.volume import Volume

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


def measure_watershed(
    runner: Runner, volume: Volume, threshold: float | None, diameter: Lengths, *, progress: bool
) -> Measures:
    """Find the level around the nuclei and, unless one is given, the threshold."""
    if not (levels := measure_levels(runner, volume, diameter, progress=progress)):
        return Measures(threshold, None)
    if threshold is None:
        look = functools.partial(_filtered_values, diameter, levels.ground)
        threshold = default_threshold(sample_windows(runner, volume, diameter, _OTSU_WINDOWS, look), levels)
    return Measures(threshold, levels.intensity, levels.height - levels.floor)


def plan_watershed(shape: Shape, diameter: Lengths, measures: Measures) -> Plan:
    scale = Scale.fit(shape, diameter, _DIAMETER)
    finder = None
    if measures.intensity and measures.threshold is not None:
        finder = _Watershed(scale, measures.intensity.background, measures.threshold)
    return Plan(scale, choose_tile(scale.model_shape, scale.step, 1), finder, Growth(127, _DIAMETER))


def _filtered_values(diameter: Lengths, ground: float, voxels: NDArray[Any], window: Box) -> NDArray[Any]:
    backend = get_backend("cpu")  # on every device, so that all of them arrive at one threshold
    scale = Scale.fit(window.shape, diameter, _DIAMETER)
    image = read_resampled(backend, lambda box: voxels[box.slices], scale, Box.of(scale.model_shape))
    return np.array(_filter(backend, image, ground)[::2, ::2, ::2])


@dataclass(frozen=True)
class _Watershed:
    scale: Scale
    ground: float
    threshold: float

    def source(self, block: Box) -> Box:
        return self.scale.source(self._around(block, _HALO))

    def memory(self, block: Box, itemsize: int) -> int:
        seen = self._around(block, _HALO)
        piece = min(seen.size, (_PIECE + 2 * _DEEPEST) ** 3)
        return max(
            reading_bytes(self.scale, seen, itemsize) + 4 * seen.size, 32 * seen.size, 10 * seen.size + 60 * piece
        )

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        seen, near = self._around(block, _HALO), self._around(block, _MARKER_HALO)
        image = read_resampled(backend, read, self.scale, seen)
        # The filter at most doubles a rise above the ground. The margin is for rounding.
        brightest = max(float(image.max()), self.ground)
        if 2 * brightest - self.ground + 1e-4 * (abs(brightest) + abs(self.ground)) < self.threshold:
            return NO_BLOCK_CORES
        image = _filter(backend, image, self.ground)
        mask = _close_holes(backend, image >= self.threshold)[near.within(seen)]
        markers = _markers(backend, _smooth(backend, _depth(backend, mask), *_FINE))
        body = mask[block.within(near)].astype(np.uint8) * 255 if mapped else None
        return find_cores(backend, markers[block.within(near)], 0, block, self.scale.model_shape, body)

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        return iter(batches)

    def _around(self, block: Box, halo: int) -> Box:
        return block.grow(halo).intersect(Box.of(self.scale.model_shape))


def _smooth(backend: Backend, image: Array, sigma: float, reach: int) -> Array:
    return backend.ndimage.gaussian_filter(image, sigma, mode="nearest", truncate=reach / sigma)


def _filter(backend: Backend, image: Array, ground: float) -> Array:
    """Smooth, and deepen the gaps that haze fills between nuclei with an unsharp mask. Flat areas keep their level."""
    # Margins and missing voxels are raised to the ground, or the unsharp mask would draw a bright rim along them.
    image = _smooth(backend, backend.xp.maximum(image, ground), *_FINE)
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
