"""Training on a fixed set of synthetic pairs, cut into cubes, as the paper does."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.counting.readings import intensity_of
from bigcount.counting.scale import Scale, regrid
from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_shape
from bigcount.training.recipe import Recipe
from bigcount.training.synth import Pair


class Cubes(Dataset[list[Tensor]]):
    """An endless series of batches that meets each cube once an epoch, in an order that follows from the seed."""

    def __init__(self, pairs: Iterable[Pair], diameter: float, model_diameter: float, recipe: Recipe) -> None:
        self.recipe = recipe
        self.cubes = [cube for pair in pairs for cube in _cut(pair, diameter, model_diameter, recipe)]
        if not self.cubes:
            raise BigcountError(
                "No nuclei stand out in these pairs; look at the SpCycleGAN's samples, and train it longer."
            )

    def __getitem__(self, index: int) -> list[Tensor]:
        chosen = []
        for position in range(index * self.recipe.batch, (index + 1) * self.recipe.batch):
            epoch, place = divmod(position, len(self.cubes))
            chosen.append(
                self.cubes[np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.cubes))[place]]
            )
        return list(torch.stack(chosen, dim=1))


def _cut(pair: Pair, diameter: float, model_diameter: float, recipe: Recipe) -> Iterator[Tensor]:
    shape = Scale.fit(as_shape(pair.image.shape), (diameter,) * 3, model_diameter).model_shape
    if min(shape) < recipe.side:
        least = math.ceil(recipe.side * diameter / model_diameter)
        raise BigcountError(f"The pairs are smaller than a patch; synthesise volumes with sides of {least} or more.")
    if not (intensity := intensity_of(pair.image, (diameter,) * 3)):
        return
    if recipe.content == "squared":
        tops = pair.distance.max()
    else:
        tops = ndimage.maximum(pair.distance, pair.labels, np.arange(pair.labels.max() + 1))[pair.labels]
    image, target = (
        regrid(field.astype(np.float32), shape) for field in (pair.image, pair.distance / np.maximum(tops, 1))
    )
    both = torch.stack([intensity.apply(torch.from_numpy(image)), torch.from_numpy(target).clamp(0, 1)])
    cube = (recipe.side,) * 3
    yield from (both[:, *box.slices] for box in Box.of(shape).split(cube) if box.shape == cube)
