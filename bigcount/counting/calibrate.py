"""Find how large and how bright a volume's nuclei are."""

import logging

import numpy as np
from tqdm import tqdm

from bigcount.blockwise.run import Runner
from bigcount.counting.diameter import estimate_diameter
from bigcount.counting.intensity import Intensity
from bigcount.counting.options import check_diameter
from bigcount.counting.readings import Window, estimate_intensity
from bigcount.counting.survey import survey
from bigcount.geometry import Lengths, PerAxis, show
from bigcount.io.volume import Volume
from bigcount.networks.weights import Model

logger = logging.getLogger("bigcount")


def find_diameter(
    runner: Runner, volume: Volume, model: Model, spacing_um: Lengths | None, *, progress: bool, hurry: bool = False
) -> list[float]:
    """Estimate the diameter in the spacing's units. In a ``hurry``, a nearly empty volume is not searched through."""
    with tqdm(desc="Estimating the diameter", unit=" sizes", leave=False, disable=not progress) as bar:
        voxels = estimate_diameter(runner, volume, model, bar.update, hurry=hurry)
    # Three digits, so that passing what is shown as --diameter repeats the run.
    return [float(f"{length:.3g}") for length in np.multiply(voxels, spacing_um or 1)]


def show_diameter(
    volume: Volume, spacing_um: Lengths | None, diameter: PerAxis, *, estimated: bool
) -> tuple[Lengths, Lengths]:
    """Check and log a diameter, and return it in the spacing's units and in voxels."""
    lengths, voxels = check_diameter(volume, spacing_um, diameter)
    in_um = f"{show(lengths)} µm, or " if spacing_um else ""
    logger.info("Diameter  %s%s voxels%s", in_um, show(voxels), " (estimated)" * estimated)
    return lengths, voxels


def sample_intensity(
    runner: Runner, volume: Volume, diameter_voxels: Lengths, *, progress: bool
) -> tuple[list[Window], Intensity | None]:
    with tqdm(desc="Sampling intensities", unit=" windows", leave=False, disable=not progress) as bar:
        windows = survey(runner, volume, diameter_voxels, bar.update)
    return windows, estimate_intensity(windows)
