"""The baselines' levels and default threshold, from the survey's spots and Otsu's method. No model runs."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.counting.calibration.detections import weighted_quantile
from bigcount.counting.calibration.survey import survey
from bigcount.geometry import Lengths
from bigcount.io.volume import Volume
from bigcount.networks.model import Intensity
from bigcount.progress import Bar, Progress

_LEAST_RISE = 0.1  # of the way from the ground to the nuclei

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class IntensityStats:
    """The intensities in and around nuclei, in the units of the input."""

    background: float  #: around the nuclei in the darkest places. What is darker still is margin or medium.
    local_background: float  #: around a typical nucleus
    peak: float  #: at a typical nucleus's top

    @property
    def intensity(self) -> Intensity:
        """The background and the peak, as the summary gives them."""
        return Intensity(self.background, self.peak)


def find_intensities(runner: Runner, volume: Volume, diameter: Lengths, *, progress: Progress) -> IntensityStats | None:
    """Return the intensities of the survey's clear spots, or None if nothing stands out from the noise."""
    with Bar(progress, "Sampling intensities", unit=" windows") as bar:
        spots = next(survey(runner, volume, diameter, bar.advance), None)
    if spots is None or not len(spots := spots[spots["is_clear"]]):
        return None
    floor, contrast = (weighted_quantile(spots[name], 0.5, spots["contrast"]) for name in ("ground", "contrast"))
    return IntensityStats(float(np.quantile(spots["ground"], 0.01)), floor, floor + contrast)


def otsu(values: NDArray[Any]) -> float | None:
    """Return the least value of the brighter class, or None if all values are the same.

    The classes are those with the greatest variance between them (Otsu, 1979). Every distinct value is tried,
    so neither the order of the values nor a choice of bins can move the answer.

    >>> otsu(np.array([1, 2, 2, 3, 8, 9]))
    8.0
    """
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2:
        return None
    darker = counts.cumsum()[:-1].astype(float)
    deviations = (levels.astype(float) - np.average(levels.astype(float), weights=counts)) * counts
    variance = deviations.cumsum()[:-1] ** 2 / (darker * (values.size - darker))
    return float(levels[variance.argmax() + 1])


def default_threshold(sample: list[NDArray[Any]], levels: IntensityStats) -> float:
    """Return Otsu's threshold of ``sample``, unless it lies in the background.

    Otsu's method needs two classes of comparable weight. Where nuclei are rare it cuts the noise in half, and
    beside a wide margin it parts the margin from the rest.
    """
    threshold = otsu(np.concatenate([values.ravel() for values in sample]))
    if threshold is not None and threshold >= levels.background + _LEAST_RISE * (levels.peak - levels.background):
        logger.info("Threshold %.6g (Otsu's)", threshold)
        return threshold
    threshold = (levels.local_background + levels.peak) / 2
    logger.info("Threshold %.6g (half a nucleus's height, since Otsu's lies in the background)", threshold)
    return threshold
