"""Draw boxes in one endless seeded order, every beginning of which is a stratified random sample."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.auditing.grid import NUCLEI, Grid, Keys, Layer

STRATA = ("with detections", "beside detections", "far, bright", "far, dark")
OCCUPIED, BESIDE, BRIGHT, DARK = range(4)
MOST_BOXES = 3000  # that one page holds

_TYPICAL_BOXES = 100  # with detections, in a sample of the default size
_MOST_SHARES = np.array([1, 2, 0.3, 0.05])  # boxes drawn from each stratum for one with detections
_MOST_SCREENED = 32
_BRIGHT_PER_GROUP = 5  # with only one, a second box of missed nuclei in its group would count as dark
_NEARLY_ALL = 0.8


@dataclass(frozen=True)
class Design:
    """Far boxes fall into random groups. The brightest few of each are in one stratum, and the rest in another.

    So the eye goes where missed nuclei would be, and only the groups that are drawn need to be read.
    """

    count: int
    sizes: tuple[int, ...]  #: boxes in each stratum
    screened: int  #: far boxes for each bright one

    @classmethod
    def of(cls, grid: Grid, layers: Iterable[Layer], count: int) -> Design:
        occupied, beside = map(int, np.sum([(len(each.occupied), len(each.beside)) for each in layers], axis=0))
        far = len(grid) - occupied - beside
        screened = min(max(math.ceil(far / _most(occupied)[BRIGHT]), 1), _MOST_SCREENED)
        bright = -(-far // screened)
        return cls(count, (occupied, beside, bright, far - bright), screened)

    @property
    def most_boxes(self) -> int:
        return min(sum(self.sizes), MOST_BOXES)

    @property
    def default_boxes(self) -> int:
        boxes = int(np.ceil(self._rates * min(NUCLEI / max(self.count, 1), 1)).sum())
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
