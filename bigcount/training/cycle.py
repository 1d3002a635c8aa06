"""One step of SpCycleGAN (Han et al., equations 1 and 2), and the unpaired slices that it learns from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from torch.utils.data import Dataset

from bigcount.backend import Device
from bigcount.geometry import as_shape
from bigcount.networks.spcyclegan import ResNet, Size, patch_gan
from bigcount.training.loop import Trainer
from bigcount.training.painter import Painter, grain, nuclei_like, sketch
from bigcount.training.recipe import CycleRecipe
from bigcount.training.subvolumes import Sample, Specimen, Subvolume

_SKETCHES = 32
_POOL = 50  # past images that a discriminator still sees
_GUIDED = 0.05  # share of the run


class Unpaired(Dataset[list[Tensor]]):
    """An endless series of sketches, real slices and noise. Each follows from the seed and its index alone."""

    def __init__(self, sample: Sample, size: Size, seed: int) -> None:
        self.real, self.specimen, self.slices, self.seed = sample.subvolumes, sample.specimen, size.slices, seed
        shape = as_shape(self.real[0].slices[:, 0].shape)
        self.crop = min(size.crop, *shape[1:]) // 4 * 4
        rng = np.random.default_rng(seed)
        drawn = (nuclei_like(rng, shape, self.specimen) for _ in range(_SKETCHES))
        self.sketches = [
            Subvolume(sketch(rng, nuclei, self.specimen.diameter, self.specimen), nuclei.ellipsoids.centres)
            for nuclei in drawn
        ]

    def __getitem__(self, index: int) -> list[Tensor]:
        rng = np.random.default_rng([self.seed, index])
        noise = grain(rng, (self.slices, self.crop, self.crop), self.specimen)
        return [self._cut(rng, self.sketches), self._cut(rng, self.real), noise]

    def _cut(self, rng: np.random.Generator, subvolumes: Sequence[Subvolume]) -> Tensor:
        """Cut slices from one subvolume, each near one of its nuclei, and turn them at random."""
        part = subvolumes[int(rng.integers(len(subvolumes)))]
        reach = np.array([1.5 * self.specimen.diameter, self.crop / 2, self.crop / 2])
        middles = rng.choice(part.centres, self.slices) + reach * rng.uniform(-1, 1, (self.slices, 3))
        last = np.subtract(part.slices[:, 0].shape, (1, self.crop, self.crop))
        starts = np.clip(np.rint(middles - (0, self.crop / 2, self.crop / 2)), 0, last).astype(int)
        cut = torch.stack([part.slices[z, :, y : y + self.crop, x : x + self.crop] for z, y, x in starts])
        return cut.rot90(int(rng.integers(4)), (2, 3)).flip([3] * int(rng.integers(2))).contiguous()


class _Judge(nn.Module):
    """A least-squares discriminator, with its pool of past fakes."""

    pool: Tensor

    def __init__(self, channels: int, size: Size, crop: int) -> None:
        super().__init__()
        self.network = patch_gan(channels, size)
        self.register_buffer("pool", torch.zeros(-(-_POOL // size.slices) * size.slices, channels, crop, crop))

    def forward(self, slices: Tensor, label: float) -> Tensor:
        scores: Tensor = self.network(slices)
        return (scores - label).square().mean()

    def loss(self, real: Tensor, fake: Tensor, index: int, rng: np.random.Generator) -> Tensor:
        shown, batches = fake.detach(), self.pool.split(len(fake))
        if index < len(batches):
            batches[index].copy_(shown)
        elif rng.random() < 0.5:
            past = batches[rng.integers(len(batches))]
            shown = past.clone()
            past.copy_(fake.detach())
        loss: Tensor = (self(real, 1) + self(shown, 0)) / 2
        return loss


class CycleGan(Trainer):
    def __init__(self, size: Size, specimen: Specimen, crop: int, recipe: CycleRecipe, device: Device) -> None:
        self.recipe, self.device = recipe, device
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            self.painter = Painter(size, specimen)
            self.sketcher = ResNet(1, 2, size)  # image to mask, which closes both cycles
            self.locator = ResNet(1, 1, size)  # the paper's H
            self.image_judge, self.mask_judge = _Judge(1, size, crop), _Judge(2, size, crop)
        self.generators = nn.ModuleList([self.painter, self.sketcher, self.locator])
        self.judges = nn.ModuleList([self.image_judge, self.mask_judge])
        self.networks = nn.ModuleDict({"generators": self.generators, "judges": self.judges})
        self.networks.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimisers = {
            name: torch.optim.Adam(group.parameters(), recipe.rate, (0.5, 0.999), fused=True)
            for name, group in self.networks.items()
        }

    def step(self, index: int, progress: float, batch: list[Tensor]) -> dict[str, float]:
        for optimiser in self.optimisers.values():
            optimiser.param_groups[0]["lr"] = self.recipe.rate * min(1, 2 * (1 - progress))
        drawn, real, noise = (tensor.to(self.device) for tensor in batch)
        painted, sketched = self.painter(drawn, noise), self.sketcher(real)
        losses = {
            "adversarial": self.image_judge(painted, 1) + self.mask_judge(sketched, 1),
            "cycle": l1_loss(self.sketcher(painted), drawn) + l1_loss(self.painter(sketched), real),
            "spatial": mse_loss(self.locator(painted), drawn[:, :1]),
        }
        total = losses["adversarial"] + self.recipe.cycle_weight * losses["cycle"]
        total = total + self.recipe.spatial_weight * losses["spatial"]
        if progress < _GUIDED:  # All three losses are as content with dark nuclei on a bright ground.
            total = total + self.recipe.cycle_weight * (l1_loss(painted, drawn[:, 1:]) + l1_loss(sketched[:, 1:], real))
        rng = np.random.default_rng([self.recipe.seed, index, 1])
        judging = self.image_judge.loss(real, painted, index, rng) + self.mask_judge.loss(drawn, sketched, index, rng)

        self.networks.zero_grad()
        total.backward(inputs=list(self.generators.parameters()))
        judging.backward()
        for optimiser in self.optimisers.values():
            optimiser.step()
        return {name: loss.item() for name, loss in (losses | {"discriminator": judging}).items()}
