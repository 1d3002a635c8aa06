"""Read the marks that the audit page saved, and estimate the true count by the stratified difference estimator.

The total is the count, plus each stratum's size times its mean of missed minus false nuclei per box. Shortfalls and
surpluses are each a skewed sum of few terms, so each gets gamma limits, and MOVER (the method of variance estimates
recovery) joins those.
"""

from __future__ import annotations

import bisect
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincinv

from bigcount.auditing.sampling import BESIDE, FORMAT_VERSION, OCCUPIED, STRATA, Design, Sample
from bigcount.errors import BigcountError
from bigcount.geometry import Box

ESTIMATOR = "stratified difference estimator, with gamma limits joined by MOVER"
FEWEST_BOXES = 20
_TAIL = 0.025
# A sample may pass by a clump of errors. So each outer limit allows for this much of one more box that is all wrong.
_UNSEEN_BOXES = 0.6
FORMAT = "bigcount audit marks"
_SAVE_AGAIN = 'press "Save marks" in the audit page, and give that file'
_LARGEST_BYTES = 2**26

Floats = NDArray[np.float64]
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Estimate:
    """The corrected count, with the limits of its 95% interval."""

    total: float
    low: int
    high: int
    precision: float | None
    recall: float | None

    @property
    def margin(self) -> float | None:
        """Half the interval's width, as a share of the total."""
        return (self.high - self.low) / 2 / self.total if self.total else None


@dataclass(frozen=True, eq=False)
class Tally:
    """The found, false and missed nuclei in each of a design's first boxes, which must cover every stratum."""

    design: Design
    found: NDArray[np.int64]
    false: NDArray[np.int64]
    missed: NDArray[np.int64]

    def estimate(self, boxes: int | None = None) -> Estimate:
        """Estimate the total. With ``boxes``, forecast the result of so many, if their errors are like those so far."""
        design, strata = self.design, self.design.order(len(self.found))
        seen = np.maximum(np.bincount(strata, minlength=len(STRATA)), 1)
        drawn = np.bincount(design.order(boxes), minlength=len(STRATA)) if boxes else seen
        weights = np.maximum(design.sizes / np.maximum(drawn, 1), 1)

        def mean(values: NDArray[np.int64]) -> Floats:
            return np.asarray(np.bincount(strata, values, len(STRATA)) / seen)

        def variance(values: NDArray[np.int64]) -> float:
            # As if one more box had no error: a few boxes that happen to agree must not pass for certainty.
            spread = mean(values**2) - mean(values) ** 2 * seen / (seen + 1)
            return float((drawn * weights * (weights - 1)) @ spread)

        def reach(values: NDArray[np.int64], weight: float) -> tuple[float, float]:
            """How far below and above its estimate a sum over the unseen boxes may lie."""
            centre, spread = float((drawn * (weights - 1)) @ mean(values)), variance(values)
            full = design.count / design.sizes[OCCUPIED] if design.count else 1
            extra = _UNSEEN_BOXES * (weight - 1) * full
            high = _gamma_quantile(centre + extra, spread + extra * weight * full, 1 - _TAIL)
            return centre - _gamma_quantile(centre, spread, _TAIL), high - centre

        net = self.missed - self.false
        shortfall, surplus = np.maximum(net, 0), np.maximum(-net, 0)
        # Far boxes stand for so much space that an allowance at their weight would drown every result. So they set
        # it only once they have shown a nucleus, or if there are no others.
        suspect = (mean(shortfall) > 0) | (np.arange(len(STRATA)) <= BESIDE) | (design.count == 0)
        heaviest = max(weights[suspect].max(), min(weights.max(), 2))
        (fewer, more), (lesser, greater) = reach(shortfall, heaviest), reach(surplus, weights[OCCUPIED])
        product = math.sqrt(variance(shortfall) * variance(surplus))
        opposed = (variance(net) - variance(shortfall) - variance(surplus)) / product if product else 0
        down, up = (math.sqrt(a * a + b * b + opposed * a * b) for a, b in ((fewer, greater), (more, lesser)))

        missed, false = (float(design.sizes @ mean(values)) for values in (self.missed, self.false))
        centre = design.count + missed - false
        confirmed = int((self.found - self.false).sum())
        right = max(design.count - false, confirmed)
        total = right + missed
        return Estimate(
            total=total,
            low=max(math.floor(round(centre - down, 6)), confirmed + int(self.missed.sum())),
            high=math.ceil(round(total + up, 6)),
            precision=right / design.count if design.count else None,
            recall=right / total if total else None,
        )

    def boxes_for(self, margin: float) -> int | None:
        """Return how many boxes in all should give this margin, or None if a page cannot hold them."""
        sizes = range(len(self.found), self.design.most_boxes + 1)
        at = bisect.bisect_left(sizes, True, key=lambda boxes: (self.estimate(boxes).margin or 0) <= margin)
        return sizes[at] if at < len(sizes) else None


