"""Cut a volume into blocks that fit the workers' memory, and refuse one that cannot fit."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import staging_bytes
from bigcount.blockwise.task import IDLE_BYTES
from bigcount.blockwise.tiling import Tiling, plan_tiling
from bigcount.counting.calibration.contrast import windows_at
from bigcount.counting.calibration.survey import USUAL_DIAMETER, survey_bytes
from bigcount.counting.methods import Method
from bigcount.counting.options import Options
from bigcount.errors import BigcountError, for_caller
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.text import show, show_bytes

_LABELLING_BYTES = 600 * 2**20  # for a shard of labels
_ALLOCATOR_OVERHEAD = 1.3  # the allocator keeps some of what a task has freed
_CHUNKS_AT_ONCE = 10  # that zarr decodes for one read
_MOST_BLOCKS = 10**7
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Plan:
    """A method, the blocks of its grid, and the memory that they take."""

    method: Method
    tiling: Tiling
    worker_bytes: int  #: the most that one worker will hold

    @property
    def input_block(self) -> Shape:
        """The shape of a block in input voxels."""
        return as_shape(np.rint(np.multiply(self.tiling.block, self.method.grid.step)))


def make_plan(
    runner: Runner,
    volume: Volume,
    method: Method,
    diameter: Lengths | None,
    options: Options,
    earlier: Shape | None = None,
) -> Plan:
    """Choose blocks that fit the workers' memory, for nuclei of ``diameter`` voxels.

    They are as the options ask, or else of an ``earlier`` run's shape, or else the usual ones, halved until they fit.
    """
    resources, shape, tile, step = runner.resources, method.grid.model_shape, method.tile, method.grid.step
    window = _calibration_bytes(volume, method, diameter or USUAL_DIAMETER)

    def plan_for(tiling: Tiling) -> Plan:
        block = tiling.largest_block()
        task = method.memory(block, volume.dtype.itemsize)
        if options.labels:
            task = max(task + 4 * block.size, min(_LABELLING_BYTES, 100 * math.prod(shape)))
        each = max(round(_ALLOCATOR_OVERHEAD * task), window) + _decoding_bytes(volume, method.source(block).shape)
        return Plan(method, tiling, IDLE_BYTES + min(resources.threads, tiling.block_count) * each)

    def fits(tiling: Tiling) -> bool:
        return plan_for(tiling).worker_bytes <= resources.memory

    if options.block or not earlier or not fits(tiling := Tiling(shape, tile, earlier)):
        tiling = plan_tiling(shape, tile, step, options.block or method.usual_block, runner.slots, fits)
        while not (options.block or fits(tiling) or tiling.block == tile):
            tiling = plan_tiling(shape, tile, step, as_shape(np.array(plan_for(tiling).input_block) // 2), 1)
    if earlier and tiling.block != earlier:
        reason = "--block differs" if options.block else "they need more memory"
        logger.warning("The earlier run's blocks are not reused, since %s.", for_caller(reason))
    if (plan := plan_for(tiling)).worker_bytes > resources.memory:
        remedy = "pass a smaller --block" if tiling.block != tile else "give it more memory"
        raise BigcountError(
            f"A worker needs {show_bytes(plan.worker_bytes)} for {resources.threads} block(s) of "
            f"{show(plan.input_block)} voxels at a time, but has {show_bytes(resources.memory)}; {remedy}"
            f"{', or use fewer threads' * (resources.threads > 1)}."
        )
    if tiling.block_count > _MOST_BLOCKS:
        raise BigcountError(
            f"{tiling.block_count:,} blocks are over the limit of {_MOST_BLOCKS:,}; pass a larger --block."
        )
    return plan


def check_chunk_memory(runner: Runner, volume: Volume) -> None:
    """Refuse a volume of which no worker could read even one voxel."""
    if (needed := IDLE_BYTES + _decoding_bytes(volume, (1, 1, 1))) > runner.resources.memory:
        raise BigcountError(
            f"A worker needs {show_bytes(needed)} to decode a chunk of {volume.name}, but has "
            f"{show_bytes(runner.resources.memory)}; store it in chunks smaller than {show(volume.chunks)}."
        )


def _calibration_bytes(volume: Volume, method: Method, diameter: Lengths) -> int:
    """Return the most that a task of the calibration holds: a window of the survey, or one that the generator sees."""
    itemsize = volume.dtype.itemsize
    most = survey_bytes(volume.shape, diameter, itemsize)
    if method.INFO.runs_network:
        window = max(windows_at([(0, 0, 0)], volume.shape, diameter), key=lambda box: box.size)
        on_grid = Box.of(np.minimum(np.ceil(np.divide(window.shape, method.grid.step)), method.grid.model_shape))
        most = max(most, itemsize * window.size + method.memory(on_grid, itemsize))
    return most


def _decoding_bytes(volume: Volume, read: Shape) -> int:
    """Return the most that a read of this shape takes. A chunk is held twice: as stored, and decoded."""
    sides = zip(read, volume.shape, volume.chunks, strict=True)
    touched = math.prod(min((part + 2 * chunk - 2) // chunk, -(-whole // chunk)) for part, whole, chunk in sides)
    at_once = 1 if staging_bytes(volume) else min(touched, _CHUNKS_AT_ONCE)
    return 2 * at_once * math.prod(volume.chunks) * volume.dtype.itemsize
