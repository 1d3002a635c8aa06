"""3 × 3 matrices that act on (y, x, 1)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bigcount.registration.spline import Floats


def shift(by: ArrayLike) -> Floats:
    matrix = np.eye(3)
    matrix[:2, 2] = by
    return matrix


def turn(angle: float, scale: float = 1.0) -> Floats:
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def zoom(scale: float) -> Floats:
    return turn(0, scale)


def angle_of(affine: Floats) -> float:
    """Return the angle of the nearest rotation."""
    return math.atan2(affine[1, 0] - affine[0, 1], affine[0, 0] + affine[1, 1])


def scale_of(affine: Floats) -> float:
    return math.sqrt(abs(np.linalg.det(affine[:2, :2])))


def apply(affine: Floats, points: ArrayLike) -> Floats:
    mapped: Floats = np.asarray(points) @ affine[:2, :2].T + affine[:2, 2]
    return mapped


def corners(extent: ArrayLike) -> Floats:
    return np.asarray([[0, 0], [0, 1], [1, 0], [1, 1]] * np.asarray(extent), float)
