"""Training on a fixed set of synthetic pairs, cut into cubes, as the paper does."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import ndimage
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_shape
from bigcount.networks.model import ModelConfig
from bigcount.resample import Resampling, regrid
from bigcount.training.patches import Patch, stack
from bigcount.training.recipe import Recipe
from bigcount.training.synth import Pair


class Cubes(Dataset[list[Tensor]]):
    """An endless series of batches that meets each cube once an epoch, in an order that follows from the seed."""

    def __init__(self, pairs: Iterable[Pair], diameter: float, settings: ModelConfig, recipe: Recipe) -> None:
        self.settings, self.recipe = settings, recipe
        self.cubes = [cube for pair in pairs for cube in _cut(pair, diameter, settings.diameter, recipe)]
        if not self.cubes:
            raise BigcountError(
                "No nuclei stand out in these pairs; look at the SpCycleGAN's samples, and train it longer."
            )

    def __getitem__(self, index: int) -> list[Tensor]:
        rng, chosen = np.random.default_rng([self.recipe.seed, index, 1]), []
        for position in range(index * self.recipe.batch, (index + 1) * self.recipe.batch):
            epoch, place = divmod(position, len(self.cubes))
            cube = self.cubes[np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.cubes))[place]]
            chosen.append(cube.example(rng, self.settings))
        return stack(chosen)


def _cut(pair: Pair, diameter: float, model_diameter: float, recipe: Recipe) -> Iterator[Patch]:
    scale = Resampling.fit(as_shape(pair.image.shape), (diameter,) * 3, model_diameter)
    whole, ids = Box.of(scale.model_shape), np.arange(pair.labels.max() + 1)
    if min(whole.shape) < recipe.side:
        least = math.ceil(recipe.side * diameter / model_diameter)
        raise BigcountError(f"The pairs are smaller than a patch; synthesise volumes with sides of {least} or more.")
    ground, nucleus = np.quantile(pair.image[pair.labels == 0], 0.2), np.median(pair.image[pair.labels > 0])
    if nucleus <= np.median(pair.image[pair.labels == 0]):
        return
    image = regrid(((pair.image - ground) / (nucleus - ground)).astype(np.float32), whole.shape)
    is_raw = recipe.content == "squared"
    tops = pair.distance.max() if is_raw else ndimage.maximum(pair.distance, pair.labels, ids)[pair.labels]
    depth = regrid((pair.distance / np.maximum(tops, 1)).astype(np.float32), whole.shape)
    owner = pair.labels[np.ix_(*(scale.nearest(axis, whole) for axis in range(3)))]
    depth[owner == 0] = -1

    centres, sizes = np.zeros((len(ids), 3)), np.ones((len(ids), 3))
    for label, places in ndimage.value_indices(owner, ignore_value=0).items():
        centres[label], sizes[label] = np.mean(places, axis=1), (np.ptp(places, axis=1) + 1) / model_diameter
    sizes = np.c_[sizes, sizes.min(axis=1)]
    for box in whole.split((recipe.side,) * 3):
        if min(box.shape) == recipe.side:
            yield Patch.of(image[box.slices].copy(), depth[box.slices], owner[box.slices], centres - box.start, sizes)
