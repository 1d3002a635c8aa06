"""The map between each plane of the volume and its section, and the file that holds these maps.

A ``Transform`` takes points as (y, x) in pixels, with pixel centres at integers. It runs from the volume to the
section, as resampling needs it::

    volume(p) = section(affine · (p + u(p)))

``u`` is the paper's free-form deformation, a cubic B-spline on a uniform grid of control points. Positions are
clamped to the cells between the second and the last but one of those::

    control   0       1       2       3       4       5
              ·       ·───────·───────·───────·       ·
    position -h       0       h      2h      3h      4h      measured from the image's edge

The functions at the end make and measure the estimation's affines, which are 3 × 3 matrices that act on (y, x, 1).
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from bigcount.errors import BigcountError
from bigcount.io.output import TRANSFORMS
from bigcount.io.volume import read_errors

#: The most by which neighbouring control points differ along an axis, in grid spacings. Below a half, ``u`` is a
#: contraction, so the map cannot fold, and it can be inverted by iteration.
STEEPEST = 0.45
_TOLERANCE_PIXELS = 1e-5
_MOST_STEPS = 300

Floats = NDArray[np.floating]
Size = tuple[int, int]  #: height and width, in pixels
Flag = Literal["missing", "blank", "unrelated", "break", "reference"]  #: explained in ``report.MEANINGS``

FORMAT_VERSION = 1
_KEY = "bigcount.transforms"
FIGURES = ("correlation_before", "correlation", "reference_nmi")


@dataclass(frozen=True, eq=False)
class Transform:
    """An affine and a B-spline deformation, which together map a plane of the volume to its section."""

    affine: Floats  #: (2, 3)
    controls: Floats  #: (2, rows, columns), in the volume's pixels. Control point (1, 1) lies at (-0.5, -0.5).
    spacing: float  #: between control points, in the volume's pixels

    def to_section(self, points: Floats) -> Floats:
        """Map (n, 2) points of the volume's plane to the section."""
        return (points + self._displacement(points)) @ self.affine[:, :2].T + self.affine[:, 2]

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
        """Map every pair of ``ys`` and ``xs`` to the section, as (2, len(ys), len(xs)). This is the quick way."""
        _, rows, columns = self.controls.shape
        moved = basis(ys + 0.5, self.spacing, rows) @ self.controls @ basis(xs + 0.5, self.spacing, columns).T
        moved[0] += ys[:, None]
        moved[1] += xs
        return np.tensordot(self.affine[:, :2], moved, 1) + self.affine[:, 2, None, None]

    def _displacement(self, points: Floats) -> Floats:
        cells = np.clip((points + 0.5) / self.spacing, 0, np.array(self.controls.shape[1:]) - 3).T + 1
        parts = [ndimage.map_coordinates(part, cells, float, 3, "nearest", prefilter=False) for part in self.controls]
        return np.stack(parts, axis=1)


def control_count(length: float, spacing: float) -> int:
    """Return how many control points, ``spacing`` apart, cover a side of ``length``."""
    return max(math.ceil(length / spacing - 1e-9), 1) + 3


