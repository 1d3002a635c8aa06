"""Cubic B-splines on a uniform grid of control points.

::

    control   0       1       2       3       4       5
              ·       ·───────·───────·───────·       ·
    position -h       0       h      2h      3h      4h      measured from the image's edge

Positions are clamped to the cells between the second and the last but one control point.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def control_count(length: float, spacing: float) -> int:
    return max(math.ceil(length / spacing - 1e-9), 1) + 3


def basis(positions: Floats, spacing: float, count: int) -> Floats:
    """Return the (n, count) matrix that takes control points to their spline's values."""
    distances = np.abs(np.clip(positions / spacing, 0, count - 3)[:, None] + 1 - np.arange(count))
    weights: Floats = (np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
    return weights
