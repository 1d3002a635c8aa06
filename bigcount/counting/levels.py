"""The intensities in and around clear nuclei, against which a baseline's threshold is checked.

The survey lets some blobs through that are no nuclei: bumps of noise, the bright end of a ramp, the corner of a
margin. A model rejects those later. A threshold cannot, so the baselines need a stricter look.
"""

from dataclasses import dataclass

import numpy as np

from bigcount.blockwise.run import Runner
from bigcount.counting.blobs import Blobs
from bigcount.counting.readings import Window, blobs_in, noise_in
from bigcount.counting.survey import examine_around
from bigcount.geometry import Lengths
from bigcount.io.volume import Volume

_CLEAR = 15  # the least typical contrast, in σ of the noise averaged over one nucleus
_SECOND_LOOKS = (0.2, 0.5, 0.8)  # quantiles of contrast


@dataclass(frozen=True)
class Levels:
    ground: float  #: around the nuclei in the darkest places. What is darker still is margin or medium.
    floor: float  #: around a typical nucleus
    height: float  #: at its top


def measure_levels(runner: Runner, volume: Volume, diameter: Lengths, windows: list[Window]) -> Levels | None:
    """Return the levels that the survey's ``windows`` show, or None if they hold no clear nuclei."""
    blobs = blobs_in(windows)
    if not blobs:
        return None
    # A nucleus on the corner of a window looks like a ramp, and it may be the only one.
    places = [blobs.place_at(share) for share in _SECOND_LOOKS]
    blobs = Blobs.join([blobs, blobs_in(examine_around(runner, volume, diameter, places))]).raised()
    if not blobs or blobs.typical(blobs.contrasts) <= _CLEAR * noise_in(windows):
        return None
    return Levels(float(np.quantile(blobs.floors, 0.01)), blobs.typical(blobs.floors), blobs.typical(blobs.heights))
