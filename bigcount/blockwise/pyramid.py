"""Fill pyramids from their sources, decoding each stored chunk about once.

A task reads whole shards of one level, and writes them and the coarser levels that follow from them. Where the source's
chunks do not fit such a read, they first go to a scratch copy, one layer of shards at a time.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import Load, ReadJob, filling, plan_scratch, read_from, run_jobs, shared_disk_errors
from bigcount.geometry import Box, Shape, as_shape
from bigcount.io.image import Index, StoredArray, to_box
from bigcount.io.ome_zarr import SHARD_SIDE, ContrastLimits, Layout, Pyramid, local_mean, shrink_box, write_shards
from bigcount.io.output import discard
from bigcount.io.volume import Volume

DIRECT_BYTES = 2**27  #: no task reads more, unless one shard or one stored chunk is larger
_TOLERATED_DECODES = 1.25

Frame = tuple[int, int]  #: a time point and a channel, as numbered in the output


@dataclass(frozen=True)
class FrameGroup:
    """Frames that share their stored chunks, such as the colours of an RGB plane, and so are read together."""

    frames: tuple[Frame, ...]
    volume: Volume  #: with several frames, its reads have one more axis in front


@dataclass(frozen=True)
class Done:
    """A task's share of the work, and the contrast limits of what it wrote."""

    share: float  #: of the work, in full-resolution voxels
    limits: tuple[tuple[Path, int, ContrastLimits], ...] = ()  #: with the image's folder and the channel


def write_full_resolution(
    runner: Runner, groups: Sequence[tuple[Pyramid, FrameGroup]], scratch: Path
) -> Iterator[Done]:
    """Write level 0 of each pyramid, and the levels that follow from its shards. Yield as tasks finish."""
    reads = [(pyramid, group, _direct_read(pyramid, group)) for pyramid, group in groups]
    jobs = (_writing(pyramid, 0, group, Box.of(group.volume.shape), read) for pyramid, group, read in reads if read)
    yield from run_jobs(runner, itertools.chain.from_iterable(jobs))
    for pyramid, group, read in reads:
        if not read:
            yield from _through_scratch(runner, pyramid, group, scratch)


def write_coarser_levels(runner: Runner, groups: Sequence[tuple[Pyramid, FrameGroup]]) -> None:
    """Make each level that no task could write along with the one before, by reading that one back."""
    for level in range(1, max((len(pyramid.levels) for pyramid, _ in groups), default=0)):
        jobs = (_shrinking(pyramid, level, group) for pyramid, group in groups if level < len(pyramid.levels))
        for _ in run_jobs(runner, itertools.chain.from_iterable(jobs)):
            pass


def _direct_read(pyramid: Pyramid, group: FrameGroup) -> Shape | None:
    """Return the fewest shards that a task can read from the source without much waste, if they fit in memory."""
    volume, shard = group.volume, pyramid.levels[0].shard
    read = Box.of(np.minimum(volume.chunks, volume.shape)).snap(shard).stop
    voxels = len(group.frames) * math.prod(map(min, read, volume.shape))
    if voxels > math.prod(shard) and voxels * volume.dtype.itemsize > DIRECT_BYTES:
        return None
    decodes = 1.0
    for size, origin, chunk, side in zip(volume.shape, volume.origin, volume.chunks, read, strict=True):
        cut = sum((origin + seam) % chunk > 0 for seam in range(side, size, side))
        decodes *= 1 + cut * min(chunk, size) / size
    return read if decodes <= _TOLERATED_DECODES else None


def _through_scratch(runner: Runner, pyramid: Pyramid, group: FrameGroup, folder: Path) -> Iterator[Done]:
    volume, shard = group.volume, pyramid.levels[0].shard
    copies = plan_scratch(volume, folder, len(group.frames))
    singles = [FrameGroup((frame,), read_from(copy, volume)) for frame, copy in zip(group.frames, copies, strict=True)]
    held: set[Box] = set()
    folder.mkdir()
    for layer in Box.of(volume.shape).split((shard[0], *volume.shape[1:])):
        needed = set(copies[0].grid.covering(layer))
        for piece, copy in itertools.product(held - needed, copies):
            copy.path(piece).unlink()
        yield from (Done(voxels / 2) for voxels in run_jobs(runner, filling(volume, copies, sorted(needed - held))))
        held = needed
        jobs = itertools.chain.from_iterable(_writing(pyramid, 0, single, layer, shard) for single in singles)
        yield from (Done(done.share / 2, done.limits) for done in run_jobs(runner, jobs))
    discard(folder)


