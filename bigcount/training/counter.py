"""Train the counting GAN (Han et al., equations 3 to 5), on the simulator or on stored pairs."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss, smooth_l1_loss, softplus
from torch.utils.data import Dataset

from bigcount.backend import Device, choose_device, get_backend
from bigcount.io.output import require_new
from bigcount.networks.counting_gan import Discriminator, Maps, build_generator, channels_last, save_model
from bigcount.networks.model import PAPER, ModelConfig
from bigcount.training.datasets import Batches, Cubes
from bigcount.training.loop import Muon, Trainer, checkpoint_path, fit, sha256_of
from bigcount.training.quantise import quantise
from bigcount.training.recipe import Recipe, TrainingOptions
from bigcount.training.synthesise import make_pair, read_pairs

_PAPER_VOLUMES = 10  # of eight cubes each
_STEPS_PER_EXAMPLE = 4  # which keeps quantising a small part of a short run
_MOST_DISCRIMINATED = 2  # patches of a batch that the discriminator sees
_THIN_SHARE = 0.2  # of the steps
_AT_FACE, _FACE_WIDTH = 8, 2  # the extra weight of votes for a centre at a face, and its σ in voxels
_OUTER_WEIGHT = 0.2  # about that of a vote from a nucleus's outer part
_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # other processors emulate it, slowly


def train_counter(
    out: str | Path,
    recipe: Recipe = Recipe(),
    *,
    settings: ModelConfig | None = None,
    pairs: str | Path | None = None,
    device: str = "auto",
    running: TrainingOptions = TrainingOptions(),
) -> None:
    """Train a counter, and write the weight file that ``count`` takes as ``model``.

    The run keeps a checkpoint beside ``out``. Called again after an interruption, it goes on from there and
    ends with the weights that an unbroken run gives.

    Parameters
    ----------
    out
        The weight file to write, which must not exist.
    recipe
        The steps, seed, batch size and losses.
    settings
        The generator. By default it is the paper's where the recipe fits raw distances, and else the shipped kind.
    pairs
        A folder from ``synthesise`` to train on, in place of the simulator.
    device
        ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one.
    running
        Worker processes, checkpoints and progress.
    """
    out, chosen = Path(out), choose_device(device)
    require_new(out)
    raw = recipe.content == "squared"
    settings, described = settings or (PAPER if raw else ModelConfig()), asdict(recipe)
    simulated = Batches(recipe.seed, recipe.batch, recipe.side, settings)
    batches: Dataset[list[Tensor]] = simulated
    if pairs is not None:
        batches = Cubes(*read_pairs(Path(pairs)), settings, recipe)
        described["pairs_sha256"] = sha256_of(torch.from_numpy(cube.image) for cube in batches.cubes)
    elif raw:
        rng, shape = np.random.default_rng(recipe.seed), (2 * recipe.side,) * 3
        made = (make_pair(rng, get_backend(chosen), shape, settings.diameter)[0] for _ in range(_PAPER_VOLUMES))
        batches = Cubes(made, settings.diameter, settings, recipe)
    gan = CountingGan(settings, recipe, chosen)
    run = {"recipe": described, "settings": asdict(settings)}
    fit(gan, batches, checkpoint_path(out), run, steps=recipe.steps, running=running)
    # Stored pairs may lack the brightest and dimmest nuclei, for which the integers must leave room.
    integer = quantise(gan.generator, [batches, simulated], recipe.steps // _STEPS_PER_EXAMPLE)
    save_model(out, gan.generator, settings, described, integer.to_tensors() if integer else {})
    checkpoint_path(out).unlink()


class CountingGan(Trainer):
    """A generator and its discriminator, with one training step of both."""

    def __init__(self, settings: ModelConfig, recipe: Recipe, device: Device) -> None:
        self.recipe, self.device = recipe, device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.generator = channels_last(build_generator(settings)).to(device)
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
        images, depth, weights, visible, votes = (tensor.to(self.device) for tensor in batch)
        maps, sides = self._generate(images, np.random.default_rng([self.recipe.seed, index, 3]))
        logits, truth = maps["distance"][..., 0], depth.clamp(min=0)
        if self.recipe.content == "squared":
            content = mse_loss(255 * logits.sigmoid(), 255 * truth)
        else:  # Cross-entropy keeps its gradient where the sigmoid is flat, which squared error does not.
            # What decides a count is where a nucleus is, or is taken to be.
            stakes = torch.maximum(truth, logits.detach().sigmoid())
            content = binary_cross_entropy_with_logits(logits, truth, weight=1 + 4 * weights * stakes)
        if "votes" in maps:
            content = content + _outline_loss(maps, visible, votes, sides)

        start = (self.recipe.side - self.recipe.judged_side) // 2
        middle = (slice(_MOST_DISCRIMINATED), *[slice(start, start + self.recipe.judged_side)] * 3)
        # True and generated maps share a batch, so that its statistics cannot give them away.
        real, fake = self.discriminator(torch.cat([truth[middle], logits[middle].sigmoid()])).chunk(2)
        adversarial = softplus(-fake).mean()
        discriminator_loss = softplus(-real).mean() + softplus(fake).mean()

        self.networks.zero_grad()
        discriminator_loss.backward(inputs=list(self.discriminator.parameters()), retain_graph=True)
        total = content + self.recipe.adversarial_weight * adversarial
        total.backward(inputs=list(self.generator.parameters()))
        for optimiser in self.optimisers.values() if total.isfinite() else ():  # Muon's SVD raises on NaN
            optimiser.step()
        losses = {"content": content, "adversarial": adversarial, "discriminator": discriminator_loss}
        return {name: loss.item() for name, loss in losses.items()}

    def _generate(self, images: Tensor, rng: np.random.Generator) -> tuple[Maps, torch.Size]:
        """Run the generator, and return its maps and the sides of what it saw at once.

        Now and then it gets thin slabs of the patches, in which it sees two faces.
        """
        axis, thickness = int(rng.choice([1, 2, 3], p=[0.7, 0.15, 0.15])), int(rng.choice([8, 12, 16]))
        if rng.random() > _THIN_SHARE or self.recipe.side % thickness or self.recipe.content == "squared":
            with torch.autocast("cpu", torch.bfloat16, enabled=_HAS_BFLOAT16):
                return {name: each.float() for name, each in self.generator(images).items()}, images.shape[1:]
        # These stay in float32: in bfloat16, oneDNN gives wrong gradients where a slab is two cells deep.
        slabs = torch.cat(images.split(thickness, axis))
        maps = {name: torch.cat(each.split(len(images)), axis) for name, each in self.generator(slabs).items()}
        return maps, slabs.shape[1:]

    def _anneal(self, index: int, progress: float) -> None:
        factor = min((index + 1) / 50, 1, (1 - progress) / 0.7)
        for name in self.optimisers.keys() - {"judge"}:
            self.optimisers[name].param_groups[0]["lr"] = factor * self.optimisers[name].defaults["lr"]
        # Counting uses fixed batch statistics, so the last steps learn under them too.
        self.generator.train(progress < self.recipe.frozen_from)


def _outline_loss(maps: Maps, visible: Tensor, votes: Tensor, sides: torch.Size) -> Tensor:
    """Return the loss of the heads that tell which nucleus a voxel belongs to, and how large that is."""
    inside = binary_cross_entropy_with_logits(maps["inside"][..., 0], (6 * visible + 0.5).clamp_(0, 1))
    weighed = votes[..., -1].nonzero(as_tuple=True)
    offsets, sizes, weights = votes[weighed].split(3, dim=1)
    n, z, y, x = weighed
    # At a face, the vote across it decides whether a nucleus is counted. There a cap must weigh as much as a core, or
    # the votes lean inward.
    lengths = offsets.new_tensor(sides)
    centres = (2 * torch.stack([z, y, x], 1)) % lengths + 1 + offsets
    at_face = _AT_FACE * torch.exp(-((torch.minimum(centres, lengths - centres) / _FACE_WIDTH) ** 2) / 2)
    astray = smooth_l1_loss(maps["votes"][weighed], offsets, reduction="none", beta=0.5)
    missized = smooth_l1_loss(maps["sizes"][n, z // 2, y // 2, x // 2], sizes, reduction="none", beta=0.1)
    errors = 0.4 * astray * (weights + at_face * weights.clamp(max=_OUTER_WEIGHT)) + 2.5 * missized * weights
    loss: Tensor = 0.25 * inside + errors.sum() / votes[..., -1].numel()
    return loss
