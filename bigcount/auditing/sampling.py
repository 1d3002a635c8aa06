"""Draw an audit's boxes in a seeded order, in which the first n are a stratified random sample for any n."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import random
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Shape, as_lengths, as_shape, nearest_voxels
from bigcount.results.result import Result

Positions = NDArray[np.float64]  #: (n, 3): z, y, x
Keys = NDArray[np.int64]  #: of boxes in a ``Grid``

FORMAT_VERSION = 1
STRATA = ("with detections", "beside detections", "far, bright", "far, dark")
OCCUPIED, BESIDE, BRIGHT, DARK = range(4)
MOST_BOXES = 3000  # that one page holds

_TYPICAL_NUCLEI = 300  # in a sample of the default size
_TYPICAL_BOXES = 100  # with detections, in a sample of the default size
_MOST_SHARES = np.array([1, 2, 0.3, 0.05])  # boxes drawn from each stratum for one with detections
_MOST_SCREENED = 32
_BRIGHT_PER_GROUP = 5  # with only one, a second box of missed nuclei in its group would count as dark
_NEARLY_ALL = 0.8
_SMALLEST = np.array([1.25, 1.75, 1.75])  # diameters; flat, since planes cost key strokes
_SCALES = 1.1 ** np.arange(24)
_LARGEST_VOXELS = np.array([96, 384, 384])
_LARGEST = np.array([8, 16, 16])  # diameters that the eye can still search
_COMPANIONS = 2.0  # other detections in a typical detection's box. In larger boxes, clumped errors cost precision.
_COMPANIONS_IN_CENSUS = 8.0  # where all is seen, larger boxes cost nothing and save work
_PROBES = 200_000
_WHAT_WAS_COUNTED = ("shape", "box", "well", "scene", "timepoint", "channel", "level")
_HELD_BYTES, _ROW_BYTES, _PART_ROWS = 2**26, 24, 2**17


@dataclass(frozen=True)
class Grid:
    """Boxes that fill ``whole`` and differ by at most a voxel a side. A box's key is its place in C order."""

    whole: Box
    across: Shape

    def __len__(self) -> int:
        return math.prod(self.across)

    def keys(self, zyx: Positions) -> Keys:
        """Return the key of the box that holds each point."""
        voxels = nearest_voxels(zyx, self.whole.start, self.whole.stop)
        places = (voxels - self.whole.start) * self.across // self.whole.shape
        return np.asarray((places[:, 0] * self.across[1] + places[:, 1]) * self.across[2] + places[:, 2])

    def boxes(self, keys: Keys) -> list[Box]:
        """Return the boxes of some keys, in voxels of the image."""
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
    companions = _COMPANIONS if count > _TYPICAL_NUCLEI else _COMPANIONS_IN_CENSUS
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
    """Do what ``np.unique`` does, many times faster on runs that are already sorted."""
    keys = np.sort(np.concatenate(runs), kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]


