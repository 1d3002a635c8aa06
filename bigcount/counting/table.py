"""Whole cores become the table of nuclei."""

import numpy as np
import pandas as pd

from bigcount.counting.components import Cores
from bigcount.counting.scale import Scale
from bigcount.geometry import Lengths

_TOUCHING = 0.6  # diameters from a face: the radius of a nucleus a little larger than the typical one


def tabulate(cores: Cores, scale: Scale, spacing_um: Lengths | None, diameter_voxels: Lengths | None) -> pd.DataFrame:
    """Number cores by position."""
    scores = (cores.peaks / 255).round(3)
    centres = scale.to_input(cores.centres).round(2)
    order = np.lexsort((scores, *centres.T[::-1]))
    centres, scores = centres[order], scores[order]

    columns = {"id": np.arange(1, len(centres) + 1), **dict(zip("zyx", centres.T, strict=True))}
    if spacing_um:
        columns |= zip(("z_um", "y_um", "x_um"), (centres * spacing_um).round(4).T, strict=True)
    to_face = np.minimum(centres, np.array(scale.input_shape) - 1 - centres)
    touches = (to_face <= _TOUCHING * np.array(diameter_voxels or 0)).any(axis=1)
    return pd.DataFrame({**columns, "score": scores, "touches_face": touches})