def _writing(pyramid: Pyramid, level: int, group: FrameGroup, region: Box, read: Shape) -> Iterator[ReadJob[Done]]:
    work = functools.partial(_write, pyramid, level, group.frames)
    return (ReadJob(group.volume, box, work) for box in region.split(read))


def _write(pyramid: Pyramid, level: int, frames: Sequence[Frame], box: Box, load: Load) -> Done:
    limits = []
    for frame, voxels in zip(frames, load(), strict=True):
        for shard in box.split(pyramid.levels[level].shard):
            part = voxels[shard.within(box)]
            limits += [(pyramid.folder, frame[1], ContrastLimits.of(part))] if level == 0 else []
            with shared_disk_errors(pyramid.folder):
                write_onward(pyramid, level, _position(pyramid, frame), shard, part)
    return Done(box.size * len(frames), tuple(limits))


def write_onward(pyramid: Pyramid, level: int, position: Sequence[int], shard: Box, voxels: NDArray[Any]) -> None:
    """Write a shard, and the coarser ones that follow from it alone."""
    write_shards(pyramid, level, position, shard, voxels)
    if len(pair := pyramid.levels[level : level + 2]) == 2 and follows(*pair):
        step = step_between(*pair)
        write_onward(pyramid, level + 1, position, shrink_box(shard, step), _shrink(voxels, step, pyramid.is_labels))


def step_between(finer: Layout, coarser: Layout) -> Shape:
    """Return the factor, 1 or 2, by which each axis shrinks from one level to the next."""
    return as_shape(np.floor_divide(coarser.factors, finer.factors))


def follows(finer: Layout, coarser: Layout) -> bool:
    """Tell whether every shard of ``finer`` shrinks to whole shards of ``coarser``."""
    sides = zip(finer.shape, finer.shard, coarser.shard, step_between(finer, coarser), strict=True)
    return all(fine >= size or fine % (coarse * step) == 0 for size, fine, coarse, step in sides)


def _shrink(voxels: NDArray[Any], step: Shape, is_labels: bool) -> NDArray[Any]:
    return voxels[:: step[0], :: step[1], :: step[2]] if is_labels else local_mean(voxels, step)


def _position(pyramid: Pyramid, frame: Frame) -> tuple[int, ...]:
    return tuple(frame["tc".index(axis)] for axis, _ in pyramid.leading)


def _shrinking(pyramid: Pyramid, level: int, group: FrameGroup) -> Iterator[ReadJob[Done]]:
    finer, layout = pyramid.levels[level - 1 : level + 1]
    for frame in () if follows(finer, layout) else group.frames:
        path, position = pyramid.folder / str(level - 1), _position(pyramid, frame)
        array = _Shrunk(
            layout.shape, pyramid.dtype, layout.chunk, path, position, step_between(finer, layout), pyramid.is_labels
        )
        single = FrameGroup((frame,), read_from(array, group.volume))
        yield from _writing(pyramid, level, single, Box.of(layout.shape), layout.shard)


@dataclass(frozen=True)
class _Shrunk(StoredArray):
    """One frame of a level, computed from the level before as it is read."""

    finer: Path
    position: tuple[int, ...]
    step: Shape
    is_labels: bool

    def __getitem__(self, index: Index) -> NDArray[Any]:
        box = to_box(index)
        with shared_disk_errors(self.finer):
            finer: Any = zarr.open_array(self.finer, mode="r")
        voxels = np.empty(box.shape, self.dtype)
        for part in box.split(as_shape(SHARD_SIDE // step for step in self.step)):
            source = (slice(a * step, b * step) for (a, b), step in zip(part.spans, self.step, strict=True))
            voxels[part.within(box)] = _shrink(np.asarray(finer[*self.position, *source]), self.step, self.is_labels)
        return voxels
