"""Ask the workers what they can do, and cut a plan into blocks that fit them."""

from __future__ import annotations

import functools
import logging
import math
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import torch

import bigcount
from bigcount.backend import Device, choose_device
from bigcount.blockwise.resources import usable_memory
from bigcount.blockwise.run import Runner, Worker
from bigcount.blockwise.tiling import Tiling, plan_tiling
from bigcount.converting.staging import staging_bytes
from bigcount.counting.plan import Plan
from bigcount.counting.survey import USUAL_DIAMETER, survey_bytes
from bigcount.errors import BigcountError, FatalError
from bigcount.geometry import Shape, as_shape, show, show_bytes
from bigcount.io.volume import Volume

_IDLE_BYTES = 600 * 2**20  # a process with the libraries loaded
_LABELLING_BYTES = 600 * 2**20  # for a shard of labels
_WITH_FREED = 1.3  # the allocator keeps some of what a task has freed
_CHUNKS_AT_ONCE = 10  # that zarr decodes for one read
_MOST_BLOCKS = 10**7
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Workforce:
    runner: Runner
    device: Device
    versions: dict[str, str]
    #: Of the worker that has the least room for each task.
    memory: int
    threads: int

    @classmethod
    def meet(cls, runner: Runner, device: str) -> Workforce:
        """``auto`` means CUDA only if every worker has it, since one table must come from one kind of device."""
        answers = runner.on_each(functools.partial(_describe, device))
        devices, versions, memories = zip(*answers.values(), strict=True)
        require_same(*versions)
        limits = [(memory, worker.threads) for worker, memory in zip(answers, memories, strict=True)]
        memory, threads = min(limits, key=lambda limit: (limit[0] - _IDLE_BYTES) / limit[1])
        return cls(runner, "cpu" if "cpu" in devices else "cuda", versions[0], memory, threads)

    def admit(self, volume: Volume) -> Volume:
        """Refuse a volume of which no worker could read even one voxel."""
        if (needed := _IDLE_BYTES + _decoding_bytes(volume, (1, 1, 1))) > self.memory:
            raise BigcountError(
                f"A worker needs {show_bytes(needed)} to decode a chunk of {volume.name}, but has "
                f"{show_bytes(self.memory)}; store it in chunks smaller than {show(volume.chunks)}."
            )
        return volume

    def cut(self, plan: Plan, volume: Volume, asked: Shape | None, earlier: Shape | None = None) -> Tiling:
        """Choose the blocks: as ``asked`` in input voxels, or else an ``earlier`` run's, or else ones that fit."""

        def fits(tiling: Tiling) -> bool:
            return self.needs(plan, volume, tiling) <= self.memory

        shape, step = plan.scale.model_shape, plan.scale.step
        if asked or not earlier or not fits(tiling := Tiling(shape, plan.tile, earlier)):
            wished = asked or plan.usual_block
            tiling = plan_tiling(shape, plan.tile, step, wished, self.runner.slots, fits, plan.block_voxels)
            while not (asked or fits(tiling) or tiling.block == tiling.tile):
                tiling = plan_tiling(shape, plan.tile, step, as_shape(np.array(input_block(plan, tiling)) // 2), 1)
        if earlier and tiling.block != earlier:
            logger.warning(
                "The earlier run's blocks are not reused, since %s.",
                "--block differs" if asked else "they need more memory",
            )
        if not fits(tiling):
            remedy = "pass a smaller --block" if tiling.block != tiling.tile else "give it more memory"
            raise BigcountError(
                f"A worker needs {show_bytes(self.needs(plan, volume, tiling))} for {self.threads} block(s) of "
                f"{show(input_block(plan, tiling))} voxels at a time, but has {show_bytes(self.memory)}; {remedy}"
                f"{', or use fewer threads' * (self.threads > 1)}."
            )
        if tiling.block_count > _MOST_BLOCKS:
            raise BigcountError(
                f"{tiling.block_count:,} blocks are over the limit of {_MOST_BLOCKS:,}; pass a larger --block."
            )
        return tiling

    def needs(self, plan: Plan, volume: Volume, tiling: Tiling) -> int:
        """Return the most bytes that the worker will hold."""
        assert plan.finder
        block = tiling.largest_block()
        decoding = _decoding_bytes(volume, plan.finder.source(block).shape)
        at_once = min(self.threads, tiling.block_count)
        task = plan.finder.memory(block, volume.dtype.itemsize)
        window = survey_bytes(volume.shape, plan.diameter_voxels or USUAL_DIAMETER, volume.dtype.itemsize)
        if plan.is_labelled:
            task = max(task + 4 * block.size, min(_LABELLING_BYTES, 100 * math.prod(tiling.shape)))
        return _IDLE_BYTES + at_once * (max(round(_WITH_FREED * task), window) + decoding)


def require_same(*versions: dict[str, str]) -> None:
    """Another version of a library may change the last bits of a convolution, and so the table."""
    for name in versions[0]:
        if len(found := sorted({each[name] for each in versions})) > 1:
            raise FatalError(f"Workers have versions {' and '.join(found)} of {name}; install one on all of them.")


def input_block(plan: Plan, tiling: Tiling) -> Shape:
    return as_shape(round(side * step) for side, step in zip(tiling.block, plan.scale.step, strict=True))


def _decoding_bytes(volume: Volume, read: Shape) -> int:
    """A chunk is held twice: as stored, and decoded."""
    sides = zip(read, volume.shape, volume.chunks, strict=True)
    touched = math.prod(min((part + 2 * chunk - 2) // chunk, -(-whole // chunk)) for part, whole, chunk in sides)
    at_once = 1 if staging_bytes(volume) else min(touched, _CHUNKS_AT_ONCE)
    return 2 * at_once * math.prod(volume.chunks) * volume.dtype.itemsize


def _describe(asked: str, worker: Worker) -> tuple[Device, dict[str, str], int]:
    device = choose_device(asked)
    memory = min(worker.memory_limit or usable_memory(), usable_memory())
    if device == "cuda":
        memory = min(memory, torch.cuda.mem_get_info()[1])
    return device, library_versions(), memory


@functools.cache
def library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "numpy", "scipy", "dask", "zarr")}
    return {"bigcount": bigcount.__version__, **libraries}
