"""One step of the counting GAN (Han et al., equations 3 to 5)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss, softplus

from bigcount.backend import Device
from bigcount.networks.discriminator import Discriminator
from bigcount.networks.generator import channels_last
from bigcount.networks.weights import Settings
from bigcount.training.loop import Trainer
from bigcount.training.muon import Muon
from bigcount.training.recipe import Recipe


class CountingGan(Trainer):
    def __init__(self, settings: Settings, recipe: Recipe, device: Device) -> None:
        self.recipe, self.device = recipe, device
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            self.generator = channels_last(settings.build()).to(device)
            self.discriminator = Discriminator(recipe.judged_side).to(device)
        self.networks = nn.ModuleDict({"generator": self.generator, "discriminator": self.discriminator})

        kernels = {
            name: weight
            for name, weight in self.generator.named_parameters()
            if recipe.kernel_rate and weight.ndim > 1 and not name.startswith("head")
        }
        rest = [weight for name, weight in self.generator.named_parameters() if name not in kernels]
        self.optimisers = {
            "rest": torch.optim.Adam(rest, recipe.adam_rate, betas=(0.9, 0.99)),
            "judge": torch.optim.Adam(self.discriminator.parameters(), recipe.discriminator_rate, (0.5, 0.999)),
        }
        if kernels:
            self.optimisers["kernels"] = Muon(kernels.values(), lr=recipe.kernel_rate, weight_decay=0.03)

    def step(self, index: int, progress: float, batch: list[Tensor]) -> dict[str, float]:
        if self.recipe.annealed:
            self._anneal(index, progress)
        images, truth = (tensor.to(self.device) for tensor in batch)
        logits = self.generator(images)
        if self.recipe.content == "squared":
            content = mse_loss(255 * logits.sigmoid(), 255 * truth)
        else:  # Cross-entropy keeps its gradient where the sigmoid is flat, which squared error does not.
            content = binary_cross_entropy_with_logits(logits, truth, weight=1 + 2 * truth)

        start = (self.recipe.side - self.recipe.judged_side) // 2
        middle = (slice(None), *[slice(start, start + self.recipe.judged_side)] * 3)
        # True and generated maps share a batch, so that its statistics cannot give them away.
        real, fake = self.discriminator(torch.cat([truth[middle], logits[middle].sigmoid()])).chunk(2)
        adversarial = softplus(-fake).mean()
        judging = softplus(-real).mean() + softplus(fake).mean()

        self.networks.zero_grad()
        judging.backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
        total = content + self.recipe.adversarial_weight * adversarial
        total.backward(inputs=list(self.generator.parameters()))
        for optimiser in self.optimisers.values() if total.isfinite() else ():  # Muon's SVD raises on NaN
            optimiser.step()
        return {"content": content.item(), "adversarial": adversarial.item(), "discriminator": judging.item()}

    def _anneal(self, index: int, progress: float) -> None:
        factor = min((index + 1) / 50, 1, (1 - progress) / 0.7)
        for name in self.optimisers.keys() - {"judge"}:
            self.optimisers[name].param_groups[0]["lr"] = factor * self.optimisers[name].defaults["lr"]
        # Counting uses fixed batch statistics, so the last steps learn under them too.
        self.generator.train(progress < self.recipe.frozen_from)
