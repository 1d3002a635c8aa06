"""Does a SpCycleGAN leave nuclei where the mask put them, and do its slices join?"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import cKDTree

import bigcount
from bigcount.networks.model import Intensity
from bigcount.training.spcyclegan import Painter, grain, nuclei_like, sketch

_SHAPE, _VOLUMES = (48, 96, 96), 5


@torch.no_grad()
def measure(weights: Path, count: Callable[..., bigcount.Result], *, slice_by_slice: bool = False) -> list[str]:
    """Return overlap with the mask, F1 and shift of the nuclei found, and stripes. Nothing here uses network H."""
    painter, rng = Painter.load(weights), np.random.default_rng(3)
    diameter = painter.specimen.diameter
    overlaps, shifts, stripes, pairs = [], [], [], []
    for _ in range(_VOLUMES):
        nuclei = nuclei_like(rng, _SHAPE, painter.specimen)
        slices = sketch(rng, nuclei, diameter, painter.specimen)
        if slice_by_slice:  # as published: each slice is normalised by its own statistics
            noise = grain(rng, _SHAPE, painter.specimen)
            image = torch.cat([painter(*one) for one in zip(slices.split(1), noise.split(1), strict=True)])[:, 0]
        else:
            image = painter.paint(rng, slices)
        mask = nuclei.depth > 0
        brightest = image.numpy() > np.quantile(image, 1 - mask.mean())
        overlaps.append((brightest & mask).sum() / mask.sum())
        stripes.append(_roughness(image) / _roughness(slices[:, 1]))
        result = count(Intensity(400, 1900).undo(image).numpy(), diameter=diameter)
        inner = result.nuclei[~result.nuclei.touches_face]
        shifts.extend(cKDTree(nuclei.ellipsoids.centres).query(inner[["z", "y", "x"]])[0] / diameter)
        pairs += [result, nuclei.labels()]
    f1 = bigcount.evaluate(*pairs).overall.f1
    return [f"{np.mean(overlaps):.3f}", f"{f1:.3f}", f"{np.median(shifts):.3f}", f"{np.mean(stripes):.1f}"]


def _roughness(volume: torch.Tensor) -> float:
    """How much each slice's brightness departs from its neighbours', for the volume's contrast."""
    return float(volume.mean(dim=(1, 2)).diff(2).std() / volume.std())
