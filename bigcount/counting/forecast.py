"""The dry run: plan every volume, and time a trial on the workers."""

import functools
import logging
import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Device
from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import staging_bytes
from bigcount.counting.batch import share_diameters
from bigcount.counting.calibration.survey import USUAL_DIAMETER
from bigcount.counting.count import find_in_block, log_volume
from bigcount.counting.methods import STAND_IN_BRIGHTNESS, Method
from bigcount.counting.options import Options, diameter_in_voxels
from bigcount.counting.plan import Plan, check_chunk_memory, make_plan
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, Reader, as_lengths, as_shape
from bigcount.io.output import Cache, OutputFolder
from bigcount.io.sources import Failure, require_opened
from bigcount.io.volume import Volume
from bigcount.resample import slabs
from bigcount.results.table import ROW

_PITCH = 1.25  # diameters between the nuclei of dense tissue
_TRIAL_SIDE, _TRIAL_INPUT, _MOST_TRIALS = 128, 384, 64
_ROW_BYTES = {"csv": (50, 80), "parquet": (14, 24)}  # without and with µm
_SAVED_BYTES = 55  # for each nucleus, among the finished blocks
_LABEL_BYTES, _LABEL_TIME = 600, 1.0  # for each nucleus, with the work files; and as a share of the count
_REPORT_BYTES = 5 * 10**6
_FINE_ENOUGH = 9  # voxels across a nucleus; the shipped model sees no more
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class _Planned:
    """One volume's plan, for a diameter that was given, estimated or assumed."""

    volume: Volume
    diameter_voxels: Lengths
    is_assumed: bool
    plan: Plan

    @property
    def nuclei(self) -> int:
        """How many nuclei the volume would hold as dense tissue."""
        return math.ceil(np.prod(np.divide(self.volume.shape, self.diameter_voxels) / _PITCH))

    @property
    def grid_voxels(self) -> int:
        """The number of voxels on the method's grid."""
        return math.prod(self.plan.tiling.shape)


def forecast_volumes(
    runner: Runner, volumes: list[Volume | Failure], options: Options, out: OutputFolder | None
) -> dict[str, Any]:
    """Return the blocks, memory, output size and time of a count of dense tissue, with no block reused."""
    diameters: list[Any] = [options.diameter] * len(volumes)
    if options.estimates_diameter:
        diameters = share_diameters(runner, volumes, options, Cache(), hurry=True)
    known: dict[str, _Planned] = {}
    planned, refusals = [], []
    for found, diameter in zip(volumes, diameters, strict=True):
        try:
            volume = require_opened(found)
            kind = repr((volume.shape, volume.dtype, volume.chunks, volume.spacing_um, diameter))
            known[kind] = known.get(kind) or _plan(runner, volume, options, diameter)
            planned.append(known[kind])
        except BigcountError as error:
            refusals.append(error)
    if not planned:
        raise refusals[0]
    for refusal in refusals:
        logger.warning("Left out: %s", refusal)

    largest = max(planned, key=lambda each: each.grid_voxels)
    log_volume(runner, largest.volume)
    reading, computing = _time_trials(runner, largest, options)
    busy = min(runner.slots, sum(each.plan.tiling.block_count for each in planned))
    voxels_per_task = sum(each.grid_voxels for each in planned) / busy
    row_bytes, other_bytes = _ROW_BYTES[options.table], _SAVED_BYTES + _LABEL_BYTES * options.labels
    return {
        "volumes": len(planned),
        "voxels": sum(math.prod(each.volume.shape) for each in planned),
        "diameter_voxels": list(largest.diameter_voxels),
        "diameter_assumed": largest.is_assumed,
        "blocks": sum(each.plan.tiling.block_count for each in planned),
        "block": list(largest.plan.input_block),
        "device": runner.device,
        "tasks_at_once": runner.slots,
        "worker_threads": runner.resources.threads,
        "worker_bytes": max(each.plan.worker_bytes for each in known.values()),
        "worker_bytes_available": runner.resources.memory,
        "nuclei": sum(each.nuclei for each in planned),
        "client_bytes": max(each.nuclei for each in planned) * ROW.itemsize,
        "output_bytes": sum(
            each.nuclei * (row_bytes[bool(each.volume.spacing_um)] + other_bytes)
            + min(math.prod(each.volume.shape) + 2**18, _REPORT_BYTES)
            for each in planned
        ),
        "scratch_bytes": max(staging_bytes(each.volume) for each in known.values()),
        "output_bytes_available": out and _free_bytes(out.path),
        "seconds": voxels_per_task * (reading + computing) * (1 + _LABEL_TIME * options.labels),
        "reading_seconds": voxels_per_task * reading,
        "sufficient_level": None if largest.is_assumed else _sufficient_level(largest),
    }


