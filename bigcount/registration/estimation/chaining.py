"""Without references: chain the matches between sections into one frame that neither drifts nor straightens."""

import numpy as np

from bigcount.registration.estimation import trend
from bigcount.registration.estimation.affines import angle_of, apply, shift, turn
from bigcount.registration.spline import Floats

_MOST_BENDS = 8  # terms of an object's own curve
_WANDERING = 0.01  # of a section's side
_CAREFUL = np.radians(3)


def steadied(poses: list[Floats], centres: list[Floats], extents: list[Floats]) -> list[Floats]:
    """Take from chained affines what is the object's own shape, or drift, and centre them on the origin.

    Chaining makes every section look like the one before, which turns a cone into a cylinder and a banana into a
    rod. But the knife and the mounting act on each section on its own, so whatever changes steadily from section
    to section belongs to the object. ``centres`` are the tissue's, and ``extents`` the sections'.
    """
    angles = np.array([angle_of(pose) for pose in poses])
    strains = np.array([(turn(-angle) @ pose)[:2, :2].ravel() for angle, pose in zip(angles, poses, strict=True)])
    steady = np.tile(np.eye(3), (len(poses), 1, 1))
    steady[:, :2, :2] = trend.of(strains).reshape(-1, 2, 2)
    typical = angles[np.cos(angles[:: len(angles) // 500 + 1, None] - angles).sum(0).argmax()]
    turns = typical + _twist((angles - typical + np.pi) % (2 * np.pi) - np.pi)
    moved: list[Floats] = []
    before = np.eye(3)
    for pose, centre, strain, angle in zip(poses, centres, steady, turns, strict=True):
        # Each section's correction agrees with the one before at the tissue, so that it shifts nothing there.
        pivot = apply(np.linalg.inv(pose), centre)
        before = shift(apply(before, pivot)) @ turn(angle) @ strain @ shift(-pivot)
        moved.append(pose @ np.linalg.inv(before))
    middles = np.array([apply(np.linalg.inv(pose), extent / 2) for pose, extent in zip(moved, extents, strict=True)])
    path = _path(middles, _WANDERING * float(np.median(extents)))
    return [pose @ shift(middle) for pose, middle in zip(moved, path, strict=True)]


def _twist(angles: Floats) -> Floats:
    """Sections that were mounted at any angle say nothing of a twist."""
    twist = _path(angles[:, None], 2 * _WANDERING)[:, 0]
    return twist if np.median(np.abs(angles - twist)) < _CAREFUL else np.full_like(twist, np.median(angles))


def _path(values: Floats, tolerance: float) -> Floats:
    """Return the trend of how the sections lie on their slides, if they scatter evenly about it.

    If they lie in runs, as when each slide or batch has its own offset, the trend is not the object's.
    """
    middle = np.median(values, axis=0)
    path = trend.of(values, _MOST_BENDS)
    for _ in range(3):  # a few sections may lie anywhere
        limit = 4 * np.median(np.abs(values - path), axis=0) + tolerance / 10
        tame = path + np.clip(values - path, -limit, limit)
        path = trend.of(tame, _MOST_BENDS)
    scatter = tame - path
    is_even = (scatter[1:] * scatter[:-1]).sum() < 0.2 * np.square(scatter).sum() or scatter.std() < tolerance
    return path if is_even else np.tile(middle, (len(values), 1))
