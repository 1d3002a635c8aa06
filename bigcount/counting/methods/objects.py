"""A baseline by the rules of Fiji's 3D Objects Counter: every connected piece above a threshold is a nucleus."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Backend, is_usable
from bigcount.blockwise.run import Runner
from bigcount.counting.calibration import Calibration
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.survey import calibrate_baseline, sample_windows
from bigcount.counting.cores import BlockCores, Cores, find_cores
from bigcount.counting.methods import Method
from bigcount.geometry import Box, Lengths, Reader, Shape
from bigcount.io.volume import Volume
from bigcount.measuring.labels import LabelGrowth
from bigcount.resample import Resampling
from bigcount.results.result import MethodInfo

if TYPE_CHECKING:
    from bigcount.counting.options import Options

_LEAST_VOXELS = 10
_INSIDE, _ON_FACE = 1, 2
_OTSU_WINDOWS = 128  # of the smallest size, 32³ voxels
_WARNING = (
    "--method objects counts touching nuclei as one, and leaves out all that touch a face; in tissue, use the default "
    "method."
)
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Objects(Method):
    """The baseline of Fiji's 3D Objects Counter, fitted to one volume."""

    INFO = MethodInfo(
        "baseline",
        "By the rules of Fiji's 3D Objects Counter, each 26-connected set of at least 10 voxels with an intensity "
        "of {threshold} or more was one object, and objects that touched a face of the volume were left out.",
        needs_diameter=False,
        has_scores=False,
    )
    SAMPLED_CELL = 96, 24
    tile = 16, 16, 16
    usual_block = 128, 256, 256
    growth = LabelGrowth(127, 0)

    @classmethod
    def calibrate(
        cls, runner: Runner, volume: Volume, options: Options, diameter: Lengths | None, sampler: Callable[[], Sampler]
    ) -> Calibration:
        given = Calibration(diameter, options.threshold, warnings=(_WARNING,))
        if options.threshold is not None:
            return given

        def sample(_: float) -> list[NDArray[Any]]:
            return sample_windows(runner, volume, (1, 1, 1), _OTSU_WINDOWS, _usable_values)

        return calibrate_baseline(runner, volume, given, sample, options.progress)

    @classmethod
    def fit(cls, shape: Shape, calibration: Calibration, options: Options) -> Self:
        return cls(Resampling(shape, shape), calibration.threshold or 0.0)

    def sweep(self, backend: Backend, block: Box, read: Reader, thresholds: list[float]) -> Iterator[BlockCores]:
        # An object may run through the whole volume, so one that leaves the block cannot be judged.
        swept = Method.sweep(self, backend, block, read, thresholds)
        return (replace(found, cores=found.cores.select(~found.on_seams())) for found in swept)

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
        inside = Box.of(self.grid.input_shape).grow(-1).intersect(block).within(block)
        marks[inside] = mask[inside].astype(np.uint8) * _INSIDE
        found = find_cores(backend, marks, 0, block, self.grid.input_shape, marks if mapped else None)
        # Specks that no other block can add to are dropped here, so that noise cannot fill the merge.
        return found if mapped else found.select((found.cores.sizes >= _LEAST_VOXELS) | found.on_seams())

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


def _usable_values(voxels: NDArray[Any], _: Box) -> NDArray[Any]:
    return voxels[is_usable(voxels)] if voxels.dtype.kind == "f" else voxels.flatten()
