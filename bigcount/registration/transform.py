"""The map between a plane of the volume and its section.

Points are (y, x) in pixels, with pixel centres at integers. The map runs from the volume to the section, as
resampling needs it::

    volume(p) = section(affine · (p + u(p)))

``u`` is a cubic B-spline, the paper's free-form deformation.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bigcount.registration.spline import Floats, basis

#: The most by which neighbouring control points differ along an axis, in grid spacings. Below a half, ``u`` is a
#: contraction, so the map cannot fold, and it can be inverted by iteration.
STEEPEST = 0.45
_TOLERANCE_PIXELS = 1e-5
_MOST_STEPS = 300


@dataclass(frozen=True, eq=False)
class Transform:
    affine: Floats  #: (2, 3)
    controls: Floats  #: (2, rows, columns), in the volume's pixels. Control point (1, 1) lies at (-0.5, -0.5).
    spacing: float  #: between control points, in the volume's pixels

    def to_section(self, points: Floats) -> Floats:
        """Map (n, 2) points of the volume's plane to the section."""
        mapped: Floats = (points + self._displacement(points)) @ self.affine[:, :2].T + self.affine[:, 2]
        return mapped

    def to_volume(self, points: Floats) -> Floats:
        """Map (n, 2) points of the section to the volume's plane."""
        goal = (points - self.affine[:, 2]) @ np.linalg.inv(self.affine[:, :2]).T
        found: Floats = goal.copy()
        moving = np.arange(len(goal))
        for _ in range(_MOST_STEPS):
            before = found[moving]
            found[moving] = goal[moving] - self._displacement(before)
            moving = moving[np.abs(found[moving] - before).max(axis=1) > _TOLERANCE_PIXELS]
            if not len(moving):
                break
        return found

    def grid(self, ys: Floats, xs: Floats) -> Floats:
        """As ``to_section``, and much quicker, for every pair of ``ys`` and ``xs``. Returns (2, len(ys), len(xs))."""
        _, rows, columns = self.controls.shape
        moved = basis(ys + 0.5, self.spacing, rows) @ self.controls @ basis(xs + 0.5, self.spacing, columns).T
        moved[0] += ys[:, None]
        moved[1] += xs
        mapped: Floats = np.tensordot(self.affine[:, :2], moved, 1) + self.affine[:, 2, None, None]
        return mapped

    def _displacement(self, points: Floats) -> Floats:
        cells = np.clip((points + 0.5) / self.spacing, 0, np.array(self.controls.shape[1:]) - 3).T + 1
        parts = [ndimage.map_coordinates(part, cells, float, 3, "nearest", prefilter=False) for part in self.controls]
        return np.stack(parts, axis=1)
