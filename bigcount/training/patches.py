"""Training pairs: simulated images, prepared as counting prepares real ones, and their distance maps."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.counting.intensity import Intensity
from bigcount.counting.scale import regrid
from bigcount.synthetic.fields import blur, log_uniform
from bigcount.synthetic.scene import random_specimen, simulate


@dataclass(frozen=True)
class Batches(Dataset[list[Tensor]]):
    """An endless series of batches. Each follows from the seed and its index alone, so a run can resume."""

    seed: int
    patches: int
    side: int
    diameter: float

    def __getitem__(self, index: int) -> list[Tensor]:
        rng = np.random.default_rng([self.seed, index])
        return list(torch.stack([random_pair(rng, self.side, self.diameter) for _ in range(self.patches)], dim=1))


def random_pair(rng: np.random.Generator, side: int, diameter: float) -> Tensor:
    """Return an image stacked on its distance map."""
    shape = (side, side, side)
    packing, look, optics = random_specimen(rng, diameter)
    scene = simulate(rng, shape, diameter, packing=packing, look=look, optics=optics)
    raw = np.maximum(scene.image - log_uniform(rng, 0.005, 0.15), 0) if rng.random() < 0.25 else scene.image
    image = regrid(raw, shape)

    # The scale of a real volume comes from all of it, so a patch may be brighter or dimmer than 1.
    darkest = float(np.quantile(image.reshape([side // 4, 4] * 3).mean(axis=(1, 3, 5)), 0.03))
    background = darkest * min(rng.uniform(0, 2), 1)
    cores = image[scene.distance > 0.6]
    nucleus = float(np.median(cores)) if cores.size > 100 else 1 + look.autofluorescence
    gain = math.exp(rng.triangular(-1.7, 0, 1))
    intensity = Intensity(background, background + max(nucleus - background, 0.5) / gain)
    pair = torch.stack([intensity.apply(torch.from_numpy(image)), torch.from_numpy(scene.distance)])

    # Beyond a volume's faces, and in the margins left by stitching or masking, the model sees zeros.
    if rng.random() < 0.1:
        near_nuclei = blur(scene.distance, [diameter * rng.uniform(0.3, 0.7)] * 3) > rng.uniform(0.0002, 0.003)
        pair *= torch.from_numpy(near_nuclei)
    if rng.random() < 0.05:  # thin volumes, several to a patch
        thickness = round(diameter * rng.uniform(0.45, 1.5))
        pair[:, torch.arange(side) % (thickness + 10) >= thickness] = 0
    return add_faces(rng, pair)


def add_faces(rng: np.random.Generator, pair: Tensor) -> Tensor:
    """Let some sides of a pair lie beyond its volume, in place."""
    for axis, chance in ((1, 0.3), (2, 0.15), (3, 0.15)):
        if rng.random() < chance:
            pair.narrow(axis, 0, int(rng.integers(3, 10))).zero_()
        if rng.random() < chance:
            margin = int(rng.integers(3, 10))
            pair.narrow(axis, pair.shape[axis] - margin, margin).zero_()
    return pair
