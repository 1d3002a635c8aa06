"""Find how large and how bright a volume's nuclei are."""

import logging
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from bigcount.blockwise.run import Runner
from bigcount.counting.diameter import estimate_diameter
from bigcount.counting.intensity import Intensity
from bigcount.counting.plan import check_diameter
from bigcount.counting.readings import Window, estimate_intensity
from bigcount.counting.survey import survey
from bigcount.geometry import Lengths, PerAxis, show
from bigcount.io.volume import Volume
from bigcount.networks.weights import Model

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Calibration:
    diameter: Lengths  #: in µm where the spacing is known, and in voxels where it is not
    diameter_voxels: Lengths
    windows: list[Window] = field(repr=False)  #: the survey's sample
    intensity: Intensity | None  #: None if nothing stands out from the noise


def calibrate(
    runner: Runner,
    volume: Volume,
    model: Model,
    spacing_um: Lengths | None,
    diameter: PerAxis | None,
    *,
    progress: bool,
) -> Calibration:
    """Check the diameter, or estimate it with ``model``; then sample the volume's intensities, and log both."""
    estimated = diameter is None
    if diameter is None:
        with tqdm(desc="Estimating the diameter", unit=" sizes", leave=False, disable=not progress) as bar:
            voxels = estimate_diameter(runner, volume, model, bar.update)
        # Three digits, so that passing what is shown as --diameter repeats the run.
        diameter = [float(f"{length:.3g}") for length in np.multiply(voxels, spacing_um or 1)]
    lengths, voxels = check_diameter(volume, spacing_um, diameter)
    in_um = f"{show(lengths)} µm, or " if spacing_um else ""
    logger.info("Diameter  %s%s voxels%s", in_um, show(voxels), " (estimated)" * estimated)

    windows, intensity = sample_intensity(runner, volume, voxels, progress=progress)
    if not intensity:
        logger.warning("Nothing of this size stands out from the noise; check --diameter and --channel.")
    return Calibration(lengths, voxels, windows, intensity)


def sample_intensity(
    runner: Runner, volume: Volume, diameter_voxels: Lengths, *, progress: bool
) -> tuple[list[Window], Intensity | None]:
    with tqdm(desc="Sampling intensities", unit=" windows", leave=False, disable=not progress) as bar:
        windows = survey(runner, volume, diameter_voxels, bar.update)
    if intensity := estimate_intensity(windows):
        logger.info("Levels    background %.5g, nucleus %.5g", intensity.background, intensity.nucleus)
    return windows, intensity
