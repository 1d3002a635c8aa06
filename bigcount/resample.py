"""Resample a volume so that nuclei have the size that the model knows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend, get_backend, is_usable
from bigcount.geometry import Box, Lengths, Reader, Shape, as_lengths, as_shape

_SLAB_VOXELS = 2**26  # the most input held at once, however large the nuclei
_MOST_ZOOM = 4 / 3


@dataclass(frozen=True)
class Resampling:
    """Two grids with the same outer faces: the input's, and the model's."""

    input_shape: Shape
    model_shape: Shape
    blanks: tuple[float, ...] = ()  #: input values that are no data, as NaN and infinite ones always are

    @classmethod
    def fit(cls, shape: Shape, diameter_voxels: Lengths, model_diameter: float, cell: int = 1) -> Resampling:
        """Choose a grid of whole cells on which nuclei are about ``model_diameter`` wide.

        In a thin volume, rounding to cells would flatten or stretch them, so the other axes follow the thinnest.
        """
        cells = np.multiply(shape, model_diameter) / diameter_voxels / cell
        zoom = np.clip(max(np.rint(cells.min()), 1) / cells.min(), 1 / _MOST_ZOOM, _MOST_ZOOM) if cell > 1 else 1
        return cls(shape, as_shape(cell * np.rint(zoom * cells).clip(1)))

    @property
    def step(self) -> Lengths:
        """The input voxels in one model voxel, along z, y and x."""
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


def regrid(voxels: NDArray[Any], shape: Shape, blanks: tuple[float, ...] = ()) -> NDArray[np.float32]:
    """Resample a whole array on the CPU, as ``read_resampled`` does."""
    grid = Resampling(as_shape(voxels.shape), shape, blanks)
    return np.asarray(read_resampled(get_backend("cpu"), lambda box: voxels[box.slices], grid, Box.of(shape)))


def read_resampled(backend: Backend, read: Reader, grid: Resampling, box: Box) -> Array:
    """Return a box of the model's grid as float32. Missing voxels are left out of each mean, or give ``-inf``."""
    xp, (positions, weights) = backend.xp, grid.taps(0, box)
    arriving = _resample_planes(backend, read, grid, box)
    held: list[_Planes] = []
    result = xp.empty(box.shape, np.float32)
    # On a CPU, these runs of planes are small enough to stay in the cache.
    for part in slabs(box, 2 * backend.batch_voxels / max(grid.step[0], 1)):
        own = part.within(box)[0]
        while not held or held[-1].stop <= positions[-1, own][-1]:
            held.append(next(arriving))
        held = [planes for planes in held if planes.stop > positions[0, own][0]]
        mix = backend.interpolator(positions[:, own] - held[0].start, weights[:, own], 0)
        image = mix(xp.concatenate([planes.values for planes in held]))
        if any(planes.missing is not None for planes in held):
            missing = [xp.zeros_like(planes.values) if planes.missing is None else planes.missing for planes in held]
            present = 1 - mix(xp.concatenate(missing))
            image = xp.where(present > 1e-3, image / xp.maximum(present, 1e-3), -xp.inf)
        result[part.within(box)] = image
    return result


def reading_bytes(grid: Resampling, box: Box, itemsize: int) -> int:
    """Return the most bytes that ``read_resampled`` adds to its result: two slabs, and perhaps a mask of floats."""
    source = grid.source(box)
    held = min(source.size, 2 * max(_SLAB_VOXELS, math.prod(source.shape[1:])))
    planes = 4 * math.ceil(grid.step[0]) * math.prod(box.shape[1:]) + 4 * math.prod(source.shape[1:])
    return itemsize * held + 8 * planes


def slabs(box: Box, voxels: float | None = None) -> Iterator[Box]:
    """Cut a box into runs of planes with about ``voxels`` each, by default as many as may be read at once."""
    planes = max(int(voxels or _SLAB_VOXELS) // math.prod(box.shape[1:]), 1)
    for first in range(box.start[0], box.stop[0], planes):
        yield Box((first, *box.start[1:]), (min(first + planes, box.stop[0]), *box.stop[1:]))


class _Planes(NamedTuple):
    """Planes of the input, resampled along y and x."""

    start: int
    stop: int
    values: Array
    missing: Array | None  #: the share of each that was no data, unless that is 0 everywhere


def _resample_planes(backend: Backend, read: Reader, grid: Resampling, box: Box) -> Iterator[_Planes]:
    xp, source = backend.xp, grid.source(box)
    taps = {axis: grid.taps(axis, box) for axis in (1, 2)}
    along_y, along_x = (
        backend.interpolator(at - source.start[axis], weights, axis) for axis, (at, weights) in taps.items()
    )
    for slab in slabs(source):
        voxels = xp.asarray(read(slab))
        for part in slabs(slab, backend.batch_voxels * min(math.prod(grid.step[1:]), 1)):
            values, missing = voxels[part.within(slab)], None
            usable = is_usable(values) if values.dtype.kind == "f" else None
            for blank in grid.blanks:
                usable = values != blank if usable is None else usable & (values != blank)
            if usable is not None and not usable.all():
                values, missing = xp.where(usable, values, 0), along_x(along_y((~usable).astype(np.float32)))
            yield _Planes(*part.spans[0], along_x(along_y(values.astype(np.float32))), missing)
