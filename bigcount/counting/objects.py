"""A baseline by the rules of Fiji's 3D Objects Counter: every connected piece above a threshold is a nucleus."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Backend, is_usable
from bigcount.blockwise.run import Reader, Runner
from bigcount.counting.components import BlockCores, Cores, drop_specks, find_cores
from bigcount.counting.levels import measure_levels
from bigcount.counting.otsu import default_threshold
from bigcount.counting.plan import Growth, Measures, Plan
from bigcount.counting.scale import Scale
from bigcount.counting.survey import USUAL_DIAMETER, sample_windows
from bigcount.geometry import Box, Lengths, Shape
from bigcount.io.volume import Volume

_LEAST_VOXELS = 10
_SMALLEST = (3, 3, 3)  # about the least object
_INSIDE, _ON_FACE = 1, 2
_TILE, _USUAL_BLOCK = (16, 16, 16), (128, 256, 256)
_OTSU_WINDOWS = 128  # of the smallest size, 32³ voxels
logger = logging.getLogger("bigcount")


def measure_objects(
    runner: Runner, volume: Volume, threshold: float | None, diameter_voxels: Lengths | None, *, progress: bool
) -> Measures:
    """The diameter only tells the search for a default threshold what to look for."""
    if threshold is not None:
        return Measures(threshold, None)
    sizes = [diameter_voxels] if diameter_voxels else [USUAL_DIAMETER, _SMALLEST]
    if not (levels := next(filter(None, (measure_levels(runner, volume, s, progress=progress) for s in sizes)), None)):
        return Measures(None, None)
    sample = sample_windows(runner, volume, (1, 1, 1), _OTSU_WINDOWS, _usable_values)
    return Measures(default_threshold(sample, levels), levels.intensity, levels.height - levels.floor)


def plan_objects(shape: Shape, measures: Measures) -> Plan:
    finder = None if measures.threshold is None else _Objects(shape, measures.threshold)
    return Plan(Scale(shape, shape), _TILE, finder, Growth(127, 0), _USUAL_BLOCK)


def _usable_values(voxels: NDArray[Any], _: Box) -> NDArray[Any]:
    return voxels[is_usable(voxels)] if voxels.dtype.kind == "f" else voxels.flatten()


@dataclass(frozen=True)
class _Objects:
    shape: Shape
    threshold: float

    def source(self, block: Box) -> Box:
        return block

    def memory(self, block: Box, itemsize: int) -> int:
        return (itemsize + 90) * block.size  # any voxel may be foreground

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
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
        found = find_cores(backend, marks, 0, block, self.shape, marks if mapped else None)
        return found if mapped else drop_specks(found, _LEAST_VOXELS)

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        left_out = their_voxels = all_voxels = 0
        for cores in batches:
            large = cores.select(cores.sizes >= _LEAST_VOXELS)
            inside = large.peaks == _INSIDE
            left_out += int((~inside).sum())
            their_voxels += int(large.sizes[~inside].sum())
            all_voxels += int(large.sizes.sum())
            yield replace(large, peaks=np.full_like(large.peaks, 255)).select(inside)
        if left_out:
            share = 100 * their_voxels / all_voxels
            logger.info("Left out  %d at the faces, with %.0f%% of all objects' voxels", left_out, share)
