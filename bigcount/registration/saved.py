"""The file of transforms: safetensors, with all that is not an array as JSON in its metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bigcount.errors import BigcountError
from bigcount.io.output import TRANSFORMS
from bigcount.io.volume import read_errors
from bigcount.registration.alignment import Alignment, Placement
from bigcount.registration.section import Size
from bigcount.registration.transform import Transform

FORMAT_VERSION = 1
_KEY = "bigcount.transforms"
FIGURES = ("correlation_before", "correlation", "reference_nmi")


@dataclass(frozen=True)
class Saved:
    """An alignment, and what it was found for."""

    alignment: Alignment
    names: list[str | None]  #: of the section in each plane
    shapes: list[Size | None]
    spacing_um: tuple[float | None, ...]  #: of the volume

    def to_bytes(self) -> bytes:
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
    values = {name: getattr(placement, name) for name in FIGURES}
    return {name: round(float(x), 4) if x is not None and np.isfinite(x) else None for name, x in values.items()}


def load(out: str | os.PathLike[str]) -> Saved:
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
        return Saved(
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
