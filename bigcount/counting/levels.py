"""The intensities in and around clear spots, against which a baseline's threshold is checked. No model runs."""

from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from bigcount.blockwise.run import Runner
from bigcount.counting.detections import weighted_quantile
from bigcount.counting.intensity import Intensity
from bigcount.counting.survey import survey
from bigcount.geometry import Lengths
from bigcount.io.volume import Volume


@dataclass(frozen=True)
class Levels:
    ground: float  #: around the nuclei in the darkest places. What is darker still is margin or medium.
    floor: float  #: around a typical nucleus
    height: float  #: at its top

    @property
    def intensity(self) -> Intensity:
        return Intensity(self.ground, self.height)


def measure_levels(runner: Runner, volume: Volume, diameter: Lengths, *, progress: bool) -> Levels | None:
    """Return the levels of the survey's clear spots, or None if nothing stands out from the noise."""
    with tqdm(desc="Sampling intensities", unit=" windows", leave=False, disable=not progress) as bar:
        spots = next(survey(runner, volume, diameter, bar.update), None)
    if spots is None or not len(spots := spots[spots["is_clear"]]):
        return None
    floor, contrast = (weighted_quantile(spots[name], 0.5, spots["contrast"]) for name in ("ground", "contrast"))
    return Levels(float(np.quantile(spots["ground"], 0.01)), floor, floor + contrast)