@dataclass(frozen=True)
class Design:
    """The sizes of the strata, and the order in which boxes are drawn from them.

    Far boxes fall into random groups. The brightest few of each are in one stratum, and the rest in another. So the
    eye goes where missed nuclei would be, and only the groups that are drawn need to be read.
    """

    count: int
    sizes: tuple[int, ...]  #: boxes in each stratum
    screened: int  #: far boxes for each bright one

    @classmethod
    def of(cls, grid: Grid, layers: Iterable[Layer], count: int) -> Design:
        """Stratify a grid that holds ``count`` detections."""
        occupied, beside = map(int, np.sum([(len(each.occupied), len(each.beside)) for each in layers], axis=0))
        far = len(grid) - occupied - beside
        screened = min(max(math.ceil(far / _most(occupied)[BRIGHT]), 1), _MOST_SCREENED)
        bright = -(-far // screened)
        return cls(count, (occupied, beside, bright, far - bright), screened)

    @property
    def most_boxes(self) -> int:
        """The size of the largest possible sample."""
        return min(sum(self.sizes), MOST_BOXES)

    @property
    def default_boxes(self) -> int:
        """The size of a sample with about 300 nuclei, or of a census if that is hardly larger."""
        boxes = int(np.ceil(self._rates * min(_TYPICAL_NUCLEI / max(self.count, 1), 1)).sum())
        return self.most_boxes if boxes >= _NEARLY_ALL * self.most_boxes else boxes

    def order(self, boxes: int) -> NDArray[np.int64]:
        """Return the stratum of each of the first boxes. Every stratum has its first turn at the start."""
        turns = [np.arange(min(size, boxes)) / max(rate, 1) for size, rate in zip(self.sizes, self._rates, strict=True)]
        strata = np.repeat(np.arange(len(STRATA)), [len(each) for each in turns])
        return np.asarray(strata[np.argsort(np.concatenate(turns), kind="stable")[:boxes]])

    @property
    def _rates(self) -> NDArray[np.float64]:
        """Allocation is proportional, except that empty boxes may not swamp the sample."""
        return np.asarray(np.minimum(self.sizes, _most(self.sizes[OCCUPIED])))


def draw(
    grid: Grid,
    layers: Iterable[Layer],
    design: Design,
    boxes: int,
    seed: int,
    brightness: Callable[[Keys], list[float]],
) -> Keys:
    """Return the keys of the first boxes, whose strata are ``design.order(boxes)``."""
    strata, group = design.order(boxes), design.screened * _BRIGHT_PER_GROUP
    wanted = np.bincount(strata, minlength=len(STRATA)).tolist()
    groups = math.ceil(max(wanted[BRIGHT] / _BRIGHT_PER_GROUP, wanted[DARK] / max(group - _BRIGHT_PER_GROUP, 1)))
    sizes, draws = (*design.sizes[:BRIGHT], sum(design.sizes[BRIGHT:])), (*wanted[:BRIGHT], groups * group)
    ranks = [
        np.fromiter(itertools.islice(_shuffled(size, f"{seed} {kind}"), many), np.int64)
        for kind, (size, many) in enumerate(zip(sizes, draws, strict=True))
    ]
    occupied, beside, far = _locate(grid, layers, ranks)
    light = np.array(brightness(far)) if design.screened > 1 else np.zeros(len(far))
    bright = np.zeros(len(far), bool)
    for at in range(0, len(far), group):
        ranked = np.argsort(-light[at : at + group], kind="stable")
        bright[at + ranked[: math.ceil(len(ranked) / design.screened)]] = True
    keys = np.empty(len(strata), np.int64)
    for stratum, found in enumerate([occupied, beside, far[bright], far[~bright]]):
        keys[strata == stratum] = found[: wanted[stratum]]
    return keys


def _most(occupied: int) -> NDArray[np.float64]:
    return np.asarray(_MOST_SHARES * max(occupied, _TYPICAL_BOXES))


def _shuffled(size: int, seed: str) -> Iterator[int]:
    """A Fisher-Yates shuffle that stores only what it has moved. Python keeps ``random()`` the same in all versions."""
    rng, moved = random.Random(seed), dict[int, int]()
    for at in range(size):
        other = at + int(rng.random() * (size - at))
        yield moved.get(other, other)
        moved[other] = moved.get(at, at)


def _locate(grid: Grid, layers: Iterable[Layer], ranks: list[Keys]) -> list[Keys]:
    """Turn ranks among the occupied, the adjoining and the far boxes into keys."""
    area, passed = len(grid) // grid.across[0], [0, 0, 0]
    keys = [np.empty_like(each) for each in ranks]
    for depth, layer in enumerate(layers):
        listed = [layer.occupied, layer.beside]
        for kind, size in enumerate([*map(len, listed), area - sum(map(len, listed))]):
            local = ranks[kind] - passed[kind]
            passed[kind] += size
            if (here := (local >= 0) & (local < size)).any():
                found = listed[kind][local[here]] if kind < BRIGHT else _unlisted(np.concatenate(listed), local[here])
                keys[kind][here] = found + depth * area
    return keys


def _unlisted(listed: Keys, ranks: Keys) -> Keys:
    """Return the whole numbers of these ranks among those that are not listed.

    >>> _unlisted(np.array([3, 0, 1]), np.arange(3)).tolist()
    [2, 4, 5]
    """
    return ranks + np.searchsorted(np.sort(listed) - np.arange(len(listed)), ranks, side="right")


class Detection(NamedTuple):
    """A row of the table of nuclei, in voxels of the image."""

    id: int
    z: float
    y: float
    x: float


@dataclass(frozen=True)
class Sample:
    """The boxes that were drawn from a count. Its fields are stored under their names."""

    run: str  #: the count's fingerprint
    seed: int
    diameter: Lengths  #: in voxels
    across: Shape  #: boxes along each axis of the volume
    design: Design
    boxes: list[Box]  #: in the order drawn
    ids: list[list[int]]  #: of the detections in each box

    @property
    def name(self) -> str:
        """A digest that is the same for a sample and all its extensions."""
        drawn = (self.run, self.seed, self.across, self.design.sizes)
        return hashlib.sha256(repr(drawn).encode()).hexdigest()[:16]

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Sample:
        """Rebuild a sample from the JSON of its fields."""
        return cls(
            saved["run"],
            saved["seed"],
            as_lengths(saved["diameter"]),
            as_shape(saved["across"]),
            Design(**saved["design"] | {"sizes": tuple(saved["design"]["sizes"])}),
            [Box(as_shape(box["start"]), as_shape(box["stop"])) for box in saved["boxes"]],
            saved["ids"],
        )


def read_positions(result: Result) -> Iterator[Positions]:
    """Yield a count's centres part by part, and refuse a table that is no longer in order of z."""
    deepest = -np.inf
    for part in result.parts(*"zyx"):
        zyx = np.column_stack([part[axis] for axis in "zyx"]).astype("<f8", copy=False)
        if not np.isfinite(zyx).all() or (np.diff(zyx[:, 0], prepend=deepest) < 0).any():
            raise BigcountError(
                f"{result.folder.path / result.summary['table']} was sorted or edited; move it away, and run the same "
                "count again."
            )
        deepest = zyx[:, 0].max(initial=deepest)
        yield zyx


@dataclass(frozen=True)
class _Spool:
    file: IO[bytes]

    def __iter__(self) -> Iterator[Positions]:
        self.file.seek(0)
        while rows := self.file.read(_ROW_BYTES * _PART_ROWS):
            yield np.frombuffer(rows, "<f8").reshape(-1, 3)


@contextlib.contextmanager
def spooled(parts: Iterable[Positions], folder: Path) -> Iterator[Iterable[Positions]]:
    """Keep the parts for one pass after another, so that the table is parsed once. Many go to a file in ``folder``."""
    with tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=str(folder)) as file:
        for zyx in parts:
            file.write(zyx.tobytes())
        yield _Spool(file)


