"""The default threshold of the two baselines: Otsu's, from a bounded sample."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.counting.levels import Levels

_LEAST_RISE = 0.1  # of the way from the ground to the nuclei
logger = logging.getLogger("bigcount")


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


def default_threshold(sample: list[NDArray[Any]], levels: Levels) -> float:
    """Return Otsu's threshold of ``sample``, unless it lies in the background.

    Otsu's method needs two classes of comparable weight. Where nuclei are rare it cuts the noise in half, and
    beside a wide margin it parts the margin from the rest.
    """
    threshold = otsu(np.concatenate([values.ravel() for values in sample]))
    if threshold is not None and threshold >= levels.ground + _LEAST_RISE * (levels.height - levels.ground):
        logger.info("Threshold %.6g (Otsu's)", threshold)
        return threshold
    threshold = (levels.floor + levels.height) / 2
    logger.info("Threshold %.6g (half a nucleus's height, since Otsu's lies in the background)", threshold)
    return threshold
