"""One step of the counting GAN (Han et al., equations 3 to 5), and the state that it carries to the next."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from bigcount.backend import Device
from bigcount.errors import BigcountError
from bigcount.networks.discriminator import Discriminator
from bigcount.networks.generator import channels_last
from bigcount.networks.weights import Settings
from bigcount.training.muon import Muon
from bigcount.training.recipe import Recipe


class CountingGan:
    def __init__(self, settings: Settings, recipe: Recipe, device: Device) -> None:
        self.recipe, self.device = recipe, device
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            self.generator = channels_last(settings.build()).to(device)
            self.discriminator = Discriminator().to(device)
        self.networks = nn.ModuleDict({"generator": self.generator, "discriminator": self.discriminator})

        kernels = {
            name: weight
            for name, weight in self.generator.named_parameters()
            if weight.ndim > 1 and not name.startswith("head")
        }
        rest = [weight for name, weight in self.generator.named_parameters() if name not in kernels]
        self.optimisers: dict[str, torch.optim.Optimizer] = {
            "kernels": Muon(kernels.values(), lr=recipe.kernel_rate, weight_decay=0.03),
            "rest": torch.optim.Adam(rest, recipe.adam_rate, betas=(0.9, 0.99)),
            "judge": torch.optim.Adam(self.discriminator.parameters(), recipe.discriminator_rate, (0.5, 0.999)),
        }

    def step(self, index: int, images: Tensor, truth: Tensor) -> dict[str, float]:
        """Update both networks from one batch, and return the losses."""
        self._schedule(index)
        images, truth = images.to(self.device), truth.to(self.device)
        logits = self.generator(images)
        # Cross-entropy keeps its gradient where the sigmoid is flat, which squared error does not.
        content = binary_cross_entropy_with_logits(logits, truth, weight=1 + 2 * truth)

        start = (self.recipe.side - Discriminator.side) // 2
        middle = (slice(None), *[slice(start, start + Discriminator.side)] * 3)
        # True and generated maps share a batch, so that its statistics cannot give them away.
        real, fake = self.discriminator(torch.cat([truth[middle], logits[middle].sigmoid()])).chunk(2)
        adversarial = softplus(-fake).mean()
        judging = softplus(-real).mean() + softplus(fake).mean()
        if not (content + judging).isfinite():
            raise BigcountError(f"Training diverged at step {index}; try again with another --seed.")

        self.networks.zero_grad()
        judging.backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
        total = content + self.recipe.adversarial_weight * adversarial
        total.backward(inputs=list(self.generator.parameters()))
        for optimiser in self.optimisers.values():
            optimiser.step()
        return {"content": content.item(), "adversarial": adversarial.item(), "discriminator": judging.item()}

    def _schedule(self, index: int) -> None:
        progress = index / self.recipe.steps
        factor = min((index + 1) / 50, 1, (1 - progress) / 0.7)
        self.optimisers["kernels"].param_groups[0]["lr"] = factor * self.recipe.kernel_rate
        self.optimisers["rest"].param_groups[0]["lr"] = factor * self.recipe.adam_rate
        # Counting uses fixed batch statistics, so the last steps learn under them too.
        self.generator.train(progress < 0.8)

    def tensors(self) -> dict[str, Tensor]:
        """Return all state under flat names, as safetensors wants it."""
        tensors = dict(self.networks.state_dict())
        for name, optimiser in self.optimisers.items():
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{name}/{index}/{key}": value for key, value in state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.networks.load_state_dict({name: value for name, value in tensors.items() if "/" not in name})
        for name, optimiser in self.optimisers.items():
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for flat, value in tensors.items():
                if flat.startswith(f"{name}/"):
                    _, index, key = flat.split("/")
                    state[int(index)][key] = value
            optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
