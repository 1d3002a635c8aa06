"""What workers take from the voxels: slices, close-ups and readings of brightness."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import is_usable
from bigcount.blockwise.run import Reader, Runner
from bigcount.geometry import Box, Lengths
from bigcount.io.volume import Volume
from bigcount.report.rows import Points

READING = np.dtype([(name, float) for name in ("z", "nucleus", "background")])
_PLANE_SAMPLES = 48  # along y and x
_STENCIL = np.array([(0, y, x) for y, x in itertools.product((-0.2, 0, 0.2), repeat=2)])  # diameters
_STEP_SIGMAS = 0.954  # the median step between two voxels of Gaussian noise
_TENTH_SIGMAS = 1.28  # by which noise alone puts the 10th percentile below the background


@dataclass(frozen=True, eq=False)
class Look:
    box: Box
    take: Callable[[NDArray[Any]], Any]  #: reduces the box's voxels to something small


def take_looks(runner: Runner, volume: Volume, tasks: Sequence[Sequence[Look]]) -> dict[Look, Any]:
    """Run each list of looks as one task."""
    pieces = ((looks, _to_read(looks)) for looks in tasks if looks)
    done = runner.map(volume, _take, pieces)
    return {look: result for looks, results in done for look, result in zip(looks, results, strict=True)}


def slices(positions: Sequence[Sequence[int]], voxels: NDArray[Any]) -> list[NDArray[np.float32]]:
    """Return a stack of planes across each axis."""
    return [_floats(np.moveaxis(voxels, axis, 0)[list(at)]) for axis, at in enumerate(positions)]


def close_up(axis: int, voxels: NDArray[Any]) -> NDArray[np.float32]:
    return _floats(voxels.squeeze(axis))


def readings(box: Box, points: Points, diameter: Lengths, voxels: NDArray[Any]) -> NDArray[np.void]:
    """Return a ``READING`` for each nucleus that has usable voxels."""
    at = np.rint(points[:, None] - box.start + _STENCIL * diameter).astype(np.intp).clip(0, np.subtract(box.shape, 1))
    within = _floats(voxels[*np.moveaxis(at, -1, 0)])
    planes, plane_of = np.unique(at[:, 0, 0], return_inverse=True)
    rows, columns = (math.ceil(side / _PLANE_SAMPLES) for side in box.shape[1:])
    lines = _floats(voxels[:, ::rows][planes])
    result = np.empty(len(points), READING)
    result["z"], result["nucleus"] = points[:, 0], _quantile(within, 0.5)
    noise = _noise(lines[..., :-1:columns], lines[..., 1::columns])[plane_of]
    result["background"] = _quantile(lines[..., ::columns], 0.1)[plane_of] + _TENTH_SIGMAS * noise
    return np.asarray(result[np.isfinite(result["nucleus"] + result["background"])])


def _noise(left: NDArray[np.float32], right: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of each plane, from the darker half of some pairs of neighbours, since in the other half edges add to it."""
    sums = left + right
    steps = np.where(sums <= _quantile(sums, 0.5)[:, None, None], abs(left - right), np.float32("nan"))
    return np.asarray(np.nan_to_num(_quantile(steps, 0.5)) / _STEP_SIGMAS, np.float32)


def _to_read(looks: Sequence[Look]) -> list[Box]:
    """A box that holds all the others is read alone."""
    first = looks[0].box
    return [first] if all(first.hull(look.box) == first for look in looks) else [look.box for look in looks]


def _take(looks: Sequence[Look], read: Reader) -> list[Any]:
    if len(boxes := _to_read(looks)) > 1:
        return [look.take(read(look.box)) for look in looks]
    voxels = read(boxes[0])
    return [look.take(voxels[look.box.within(boxes[0])]) for look in looks]


def _floats(voxels: NDArray[Any]) -> NDArray[np.float32]:
    """What is infinite, or too large to compute with, becomes NaN."""
    if voxels.dtype.kind == "f":
        voxels = np.where(is_usable(voxels), voxels, np.nan)
    return voxels.astype(np.float32)


def _quantile(values: NDArray[np.float32], share: float) -> NDArray[np.float32]:
    """Of each item along the first axis. Unlike ``nanquantile``, this is fast, and silent where all are NaN."""
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    ordered = np.sort(np.c_[flat, np.full(len(flat), np.nan, np.float32)])  # an item may be empty
    return np.asarray(ordered[np.arange(len(values)), (share * np.isfinite(ordered).sum(axis=1)).astype(np.intp)])