def _gamma_quantile(mean: float, variance: float, share: float) -> float:
    return float(gammaincinv(mean**2 / variance, share) * variance / mean) if variance > 0 else mean


def read_marks(path: Path, sample: Sample) -> Tally:
    """Tally the finished boxes up to the first unfinished one.

    People put off hard boxes, so those after a gap are no random sample.
    """
    try:
        finished = _finished(path, _load(path, sample), sample)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BigcountError(f"{path} is damaged, cut short or no file of marks; {_SAVE_AGAIN}.") from error
    usable, fewest = min(set(range(len(finished) + 1)) - set(finished)), min(FEWEST_BOXES, len(sample.boxes))
    if usable < fewest:
        raise BigcountError(
            f"Box {usable + 1} is not done in {path}, and an estimate needs at least boxes 1 to {fewest}; "
            "finish those, and save the marks again."
        )
    if usable < len(finished):
        logger.warning(
            "Box %d is not done, so the %d done after it are left out: skipping boxes would bias the sample.",
            usable + 1,
            len(finished) - usable,
        )
    return Tally(sample.design, *np.array([finished[at] for at in range(usable)]).T)


def _load(path: Path, sample: Sample) -> Any:
    if not path.is_file():
        raise BigcountError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; {_SAVE_AGAIN}.")
    with path.open("rb") as file:
        marks = json.loads(file.read(_LARGEST_BYTES))
    if marks["format"] != FORMAT:
        raise ValueError("format")
    if marks["format_version"] > FORMAT_VERSION:
        raise BigcountError(f"{path} was saved by the page of a newer bigcount; upgrade bigcount to use it.")
    if marks["run"] != sample.run:
        raise BigcountError(
            f"{path} holds marks on another count, whose image or detections differ; give the folder of that count."
        )
    if marks["sample"] != sample.name:
        seed = int(marks["seed"])
        option = "the --diameter that it had" if seed == sample.seed else f"--seed {seed}"
        raise BigcountError(f"{path} holds marks on another sample of this count; draw that again with {option}.")
    return marks["boxes"]


def _finished(path: Path, entries: Any, sample: Sample) -> dict[int, tuple[int, int, int]]:
    """Return the numbers of found, false and missed nuclei in each finished box."""
    numbers = [entry["box"] for entry in entries]
    if len(set(numbers)) < len(numbers) or not all(type(number) is int and number > 0 for number in numbers):
        raise ValueError("box")
    if (last := max(numbers, default=0)) > len(sample.boxes):
        raise BigcountError(
            f"{path} has marks in box {last} of a sample of {len(sample.boxes)}; first extend it with --boxes {last}."
        )
    finished = {}
    for entry in entries:
        box, ids = sample.boxes[entry["box"] - 1], sample.ids[entry["box"] - 1]
        if tuple(entry["start"]) != box.start or not set(entry["false"]) <= set(ids):
            raise BigcountError(f"The marks of box {entry['box']} in {path} do not fit that box; {_SAVE_AGAIN}.")
        if not isinstance(entry["done"], bool):
            raise TypeError("done")
        missed = sum(_holds(box, voxel) for voxel in entry["missed"])
        if entry["done"]:
            finished[entry["box"] - 1] = len(ids), len(set(entry["false"])), missed
    return finished


def _holds(box: Box, voxel: list[int]) -> bool:
    if not all(type(at) is int for at in voxel):
        raise TypeError("missed")
    return sum(start <= at < stop for at, (start, stop) in zip(voxel, box.spans, strict=True)) == 3