def _plan(runner: Runner, volume: Volume, options: Options, diameter: PerAxis | None) -> _Planned:
    check_chunk_memory(runner, volume)
    voxels = as_lengths(USUAL_DIAMETER) if diameter is None else diameter_in_voxels(volume, diameter)
    method = options.method.stand_in(volume.shape, voxels, options)
    return _Planned(volume, voxels, diameter is None, make_plan(runner, volume, method, voxels, options))


def _time_trials(runner: Runner, planned: _Planned, options: Options) -> tuple[float, float]:
    """Return the seconds of reading and of computing for each voxel of the plan's grid, with all workers busy."""
    volume, tiling, method = planned.volume, planned.plan.tiling, planned.plan.method
    count = min(runner.slots, tiling.block_count, _MOST_TRIALS)
    blocks = [tiling.block_at((2 * index + 1) * tiling.block_count // (2 * count)) for index in range(count)]
    largest = tiling.largest_block()
    read_per_voxel = method.source(largest).size / largest.size
    boxes = [next(slabs(method.source(block))) for block in blocks]
    covered = sum(box.size for box in boxes) / read_per_voxel
    # Whole tiles from the inside, so that they have their halo.
    sides = np.maximum(_TRIAL_SIDE // np.array(tiling.tile), 1) * tiling.tile
    part = Box(largest.start, as_shape(np.minimum(largest.start + sides, largest.stop)))
    # It has more halo for its size than a block has, and about half of the work grows with that.
    step = math.prod(method.grid.step)
    computed = (part.size + method.source(part).size / step) / (1 + read_per_voxel / step)
    if method.source(part).size > 2 * _TRIAL_INPUT**3:  # such large nuclei take their time in resampling
        method = method.stand_in(as_shape(np.minimum(volume.shape, _TRIAL_INPUT)), planned.diameter_voxels, options)
        part = Box.of(method.grid.model_shape)
        computed = method.source(part).size / read_per_voxel
    if staging_bytes(volume):  # each stored piece is then decoded once
        pieces = (Box(box.start, as_shape(np.add(box.start, 1))).snap(volume.chunks) for box in boxes)
        boxes = [piece.intersect(Box.of(volume.shape)) for piece in pieces]
        covered = sum(box.size for box in boxes) / step
    trial = functools.partial(_trial, method, runner.device, planned.diameter_voxels, part)
    reading, computing = np.sum([times for _, times in runner.map(volume, trial, ((b, [b]) for b in boxes))], 0)
    return float(reading / covered), float(computing / count / computed)


def _trial(method: Method, device: Device, diameter: Lengths, part: Box, source: Box, read: Reader) -> list[float]:
    """Time the reading of real voxels, and the work on a part of a block that is full of drawn nuclei."""
    start = time.perf_counter()
    read(source)
    reading = time.perf_counter() - start
    tissue = functools.lru_cache(1)(functools.partial(_tissue, diameter))
    for _ in range(2):  # the first time also loads and tunes the kernels
        start = time.perf_counter()
        find_in_block(method, device, part, tissue)
    return [reading, time.perf_counter() - start]


def _tissue(diameter: Lengths, box: Box) -> NDArray[np.uint8]:
    """Draw a box of a lattice of nuclei, as dense as tissue."""
    z, y, x = (
        abs((along / across) % _PITCH - _PITCH / 2) < 0.35
        for along, across in zip(np.ogrid[box.slices], diameter, strict=True)
    )
    return np.asarray((z & y) * np.uint8(STAND_IN_BRIGHTNESS) * x)


def _sufficient_level(planned: _Planned) -> int | None:
    """Return the coarsest level of the pyramid that has shrunk no axis beyond what the model sees."""
    volume = planned.volume
    for level in range(len(volume.levels) - 1, volume.level, -1):
        shrunk = np.divide(volume.levels[level], volume.levels[volume.level])
        if ((shrunk == 1) | (shrunk * planned.diameter_voxels >= _FINE_ENOUGH)).all():
            return level
    return None


def _free_bytes(out: Path) -> int:
    return shutil.disk_usage(next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())).free