def fingerprint(result: Result, parts: Iterable[Positions]) -> str:
    """Return a digest of a count's positions, so that marks outlive a repeat that only adds columns or moves files."""
    digest = hashlib.sha256(json.dumps([result.summary.get(key) for key in _WHAT_WAS_COUNTED]).encode())
    for zyx in parts:
        digest.update(zyx.tobytes())
    return digest.hexdigest()[:16]


def find_detections(parts: Iterable[Positions], whole: Box, boxes: Sequence[Box]) -> list[list[Detection]]:
    """Return the detections that lie in each box."""
    found: list[list[Detection]] = [[] for _ in boxes]
    depths, first_id = np.array([box.spans[0] for box in boxes]), 1
    for zyx in parts:
        voxels = nearest_voxels(zyx, whole.start, whole.stop)
        firsts, lasts = np.searchsorted(voxels[:, 0], depths.T)
        for at in np.flatnonzero(lasts > firsts).tolist():
            slab = voxels[firsts[at] : lasts[at]]
            rows = firsts[at] + np.flatnonzero(((slab >= boxes[at].start) & (slab < boxes[at].stop)).all(axis=1))
            found[at] += [Detection(first_id + row, *zyx[row].tolist()) for row in rows.tolist()]
        first_id += len(zyx)
    return found
