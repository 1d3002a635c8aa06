"""The levels of a pyramid: their shapes, their shards, and how each is made from the one before."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.ome_writer import Layout

CHUNK_SIDE = 64
SHARD_SIDE = 256
_PLANE_CHUNK_SIDE = 512


def plan_levels(shape: Shape, voxel: Lengths) -> tuple[Layout, ...]:
    """Halve the axes along which voxels are shortest, until the image fits in one chunk.

    >>> [level.shape for level in plan_levels((40, 512, 512), (2.0, 0.5, 0.5))]
    [(40, 512, 512), (40, 256, 256), (40, 128, 128), (20, 64, 64)]
    """
    levels = [_lay_out(shape, (1, 1, 1), None)]
    while max((last := levels[-1]).shape) > CHUNK_SIDE:
        # An axis keeps two voxels, so that every level is a volume.
        lengths = np.where(np.array(last.shape) > 2, np.multiply(voxel, last.factors), np.inf)
        step = np.where(lengths < math.sqrt(2) * lengths.min(), 2, 1)
        levels.append(_lay_out(as_shape(-(-np.array(last.shape) // step)), as_shape(step * last.factors), last))
    return tuple(levels)


def plan_plane_levels(shape: Shape, side: int) -> tuple[Layout, ...]:
    """Halve y and x alone, so that every level follows from squares of ``side``, a power of two, in single planes.

    >>> [(level.shape, level.shard) for level in plan_plane_levels((9, 100, 300), 256)]
    [((9, 100, 300), (1, 100, 256)), ((9, 50, 150), (1, 50, 128)), ((9, 25, 75), (1, 25, 64))]
    """
    levels: list[Layout] = []
    while True:
        factor = 2 ** len(levels)
        size, most = -(-np.array(shape) // (1, factor, factor)), (1, side // factor, side // factor)
        chunk = as_shape(np.minimum(size, most).clip(max=_PLANE_CHUNK_SIDE))
        shard = as_shape(np.minimum(Box.of(size).snap(chunk).stop, most))
        levels.append(Layout(as_shape(size), (1, factor, factor), chunk, shard))
        if min(size[1:].max(), side // factor) <= CHUNK_SIDE or size[1:].min() <= 2:
            return tuple(levels)


def _lay_out(shape: Shape, factors: Shape, finer: Layout | None) -> Layout:
    chunk = as_shape(np.minimum(shape, CHUNK_SIDE))
    whole = np.array(Box.of(shape).snap(chunk).stop)
    if finer:
        # If the task that holds a finer shard can write this one too, nothing needs to be read back.
        halved = np.multiply(finer.shard, finer.factors) // factors
        shard = np.where(np.less(finer.shard, finer.shape), halved, whole)
        if (shard >= np.minimum(whole, SHARD_SIDE // 2)).all():
            return Layout(shape, factors, chunk, as_shape(shard))
    shard = np.minimum(whole, SHARD_SIDE)
    for axis in (2, 1, 0) * 2:  # a thin image gets wider shards, and so no more files than a thick one
        if 2 * shard.prod() <= SHARD_SIDE**3:
            shard[axis] = min(2 * shard[axis], whole[axis])
    return Layout(shape, factors, chunk, as_shape(shard))


def step_between(finer: Layout, coarser: Layout) -> Shape:
    return as_shape(np.floor_divide(coarser.factors, finer.factors))


def follows(finer: Layout, coarser: Layout) -> bool:
    """Tell whether every shard of ``finer`` shrinks to whole shards of ``coarser``."""
    sides = zip(finer.shape, finer.shard, coarser.shard, step_between(finer, coarser), strict=True)
    return all(fine >= size or fine % (coarse * step) == 0 for size, fine, coarse, step in sides)


def shrink_box(box: Box, step: Shape) -> Box:
    snapped = box.snap(step)
    return Box(as_shape(np.floor_divide(snapped.start, step)), as_shape(np.floor_divide(snapped.stop, step)))


def local_mean(voxels: NDArray[Any], step: Shape) -> NDArray[Any]:
    """Average pairs along each axis whose step is 2. An odd last voxel stands alone, and integers are rounded.

    >>> local_mean(np.array([[[1, 3, 250, 254, 9]]], np.uint8), (1, 1, 2))
    array([[[  2, 252,   9]]], dtype=uint8)
    """
    wide, sums = np.float32 if voxels.itemsize <= 2 else np.float64, voxels
    with np.errstate(invalid="ignore", over="ignore"):  # infinities are averaged as they are
        for axis in np.flatnonzero(np.equal(step, 2)):
            if sums.shape[axis] % 2:
                sums = np.concatenate([sums, sums.take([-1], axis)], axis)
            before = (slice(None),) * axis
            sums = np.add(sums[*before, ::2], sums[*before, 1::2], dtype=wide)
        means = sums / wide(math.prod(step))
    if voxels.dtype.kind != "f":
        np.rint(means, out=means)
        if voxels.itemsize == 8:  # the largest integer rounds up to a float that is beyond the type
            means = np.minimum(means, np.nextafter(float(np.iinfo(voxels.dtype).max), 0))
    return np.asarray(means, voxels.dtype)
