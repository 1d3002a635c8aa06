"""Resample a volume so that nuclei have the size that the model knows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend, get_backend
from bigcount.blockwise.run import Reader
from bigcount.geometry import Box, Lengths, Shape, as_lengths, as_shape

_SLAB_VOXELS = 2**26  # the most input held at once, however large the nuclei


@dataclass(frozen=True)
class Scale:
    """Two grids with the same outer faces: the input's, and the model's."""

    input_shape: Shape
    model_shape: Shape

    @classmethod
    def fit(cls, shape: Shape, diameter_voxels: Lengths, model_diameter: float) -> Scale:
        sizes = zip(shape, diameter_voxels, strict=True)
        return cls(shape, as_shape(max(round(size * model_diameter / across), 1) for size, across in sizes))

    @property
    def step(self) -> Lengths:
        """Input voxels in one model voxel."""
        return as_lengths(a / b for a, b in zip(self.input_shape, self.model_shape, strict=True))

    def to_input(self, points: NDArray[np.floating]) -> NDArray[np.floating]:
        """Map (n, 3) positions from the model's grid to the input's."""
        return np.clip((points + 0.5) * self.step - 0.5, 0, np.array(self.input_shape) - 1)

    def source(self, box: Box) -> Box:
        """Return the input voxels that a box of model voxels is made from."""
        voxels = [self.taps(axis, box)[0] for axis in range(3)]
        return Box(as_shape(v.min() for v in voxels), as_shape(v.max() + 1 for v in voxels))

    def nearest(self, axis: int, box: Box) -> NDArray[np.intp]:
        """Return the input voxel in which each of a box's positions on an axis lies."""
        return (2 * np.arange(*box.spans[axis]) + 1) * self.input_shape[axis] // (2 * self.model_shape[axis])

    def taps(self, axis: int, box: Box) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Return input positions and their weights, (taps, n) each, for a box's n positions on an axis.

        The kernel is a triangle, widened when shrinking so that every input voxel contributes.
        """
        step = self.step[axis]
        radius = max(step, 1)
        centres = (np.arange(*box.spans[axis]) + 0.5) * step - 0.5
        voxels = np.floor(centres - radius).astype(np.intp) + 1 + np.arange(math.ceil(2 * radius))[:, None]
        weights = np.maximum(1 - abs(voxels - centres) / radius, 0)
        # The builtin sum adds in one order; NumPy's would depend on the size of the box.
        return np.clip(voxels, 0, self.input_shape[axis] - 1), (weights / sum(weights)).astype(np.float32)


def resample_axis(backend: Backend, voxels: Array, scale: Scale, axis: int, box: Box, start: int) -> Array:
    """Resample one axis of float32 ``voxels``, which begin at input position ``start``, onto ``box``.

    Each voxel is a sum in a fixed order, so its bits do not depend on the box that it is computed in.
    """
    positions, weights = map(backend.xp.asarray, scale.taps(axis, box))
    weights = weights.reshape(len(weights), -1, *[1] * (2 - axis))
    total = voxels.take(positions[0] - start, axis) * weights[0]
    for tap in range(1, len(weights)):
        total += voxels.take(positions[tap] - start, axis) * weights[tap]
    return total


def resample(backend: Backend, voxels: Array, scale: Scale) -> Array:
    for axis in (1, 2, 0):
        voxels = resample_axis(backend, voxels, scale, axis, Box.of(scale.model_shape), 0)
    return voxels


def regrid(voxels: NDArray[np.float32], shape: Shape) -> NDArray[np.float32]:
    """Resample a whole array on the CPU."""
    return np.asarray(resample(get_backend("cpu"), voxels, Scale(as_shape(voxels.shape), shape)))


def is_usable(voxels: Array) -> Array:
    """Mark the floats that are data: not NaN, not infinite, and small enough to add up in float32."""
    return abs(voxels) < np.float64(1e37)


def read_resampled(backend: Backend, read: Reader, scale: Scale, box: Box) -> Array:
    """Return a box of the model's grid as float32. Voxels that are NaN or infinite are left out of each mean."""
    source = scale.source(box)
    xp = backend.xp
    values = xp.empty((source.shape[0], *box.shape[1:]), np.float32)
    missing = None
    for slab in slabs(source):
        voxels = xp.asarray(read(slab))
        for part in slabs(slab, backend.batch_voxels):
            floats, where = voxels[part.within(slab)], part.within(source)[0]
            if floats.dtype.kind == "f" and not (usable := is_usable(floats)).all():
                floats = xp.where(usable, floats, 0)
                missing = xp.zeros_like(values) if missing is None else missing
                missing[where] = _resample_planes(backend, ~usable, scale, box, source)
            values[where] = _resample_planes(backend, floats, scale, box, source)

    image = resample_axis(backend, values, scale, 0, box, source.start[0])
    if missing is not None:
        present = 1 - resample_axis(backend, missing, scale, 0, box, source.start[0])
        image = xp.where(present > 1e-3, image / xp.maximum(present, 1e-3), -xp.inf)
    return image


def resampling_bytes(scale: Scale, box: Box, itemsize: int) -> int:
    """Return the most that ``read_resampled`` holds. Two slabs overlap, and floats may need a mask."""
    source = scale.source(box)
    held = min(source.size, 2 * max(_SLAB_VOXELS, math.prod(source.shape[1:])))
    copies = 2 if itemsize >= 4 else 1
    return itemsize * held + 4 * copies * (source.shape[0] * math.prod(box.shape[1:]) + 3 * box.size)


def slabs(box: Box, voxels: int | None = None) -> Iterator[Box]:
    """Cut a box into runs of planes with about ``voxels`` each, by default as many as may be read at once."""
    planes = max((voxels or _SLAB_VOXELS) // math.prod(box.shape[1:]), 1)
    for first in range(box.start[0], box.stop[0], planes):
        yield Box((first, *box.start[1:]), (min(first + planes, box.stop[0]), *box.stop[1:]))


def _resample_planes(backend: Backend, voxels: Array, scale: Scale, box: Box, source: Box) -> Array:
    voxels = voxels.astype(np.float32)
    for axis in (1, 2):
        voxels = resample_axis(backend, voxels, scale, axis, box, source.start[axis])
    return voxels
