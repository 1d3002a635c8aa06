"""Cut a volume into boxes of a few nuclei, and find those that hold or adjoin a detection."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box, Lengths, Shape, as_shape, nearest_voxels

Positions = NDArray[np.float64]  #: (n, 3): z, y, x
Keys = NDArray[np.int64]

NUCLEI = 300  # in a sample of the default size

_SMALLEST = np.array([1.25, 1.75, 1.75])  # diameters; flat, since planes cost key strokes
_SCALES = 1.1 ** np.arange(24)
_LARGEST_VOXELS = np.array([96, 384, 384])
_LARGEST = np.array([8, 16, 16])  # diameters that the eye can still search
_COMPANIONS = 2.0  # other detections in a typical detection's box. In larger boxes, clumped errors cost precision.
_COMPANIONS_IN_CENSUS = 8.0  # where all is seen, larger boxes cost nothing and save work
_PROBES = 200_000


@dataclass(frozen=True)
class Grid:
    """Boxes that fill ``whole`` and differ by at most a voxel a side. A box's key is its place in C order."""

    whole: Box
    across: Shape

    def __len__(self) -> int:
        return math.prod(self.across)

    def keys(self, zyx: Positions) -> Keys:
        voxels = nearest_voxels(zyx, self.whole.start, self.whole.stop)
        places = (voxels - self.whole.start) * self.across // self.whole.shape
        return np.asarray((places[:, 0] * self.across[1] + places[:, 1]) * self.across[2] + places[:, 2])

    def boxes(self, keys: Keys) -> list[Box]:
        places = np.column_stack(np.unravel_index(keys, self.across))
        starts, stops = (-(-at * self.whole.shape // self.across) + self.whole.start for at in (places, places + 1))
        return [Box(as_shape(a), as_shape(b)) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


@dataclass(frozen=True, eq=False)
class Layer:
    """The boxes at one depth. Keys are sorted, and count from the layer's first box."""

    occupied: Keys
    beside: Keys  #: without a detection, but sharing a face, edge or corner with a box that has one


def choose_grid(whole: Box, diameter: Lengths, parts: Iterable[Positions], count: int) -> Grid:
    """Size the boxes by the crowding around detections, which empty margins do not change."""
    share, rng = min(_PROBES / max(count, 1), 1), np.random.default_rng(0)
    probes = np.concatenate([np.empty((0, 3)), *(part[rng.random(len(part)) < share] for part in parts)])
    smallest = np.maximum(_SMALLEST * diameter, 2)
    largest = np.maximum(np.minimum(_LARGEST * diameter, _LARGEST_VOXELS), smallest)
    companions = _COMPANIONS if count > NUCLEI else _COMPANIONS_IN_CENSUS
    for scale in _SCALES:
        across = np.rint(whole.shape / np.minimum(smallest * scale, largest))
        grid = Grid(whole, as_shape(np.maximum(across, 1)))
        held = np.unique(grid.keys(probes), return_counts=True)[1]
        if held @ (held - 1) > companions * share * len(probes):
            break
    return grid


def find_layers(grid: Grid, parts: Iterable[Positions]) -> Iterator[Layer]:
    """Yield every layer, holding three at a time. The detections must come in order of z."""
    occupied = _occupied(grid, parts)
    above, here = np.empty(0, np.int64), next(occupied)
    for below in occupied:
        near = _distinct(above, here, below)
        for stride, size in (grid.across[2], grid.across[1]), (1, grid.across[2]):
            place = near // stride % size
            near = _distinct(near[place > 0] - stride, near, near[place < size - 1] + stride)
        yield Layer(here, np.setdiff1d(near, here, assume_unique=True))
        above, here = here, below


def _occupied(grid: Grid, parts: Iterable[Positions]) -> Iterator[Keys]:
    """Yield the occupied boxes of each layer, and of an empty one after the last."""
    area, depth, waiting = len(grid) // grid.across[0], 0, np.empty(0, np.int64)

    def release(until: int) -> Iterator[Keys]:
        nonlocal depth, waiting
        while depth < until:
            layer, waiting = np.split(waiting, [np.searchsorted(waiting, (depth + 1) * area)])
            yield layer - depth * area
            depth += 1

    for part in parts:
        if len(part):
            waiting = _distinct(waiting, grid.keys(part))
            yield from release(waiting[-1] // area)
    yield from release(grid.across[0] + 1)


def _distinct(*runs: Keys) -> Keys:
    """As ``np.unique``, but many times faster on runs that are already sorted."""
    keys = np.sort(np.concatenate(runs), kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]
