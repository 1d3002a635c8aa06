"""Check the options against a volume, and settle all that decides the answer."""

import numbers
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bigcount.backend import Backend
from bigcount.blockwise.run import Reader
from bigcount.counting.components import BlockCores, Cores
from bigcount.counting.intensity import Intensity
from bigcount.counting.scale import Scale, is_usable
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, Shape, as_lengths, per_axis, show
from bigcount.io.volume import Volume

_SMALLEST_NUCLEUS = (1, 2, 2)  # voxels
_LARGEST_NUCLEUS = 256


class Finder(Protocol):
    """A method's work on the blocks of its grid. It travels to the workers."""

    def source(self, block: Box) -> Box:
        """Return the input voxels that ``find`` reads."""

    def find(self, backend: Backend, block: Box, read: Reader) -> BlockCores:
        """Return the parts of cores in a block."""

    def accept(self, cores: Cores) -> Cores:
        """Return those of the whole cores that are nuclei, with a peak of 255 for a score of 1."""


@dataclass(frozen=True)
class Plan:
    """All that decides the answer, but for the voxels themselves."""

    scale: Scale
    tile: Shape
    threshold: float | None
    intensity: Intensity | None
    finder: Finder | None  #: None if nothing stands out from the noise, and then no block needs to run
    usual_block: Shape | None = None  #: in input voxels, for a method that has its own


def choose_spacing(volume: Volume, spacing: PerAxis | None) -> Lengths | None:
    if spacing is not None:
        return per_axis("--spacing", spacing)
    if volume.spacing_is_partial:
        raise BigcountError(f"{volume.name} gives only part of its voxel size, or no unit; pass --spacing Z,Y,X in µm.")
    return volume.spacing_um


def check_method(method: str, *, has_model: bool, has_diameter: bool) -> None:
    if method not in ("gan", "watershed", "objects"):
        raise BigcountError(f"There is no method {method!r}; choose gan, watershed or objects.")
    if has_model and not uses_model(method, has_diameter=has_diameter):
        when = " once --diameter is given" if method == "watershed" else ""
        raise BigcountError(f"--method {method} uses no model{when}; leave out --model, or choose --method gan.")


def uses_model(method: str, *, has_diameter: bool) -> bool:
    """The watershed needs a model only to estimate the diameter."""
    return method == "gan" or (method == "watershed" and not has_diameter)


def check_threshold(method: str, threshold: float | None) -> float | None:
    if threshold is None:
        return None
    if method == "gan":
        if not (isinstance(threshold, float | np.floating) and 0.01 <= threshold <= 0.99):
            raise BigcountError(f"--threshold must lie between 0.01 and 0.99, not {threshold!r}.")
    elif not (isinstance(threshold, numbers.Real) and is_usable(threshold)):
        raise BigcountError(f"--threshold must be an intensity for --method {method}, not {threshold!r}.")
    return float(threshold)


def check_diameter(volume: Volume, spacing_um: Lengths | None, diameter: PerAxis) -> tuple[Lengths, Lengths]:
    """Return the diameter along each axis: in the spacing's units, and in voxels."""
    lengths = per_axis("--diameter", diameter)
    voxels = as_lengths(length / step for length, step in zip(lengths, spacing_um or (1, 1, 1), strict=True))
    _check_size(volume, voxels, spacing_um)
    return lengths, voxels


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
