"""Whole cores become the table of nuclei."""

import numpy as np
import pandas as pd

from bigcount.counting.components import Cores
from bigcount.counting.plan import Plan

_TOUCHING = 0.6  # diameters from a face: the radius of a nucleus a little larger than the typical one


def tabulate(cores: Cores, plan: Plan) -> pd.DataFrame:
    """Drop cores that are too small, and number the rest by position."""
    keep = cores.sizes >= plan.model.settings.min_core
    scores = (cores.peaks[keep] / 255).round(3)
    centres = plan.scale.to_input(cores.centres[keep]).round(2)
    order = np.lexsort((scores, *centres.T[::-1]))
    centres, scores = centres[order], scores[order]

    columns = {"id": np.arange(1, len(centres) + 1), **dict(zip("zyx", centres.T, strict=True))}
    if plan.spacing_um:
        columns |= zip(("z_um", "y_um", "x_um"), (centres * plan.spacing_um).round(4).T, strict=True)
    to_face = np.minimum(centres, np.array(plan.scale.input_shape) - 1 - centres)
    touches = (to_face <= _TOUCHING * np.array(plan.diameter_voxels)).any(axis=1)
    return pd.DataFrame({**columns, "score": scores, "touches_face": touches})
