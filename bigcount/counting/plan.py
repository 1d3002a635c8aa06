"""Check the options against a volume, and settle all that decides the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigcount.blockwise.tiling import choose_tile
from bigcount.counting.scale import Scale
from bigcount.errors import BigcountError
from bigcount.geometry import Lengths, Shape, as_lengths, show
from bigcount.io.volume import Volume
from bigcount.networks.weights import Model

PerAxis = float | Sequence[float]

_SMALLEST_NUCLEUS = (1, 2, 2)  # voxels
_LARGEST_NUCLEUS = 256


@dataclass(frozen=True)
class Plan:
    """All that decides the answer, but for the voxels themselves."""

    model: Model
    threshold: float
    spacing_um: Lengths | None
    diameter: Lengths  #: in µm where the spacing is known, and in voxels where it is not
    diameter_voxels: Lengths
    scale: Scale
    tile: Shape


def choose_spacing(volume: Volume, spacing: PerAxis | None) -> Lengths | None:
    if spacing is not None:
        return per_axis("--spacing", spacing)
    if volume.spacing_is_partial:
        raise BigcountError(f"{volume.name} gives only part of its voxel size, or no unit; pass --spacing Z,Y,X in µm.")
    return volume.spacing_um


def choose_threshold(model: Model, threshold: float | None) -> float:
    if threshold is not None and not (isinstance(threshold, float | np.floating) and 0.01 <= threshold <= 0.99):
        raise BigcountError(f"--threshold must lie between 0.01 and 0.99, not {threshold!r}.")
    return float(threshold or model.settings.threshold)


def check_diameter(volume: Volume, spacing_um: Lengths | None, diameter: PerAxis) -> tuple[Lengths, Lengths]:
    """Return the diameter along each axis: in the spacing's units, and in voxels."""
    lengths = per_axis("--diameter", diameter)
    voxels = as_lengths(length / step for length, step in zip(lengths, spacing_um or (1, 1, 1), strict=True))
    _check_size(volume, voxels, spacing_um)
    return lengths, voxels


def make_plan(volume: Volume, model: Model, spacing_um: Lengths | None, threshold: float, diameter: PerAxis) -> Plan:
    lengths, voxels = check_diameter(volume, spacing_um, diameter)
    scale = Scale.fit(volume.shape, voxels, model.settings.diameter)
    tile = choose_tile(scale.model_shape, scale.step, model.generator.stride)
    return Plan(model, threshold, spacing_um, lengths, voxels, scale, tile)


def per_axis(option: str, given: PerAxis) -> Lengths:
    """Spread one positive number over z, y and x, or take three."""
    try:
        values = np.broadcast_to(np.asarray(given, float), 3)
    except (TypeError, ValueError):
        values = np.zeros(3)
    if not (np.isfinite(values) & (values > 0)).all():
        raise BigcountError(f"{option} must be one positive number, or three as Z,Y,X, not {given}.")
    return as_lengths(values)


def _check_size(volume: Volume, voxels: Lengths, spacing_um: Lengths | None) -> None:
    units = f"in µm, for voxels of {show(spacing_um)} µm" if spacing_um else "in voxels, since the spacing is unknown"
    remedy = f"check --diameter, which is {units}"
    if any(across < least for across, least in zip(voxels, _SMALLEST_NUCLEUS, strict=True)):
        raise BigcountError(
            f"Nuclei of {show(voxels)} voxels are under the limit of {show(_SMALLEST_NUCLEUS)}; {remedy}."
        )
    if max(voxels) > _LARGEST_NUCLEUS:
        raise BigcountError(
            f"Nuclei of {show(voxels)} voxels are over the limit of {_LARGEST_NUCLEUS}; "
            f"downsample the volume, or {remedy}."
        )
    for axis, size, across in zip("zyx", volume.shape, voxels, strict=True):
        if size < across / 2:
            raise BigcountError(
                f"{volume.name} is {size} voxels thick in {axis}, less than half a nucleus of {across:.4g}; "
                f"give a thicker volume, or {remedy}."
            )
