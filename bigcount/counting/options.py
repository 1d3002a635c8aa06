"""Check what the user asked for, before anything runs."""

import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.counting.methods import Method
from bigcount.counting.methods.gan import Gan
from bigcount.counting.methods.objects import Objects
from bigcount.counting.methods.watershed import Watershed
from bigcount.errors import BigcountError
from bigcount.geometry import Lengths, PerAxis, Shape, as_lengths, as_shape, per_axis
from bigcount.io.output import TABLES
from bigcount.io.volume import Volume
from bigcount.measuring.regions import Regions, open_regions
from bigcount.networks.model import SHIPPED, Model, load_model
from bigcount.results.table import LONGEST_SIDE
from bigcount.text import Progress, show

METHODS: dict[str, type[Method]] = {"gan": Gan, "watershed": Watershed, "objects": Objects}
_SMALLEST_NUCLEUS = (1, 2, 2)  # voxels
_LARGEST_NUCLEUS = 256
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Options:
    """How to count, with the model and the atlas opened. ``bigcount.count`` describes each option."""

    diameter: PerAxis | None = None  #: in µm where the spacing is known, and otherwise in voxels
    spacing: PerAxis | None = None  #: in µm
    method_name: str = "gan"
    threshold: float | None = None
    block: Shape | None = None  #: in input voxels
    labels: bool = False
    table: str = "csv"
    progress: Progress = False
    model_path: str | None = None  #: None for the shipped model
    model: Model | None = None  #: None where no network runs
    #: A generator that draws only distances cannot tell sizes, so the shipped one then calibrates.
    calibrating_model: Model | None = None
    atlas: Regions | None = None

    @classmethod
    def load(
        cls, *, method: str = "gan", model: Any = None, regions: Any = None, region_names: Any = None, **others: Any
    ) -> "Options":
        """Check the keywords of ``bigcount.count`` that say how to count, and open the files that they name."""
        options = cls(method_name=method, **others)
        if method not in METHODS:
            raise BigcountError(f"There is no method {method!r}; choose from {', '.join(METHODS)}.")
        if options.table not in TABLES:
            raise BigcountError(f"There is no table format {options.table!r}; choose {' or '.join(TABLES)}.")
        info = options.method.INFO
        uses_model = info.runs_network or options.estimates_diameter
        if model is not None and not uses_model:
            when = " once --diameter is given" * info.needs_diameter
            raise BigcountError(f"--method {method} uses no model{when}; leave out --model, or choose --method gan.")
        if options.threshold is not None:
            options.method.check_threshold(options.threshold)
            options = replace(options, threshold=float(options.threshold))
        for name in ("diameter", "spacing"):
            if getattr(options, name) is not None:
                per_axis(f"--{name}", getattr(options, name))
        if options.block is not None:
            options = replace(options, block=as_shape(map(math.ceil, per_axis("--block", options.block))))
        if uses_model:
            weights = load_model(SHIPPED if model is None else Path(model))
            calibrating, path = weights if weights.config.votes else load_model(), model and os.fspath(model)
            options = replace(options, model_path=path, model=weights, calibrating_model=calibrating)
        has_regions = regions is not None or region_names is not None
        return replace(options, atlas=open_regions(regions, region_names)) if has_regions else options

    @property
    def method(self) -> type[Method]:
        """The class of the chosen method."""
        return METHODS[self.method_name]

    @property
    def estimates_diameter(self) -> bool:
        """Whether the method needs a diameter, and none was given."""
        return self.diameter is None and self.method.INFO.needs_diameter

    def apply(self, volume: Volume) -> Volume:
        """Return a volume with the spacing to use, and refuse one that these options do not suit."""
        if max(volume.shape) > LONGEST_SIDE:
            raise BigcountError(f"{volume.name} is over the limit of {LONGEST_SIDE:,} voxels a side; pass --box.")
        volume = volume.with_spacing(self.spacing)
        if self.diameter is not None:
            diameter_in_voxels(volume, self.diameter)
        if self.atlas:
            self.atlas.check(volume)
        return volume


def diameter_in_voxels(volume: Volume, diameter: PerAxis) -> Lengths:
    """Convert a diameter in a volume's units to voxels along z, y and x, and refuse an impossible one."""
    spacing_um = volume.spacing_um
    voxels = as_lengths(np.divide(per_axis("--diameter", diameter), spacing_um or 1))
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
    return voxels


def log_diameter(volume: Volume, diameter: PerAxis, *, is_estimated: bool) -> Lengths:
    """Convert a diameter to voxels with ``diameter_in_voxels``, log it in both units, and return the voxels."""
    voxels = diameter_in_voxels(volume, diameter)
    in_um = f"{show(per_axis('--diameter', diameter))} µm, or " if volume.spacing_um else ""
    logger.info("Diameter  %s%s voxels%s", in_um, show(voxels), " (estimated)" * is_estimated)
    return voxels
