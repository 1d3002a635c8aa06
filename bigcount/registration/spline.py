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


def taps(positions: Floats, spacing: float, count: int) -> tuple[NDArray[np.intp], Floats]:
    """Return the four control points that act at each position, and their weights. Both are (n, 4)."""
    cells = np.clip(positions / spacing, 0, count - 3)
    first = np.minimum(cells.astype(np.intp), count - 4)
    t = cells - first
    weights = np.stack([(1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, -3 * t**3 + 3 * t**2 + 3 * t + 1, t**3], axis=1) / 6
    return first[:, None] + np.arange(4), weights


def basis(positions: Floats, spacing: float, count: int) -> Floats:
    """Return the (n, count) matrix that takes control points to their spline's values."""
    matrix = np.zeros((len(positions), count))
    np.put_along_axis(matrix, *taps(positions, spacing, count), axis=1)
    return matrix