def basis(positions: Floats, spacing: float, count: int) -> Floats:
    """Return the (n, count) matrix that takes control points to their spline's values."""
    distances = np.abs(np.clip(positions / spacing, 0, count - 3)[:, None] + 1 - np.arange(count))
    weights: Floats = (np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
    return weights


@dataclass(frozen=True)
class Placement:
    """One plane's transform, its flag, and the figures of how well it matches."""

    transform: Transform | None  #: None only for a missing section
    flag: Flag | None = None
    #: The local correlation with its neighbours, from 0 to 1 whatever its sign, after pre-alignment and at the end
    correlation_before: float | None = None
    correlation: float | None = None
    reference_nmi: float | None = None  #: normalised mutual information with its reference, from 1 to 2


@dataclass(frozen=True)
class Alignment:
    """The volume's frame, and the placement of each of its planes."""

    shape: tuple[int, int]  #: of the volume's planes
    placements: list[Placement]
    pixel: float  #: the side of the volume's pixels, in those of the typical section
    #: With references, how many of the volume's pixels span one of theirs. The top left corners coincide.
    magnification: float | None = None


@dataclass(frozen=True)
class SavedTransforms:
    """An alignment and the sections that it was found for, as ``transforms.safetensors`` holds them."""

    alignment: Alignment
    names: list[str | None]  #: of the section in each plane
    shapes: list[Size | None]
    spacing_um: tuple[float | None, ...]  #: of the volume

    def to_bytes(self) -> bytes:
        """Return the file: safetensors, with all that is not an array as JSON in its metadata."""
        alignment, arrays, planes = self.alignment, {}, []
        for z, (placement, name, shape) in enumerate(zip(alignment.placements, self.names, self.shapes, strict=True)):
            if transform := placement.transform:
                arrays[f"{z}.affine"], arrays[f"{z}.controls"] = transform.affine, transform.controls
            plane = {"name": name, "shape": shape, "flag": placement.flag, "spacing": transform and transform.spacing}
            planes.append(plane | figures(placement))
        about = {
            "format_version": FORMAT_VERSION,
            "shape": [int(side) for side in alignment.shape],
            "pixel": alignment.pixel,
            "magnification": alignment.magnification,
            "spacing_um": self.spacing_um,
            "planes": planes,
        }
        arrays = {name: np.ascontiguousarray(array, np.float64) for name, array in arrays.items()}
        return safetensors.numpy.save(arrays, {_KEY: json.dumps(about, default=float)})


def figures(placement: Placement) -> dict[str, float | None]:
    """Return a placement's figures by name, to four decimals, with None for those that it lacks."""
    values = {name: getattr(placement, name) for name in FIGURES}
    return {name: round(float(x), 4) if x is not None and np.isfinite(x) else None for name, x in values.items()}


def load_transforms(out: str | os.PathLike[str]) -> SavedTransforms:
    """Read the transforms of a folder that ``register`` wrote, or their file itself."""
    path = Path(out) if Path(out).is_file() else Path(out) / TRANSFORMS
    if not path.is_file():
        raise BigcountError(f"{out} holds no {TRANSFORMS}; give the folder that `bigcount register` wrote.")
    with read_errors(str(path)), safetensors.safe_open(path, "numpy") as file:
        if _KEY not in (file.metadata() or {}):
            raise BigcountError(f"{path} holds no transforms; give the folder that `bigcount register` wrote.")
        about = json.loads(file.metadata()[_KEY])
        if about["format_version"] > FORMAT_VERSION:
            raise BigcountError(
                f"{path} is in version {about['format_version']} of its format, and this bigcount reads up to "
                f"{FORMAT_VERSION}; upgrade bigcount."
            )
        planes, (height, width) = about["planes"], about["shape"]
        placements = [
            Placement(_transform(file, z, plane["spacing"]), plane["flag"], *(plane[name] for name in FIGURES))
            for z, plane in enumerate(planes)
        ]
        return SavedTransforms(
            Alignment((height, width), placements, about["pixel"], about["magnification"]),
            [plane["name"] for plane in planes],
            [plane["shape"] and tuple(plane["shape"]) for plane in planes],
            tuple(about["spacing_um"]),
        )


def _transform(file: Any, z: int, spacing: float | None) -> Transform | None:
    if spacing is None:
        return None
    affine, controls = file.get_tensor(f"{z}.affine"), file.get_tensor(f"{z}.controls")
    is_shaped = affine.shape == (2, 3) and controls.ndim == 3 and len(controls) == 2 and min(controls.shape[1:]) >= 4
    is_finite = np.isfinite(affine).all() and np.isfinite(controls).all() and 0 < spacing < np.inf
    if not (is_shaped and is_finite and np.linalg.det(affine[:, :2])):
        raise ValueError(f"plane {z} has no sound transform")
    return Transform(affine, controls, spacing)


def translation(by: ArrayLike) -> Floats:
    """Return the affine that shifts by (y, x), or by one number along both."""
    matrix = np.eye(3)
    matrix[:2, 2] = by
    return matrix


def rotation(angle: float, scale: float = 1.0) -> Floats:
    """Return the affine that turns about the origin by ``angle`` in radians, and scales."""
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def scaling(scale: float) -> Floats:
    """Return the affine that scales evenly about the origin."""
    return rotation(0, scale)


def angle_of(affine: Floats) -> float:
    """Return the angle of the rotation nearest to an affine, in radians."""
    return math.atan2(affine[1, 0] - affine[0, 1], affine[0, 0] + affine[1, 1])


def scale_of(affine: Floats) -> float:
    """Return the geometric mean of an affine's two scales."""
    return math.sqrt(abs(np.linalg.det(affine[:2, :2])))


def apply_affine(affine: Floats, points: ArrayLike) -> Floats:
    """Map (..., 2) points through an affine."""
    mapped: Floats = np.asarray(points) @ affine[:2, :2].T + affine[:2, 2]
    return mapped


def corners(extent: ArrayLike) -> Floats:
    """Return the (4, 2) corners of a rectangle from the origin to ``extent``."""
    return np.asarray([[0, 0], [0, 1], [1, 0], [1, 1]] * np.asarray(extent), float)
