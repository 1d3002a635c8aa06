"""Look through windows of a volume for the places that are worth a closer look.

The windows and their order follow from the volume's shape and the nucleus size alone, never from chunks or blocks.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Reader, Runner
from bigcount.counting.spots import SPOT, find_spots
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.volume import Volume

USUAL_DIAMETER = (8, 12, 12)  # voxels; a survey at this size also meets far smaller and larger nuclei
_FIRST_ROUND, _LARGEST_ROUND = 32, 4096  # windows
_ENOUGH_SPOTS, _MOST_SPOTS = 64, 4096
_ENOUGH_WINDOWS = 1024  # for a sample that has met any clear spot
_HURRIED_WINDOWS = 256
_TASK_VOXELS = 2**24

Seen = TypeVar("Seen")
Look = Callable[[NDArray[Any], Box], Seen]  # takes a window's voxels and its place


def survey(
    runner: Runner, volume: Volume, diameter: Lengths, advance: Callable[[int], object], *, hurry: bool = False
) -> Iterator[NDArray[np.void]]:
    """Yield the strongest spots so far, once enough of them are clear, and again whenever the sample has doubled.

    The caller stops when it has found nuclei. Otherwise the whole volume is searched, except in a ``hurry``.
    """
    if volume.is_blank():
        return
    spots, seen, due = np.empty(0, SPOT), 0, 0
    for boxes in _rounds(volume.shape, diameter):
        spots = np.concatenate([spots, *look_at(runner, volume, boxes, functools.partial(find_spots, diameter))])
        spots = spots[np.argsort(-spots["contrast"], kind="stable")[:_MOST_SPOTS]]
        seen += len(boxes)
        advance(len(boxes))
        if hurry and seen >= _HURRIED_WINDOWS:
            break
        if seen >= due and spots["is_clear"].sum() >= (1 if seen >= _ENOUGH_WINDOWS else _ENOUGH_SPOTS):
            yield spots
            due = 2 * seen
    if len(spots) and due != 2 * seen:
        yield spots


def sample_windows(runner: Runner, volume: Volume, diameter: Lengths, count: int, look: Look[Seen]) -> list[Seen]:
    """Return what ``look`` makes of the survey's first ``count`` windows."""
    boxes = list(itertools.islice(itertools.chain.from_iterable(_rounds(volume.shape, diameter)), count))
    return look_at(runner, volume, boxes, look)


def look_at(runner: Runner, volume: Volume, boxes: list[Box], look: Look[Seen]) -> list[Seen]:
    """Return what ``look`` makes of each window, on the workers."""
    tasks = _tasks(boxes, volume.chunks, runner.slots)
    done = runner.map(volume, functools.partial(_look_at_all, look), tasks)
    seen = {box: value for _, windows in done for box, value in windows.items()}
    return [seen[box] for box in boxes]


def survey_bytes(shape: Shape, diameter: Lengths, itemsize: int) -> int:
    """Return the most that a task holds: the largest window, a masked copy, and the masks."""
    sides, grid = _windows(shape, diameter)
    return (2 * itemsize + 3) * math.prod(np.maximum(shape - (grid - 1) * sides, np.minimum(sides, shape)).tolist())


def _windows(shape: Shape, diameter: Lengths) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a window's sides, and their number along each axis. The last ones reach to the far faces."""
    # Sides are powers of two, so that a window mostly lies within one chunk; or for large nuclei, whole chunks.
    sides = np.array(
        [64 * math.ceil(d / 16) if d > 64 else 2 ** math.ceil(math.log2(max(4 * d, 32))) for d in diameter]
    )
    return sides, np.maximum(np.rint(np.divide(shape, sides)), 1).astype(int)


def _rounds(shape: Shape, diameter: Lengths) -> Iterator[list[Box]]:
    """Yield ever more windows, until they cover the volume."""
    sides, grid = _windows(shape, diameter)
    # A stride that shares no factor with the number of windows visits each once. One that is an irrational
    # share of every axis spreads any run of them evenly.
    total = int(grid.prod())
    start = int(np.ravel_multi_index((grid * (0.8192, 0.671, 0.5497)).astype(int), tuple(grid)))
    stride = next(step for step in itertools.count(start) if math.gcd(step, total) == 1)
    done = 0
    while done < total:
        size = min(max(done, _FIRST_ROUND), _LARGEST_ROUND, total - done)
        order = [index * stride % total for index in range(done, done + size)]
        cells = np.column_stack(np.unravel_index(order, tuple(grid)))
        stops = np.where(cells == grid - 1, shape, (cells + 1) * sides)
        yield [Box(as_shape(start), as_shape(stop)) for start, stop in zip(cells * sides, stops, strict=True)]
        done += size


Reads = dict[Box, list[Box]]  # a box to read, and the windows in it


def _tasks(boxes: list[Box], chunks: Shape, slots: int) -> Iterator[tuple[Reads, list[Box]]]:
    """Share windows among tasks. Those in the same chunks are read together, and so decoded once."""
    groups = defaultdict(list)
    for box in boxes:
        groups[box.snap(chunks), box.snap((256, 512, 512))].append(box)
    hulls = {functools.reduce(Box.hull, group): group for group in groups.values()}
    per_task = max(min(len(hulls) // (2 * slots), _TASK_VOXELS // max(hull.size for hull in hulls)), 1)
    reads = iter(hulls.items())
    while task := dict(itertools.islice(reads, per_task)):
        yield task, list(task)


def _look_at_all(look: Look[Seen], reads: Reads, read: Reader) -> dict[Box, Seen]:
    windows: dict[Box, Seen] = {}
    for hull, boxes in reads.items():
        voxels = read(hull)
        windows |= {box: look(voxels[box.within(hull)], box) for box in boxes}
    return windows
