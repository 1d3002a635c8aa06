"""Check what the user asked for, before anything runs."""

import functools
import logging
import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.backend import is_usable
from bigcount.counting.table import LONGEST_SIDE
from bigcount.errors import BigcountError
from bigcount.geometry import Lengths, PerAxis, Shape, as_lengths, as_shape, per_axis, show
from bigcount.io.results import TABLES
from bigcount.io.volume import Volume
from bigcount.networks.weights import SHIPPED, Model, load_model
from bigcount.regions.pipeline import Regions, open_regions

_SMALLEST_NUCLEUS = (1, 2, 2)  # voxels
_LARGEST_NUCLEUS = 256
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Options:
    """How to count. ``bigcount.count`` describes each field."""

    diameter: PerAxis | None = None
    spacing: PerAxis | None = None
    method: str = "gan"
    model: str | os.PathLike[str] | None = None
    threshold: float | None = None
    block: PerAxis | None = None
    labels: bool = False
    regions: Any = None
    region_names: Any = None
    table: str = "csv"
    progress: bool = False

    def __post_init__(self) -> None:
        if self.method not in ("gan", "watershed", "objects"):
            raise BigcountError(f"There is no method {self.method!r}; choose gan, watershed or objects.")
        if self.table not in TABLES:
            raise BigcountError(f"There is no table format {self.table!r}; choose {' or '.join(TABLES)}.")
        if self.model is not None and not self.uses_model:
            when = " once --diameter is given" if self.method == "watershed" else ""
            raise BigcountError(
                f"--method {self.method} uses no model{when}; leave out --model, or choose --method gan."
            )
        _check_threshold(self.method, self.threshold)
        for name in ("diameter", "spacing", "block"):
            if getattr(self, name) is not None:
                per_axis(f"--{name}", getattr(self, name))
        if self.uses_model:
            _ = self.weights  # so that a damaged file is refused now
        _ = self.atlas

    @property
    def estimates_diameter(self) -> bool:
        return self.diameter is None and self.method != "objects"

    @property
    def uses_model(self) -> bool:
        """The watershed needs a model only to estimate the diameter."""
        return self.method == "gan" or self.estimates_diameter

    @functools.cached_property
    def weights(self) -> Model:
        return load_model(SHIPPED if self.model is None else Path(self.model))

    @functools.cached_property
    def calibrating_weights(self) -> Model:
        """A generator that draws only distances cannot tell sizes, so the shipped one then calibrates."""
        return self.weights if self.weights.integer else load_model()

    @functools.cached_property
    def atlas(self) -> Regions | None:
        if self.regions is None and self.region_names is None:
            return None
        return open_regions(self.regions, self.region_names)

    @property
    def model_summary(self) -> dict[str, str | None] | None:
        path = None if self.model is None else os.fspath(self.model)
        return {"path": path, "sha256": self.weights.sha256} if self.uses_model else None

    @property
    def block_shape(self) -> Shape | None:
        return None if self.block is None else as_shape(map(math.ceil, per_axis("--block", self.block)))

    def check(self, volume: Volume) -> Lengths | None:
        """Refuse a volume that these options do not suit, and return its spacing in µm."""
        if max(volume.shape) > LONGEST_SIDE:
            raise BigcountError(f"{volume.name} is over the limit of {LONGEST_SIDE:,} voxels a side; pass --box.")
        spacing_um = choose_spacing(volume, self.spacing)
        if self.diameter is not None:
            check_diameter(volume, spacing_um, self.diameter)
        if self.atlas:
            self.atlas.check(volume, spacing_um)
        return spacing_um


def _check_threshold(method: str, threshold: float | None) -> None:
    if threshold is None:
        return
    if method == "gan":
        if not (isinstance(threshold, float | np.floating) and 0.01 <= threshold <= 0.99):
            raise BigcountError(f"--threshold must lie between 0.01 and 0.99, not {threshold!r}.")
    elif not (isinstance(threshold, numbers.Real) and is_usable(threshold)):
        raise BigcountError(f"--threshold must be an intensity for --method {method}, not {threshold!r}.")


def choose_spacing(volume: Volume, spacing: PerAxis | None) -> Lengths | None:
    if spacing is not None:
        return per_axis("--spacing", spacing)
    if volume.spacing_is_partial:
        raise BigcountError(f"{volume.name} gives only part of its voxel size, or no unit; pass --spacing Z,Y,X in µm.")
    return volume.spacing_um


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


def show_diameter(
    volume: Volume, spacing_um: Lengths | None, diameter: PerAxis, *, estimated: bool
) -> tuple[Lengths, Lengths]:
    """Check and log a diameter, and return it in the spacing's units and in voxels."""
    lengths, voxels = check_diameter(volume, spacing_um, diameter)
    in_um = f"{show(lengths)} µm, or " if spacing_um else ""
    logger.info("Diameter  %s%s voxels%s", in_um, show(voxels), " (estimated)" * estimated)
    return lengths, voxels
