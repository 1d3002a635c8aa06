"""A baseline by the rules of Fiji's 3D Objects Counter: every connected piece above a threshold is a nucleus."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Backend
from bigcount.blockwise.run import Reader, Runner
from bigcount.counting.calibrate import sample_intensity
from bigcount.counting.components import BlockCores, Cores, drop_specks, find_cores
from bigcount.counting.levels import measure_levels
from bigcount.counting.otsu import default_threshold
from bigcount.counting.plan import Plan
from bigcount.counting.scale import Scale, is_usable
from bigcount.counting.survey import USUAL_DIAMETER, sample_windows
from bigcount.geometry import Box, Lengths, Shape
from bigcount.io.volume import Volume

_LEAST_VOXELS = 10
_INSIDE, _ON_FACE = 1, 2
_TILE, _USUAL_BLOCK = (16, 16, 16), (128, 256, 256)  # any voxel may be foreground, at some 70 bytes each
_OTSU_WINDOWS = 128  # of the smallest size, 32³ voxels
logger = logging.getLogger("bigcount")


def plan_objects(
    runner: Runner, volume: Volume, threshold: float | None, diameter_voxels: Lengths | None, *, progress: bool
) -> Plan:
    """The diameter only tells the search for a default threshold what to look for."""
    intensity = None
    if threshold is None:
        size = diameter_voxels or USUAL_DIAMETER
        windows, intensity = sample_intensity(runner, volume, size, progress=progress)
        if levels := measure_levels(runner, volume, size, windows):
            sample = sample_windows(runner, volume, (1, 1, 1), _OTSU_WINDOWS, _usable_values)
            threshold = default_threshold(sample, levels)
        else:
            logger.warning("Nothing stands out from the noise; check --channel, or pass --diameter or --threshold.")
    finder = None if threshold is None else _Objects(volume.shape, threshold)
    return Plan(Scale(volume.shape, volume.shape), _TILE, threshold, intensity, finder, _USUAL_BLOCK)


def _usable_values(voxels: NDArray[Any], _: Box) -> NDArray[Any]:
    return voxels[is_usable(voxels)] if voxels.dtype.kind == "f" else voxels.flatten()


@dataclass(frozen=True)
class _Objects:
    shape: Shape
    threshold: float

    def source(self, block: Box) -> Box:
        return block

    def find(self, backend: Backend, block: Box, read: Reader) -> BlockCores:
        voxels = backend.xp.asarray(read(block))
        if voxels.dtype == np.float16:  # too narrow to hold every threshold
            voxels = voxels.astype(np.float32)
        mask = voxels >= self.threshold
        if voxels.dtype.kind == "f":
            mask &= is_usable(voxels)
        # An object's peak then tells whether it touches a face. All voxels of the others weigh the same.
        marks = mask.astype(np.uint8) * _ON_FACE
        inside = Box.of(self.shape).grow(-1).intersect(block).within(block)
        marks[inside] = mask[inside].astype(np.uint8) * _INSIDE
        return drop_specks(find_cores(backend, marks, 0, block, self.shape), _LEAST_VOXELS)

    def accept(self, cores: Cores) -> Cores:
        large = cores.select(cores.sizes >= _LEAST_VOXELS)
        objects = large.select(large.peaks == _INSIDE)
        if left_out := len(large.sizes) - len(objects.sizes):
            share = 1 - objects.sizes.sum() / large.sizes.sum()
            logger.info("Left out  %d at the faces, with %.0f%% of all objects' voxels", left_out, 100 * share)
        return Cores(objects.sums, np.full_like(objects.peaks, 255))
