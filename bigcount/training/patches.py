"""Training pairs: simulated images, prepared as counting prepares real ones, and their distance maps."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.backend import get_backend
from bigcount.counting.intensity import Intensity
from bigcount.counting.scale import Scale, resample
from bigcount.geometry import as_shape
from bigcount.synthetic.fields import blur, log_uniform
from bigcount.synthetic.optics import Optics
from bigcount.synthetic.placement import Packing
from bigcount.synthetic.scene import simulate
from bigcount.synthetic.stain import Stain


@dataclass(frozen=True)
class Batches(Dataset[tuple[Tensor, Tensor]]):
    """An endless series of batches. Each follows from the seed and its index alone, so a run can resume."""

    seed: int
    patches: int
    side: int
    diameter: float

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        rng = np.random.default_rng([self.seed, index])
        pairs = [random_pair(rng, self.side, self.diameter) for _ in range(self.patches)]
        images, distances = zip(*pairs, strict=True)
        return torch.stack(images), torch.stack(distances)


def random_pair(rng: np.random.Generator, side: int, diameter: float) -> tuple[Tensor, Tensor]:
    shape = (side, side, side)
    look = Stain.random(rng)
    scene = simulate(rng, shape, diameter, packing=Packing.random(rng), look=look, optics=Optics.random(rng, diameter))
    raw = np.maximum(scene.image - log_uniform(rng, 0.005, 0.15), 0) if rng.random() < 0.25 else scene.image
    image = resample(get_backend("cpu"), raw, Scale(as_shape(raw.shape), shape))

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
    for axis, chance in ((1, 0.3), (2, 0.15), (3, 0.15)):
        if rng.random() < chance:
            pair.narrow(axis, 0, int(rng.integers(3, 10))).zero_()
        if rng.random() < chance:
            margin = int(rng.integers(3, 10))
            pair.narrow(axis, side - margin, margin).zero_()
    return pair[0], pair[1]
