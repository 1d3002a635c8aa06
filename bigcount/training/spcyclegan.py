"""Train SpCycleGAN (Han et al., equations 1 and 2) to paint simulated masks as a real volume looks.

Only the generator of images, the ``Painter``, is kept. It is the paper's model C.
"""

from __future__ import annotations

import copy
import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from torch.utils.data import Dataset

from bigcount.backend import Device, choose_device
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis, Shape, as_shape
from bigcount.io.output import replacing, require_new, require_outside
from bigcount.io.sources import open_volume
from bigcount.networks.model import Intensity, load_model, not_usable, read_tensors, write_tensors
from bigcount.networks.spcyclegan import SIZES, ResNet, Size, patch_gan
from bigcount.resample import Resampling, regrid
from bigcount.synthetic.fields import Field, blur, log_uniform
from bigcount.synthetic.nuclei import Nuclei, Packing, draw, place_up_to
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.stain import Stain, stain
from bigcount.training.datasets import Sample, Specimen, Subvolume, pick_subvolumes
from bigcount.training.loop import History, Trainer, checkpoint_path, fit, sha256_of
from bigcount.training.recipe import CycleRecipe, TrainingOptions

KIND = "SpCycleGAN"  #: of its weight files
_SKETCHES, _SHOWN = 32, 4  # simulated subvolumes to learn from, and those on the sheet of samples
_POOL = 50  # past images that a discriminator still sees
_GUIDED = 0.05  # share of the run in which images are also pulled toward the shaded mask
logger = logging.getLogger("bigcount")


def train_spcyclegan(
    source: Any,
    out: str | Path,
    recipe: CycleRecipe = CycleRecipe(),
    *,
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    channel: str | int | None = None,
    device: str = "auto",
    running: TrainingOptions = TrainingOptions(),
) -> None:
    """Learn to paint masks as a real volume looks, and write the weight file that ``synthesise`` takes.

    Called again after an interruption, it goes on from its last checkpoint.

    Parameters
    ----------
    source, diameter, spacing, channel, device
        As for ``count``. The volume needs no labels.
    out
        The weight file to write, which must not exist. Loss curves and a sheet of samples are written beside it.
    recipe
        The budget, seed, network size and losses.
    running
        Worker processes, checkpoints and progress.
    """
    out, chosen = Path(out), choose_device(device)
    volume = open_volume(source, channel)
    require_outside(out, volume.path)
    require_free_names(out)
    size = choose_size(recipe, chosen)
    sample = pick_subvolumes(
        volume, load_model(), subvolume_side(size), diameter=diameter, spacing=spacing, progress=running.progress
    )
    learn_painter(sample, out, size, recipe, chosen, running)


def learn_painter(
    sample: Sample, out: Path, size: Size, recipe: CycleRecipe, device: Device, running: TrainingOptions
) -> None:
    """Train on the subvolumes of a ``sample``, and write the painter to ``out`` with its plots beside it."""
    batches = UnpairedSlices(sample, size, recipe.seed)
    gan = CycleGan(size, sample.specimen, batches.crop, recipe, device)
    run = identify_run(sample, size, recipe)
    logger.info("Samples   %s, renewed at each checkpoint", report_paths(out)[-1])
    seconds = recipe.minutes and 60 * recipe.minutes
    report = functools.partial(write_report, out, gan.painter, batches)
    fit(gan, batches, checkpoint_path(out), run, steps=recipe.steps, seconds=seconds, running=running, report=report)
    gan.painter.save(out, run)
    checkpoint_path(out).unlink()


def choose_size(recipe: CycleRecipe, device: Device) -> Size:
    """Return the network size that a recipe names. ``auto`` is the published one on a GPU, and else the small one."""
    name = {"cuda": "published", "cpu": "small"}[device] if recipe.size == "auto" else recipe.size
    if name not in SIZES:
        raise BigcountError(f"There is no size {name!r}; choose auto, {' or '.join(SIZES)}.")
    return SIZES[name]


def subvolume_side(size: Size) -> int:
    """Return how wide a real subvolume must be, in model voxels, for networks of this size."""
    return max(size.crop, 64)


def require_free_names(out: Path) -> None:
    """Refuse to replace ``out``, or plots beside it that are not those of an unfinished run."""
    require_new(out)
    if not checkpoint_path(out).exists() and (taken := [str(path) for path in report_paths(out) if path.exists()]):
        raise BigcountError(f"This run would replace {', '.join(taken)}; move those, or choose another name with -o.")


def identify_run(sample: Sample, size: Size, recipe: CycleRecipe) -> dict[str, Any]:
    """Return the options and the digest of the data, which two runs must share to be the same."""
    digest = sha256_of(part.slices for part in sample.subvolumes)
    return asdict(recipe) | {"size": asdict(size), "subvolumes_sha256": digest}


class CycleGan(Trainer):
    """The three generators and two discriminators of SpCycleGAN, with one training step of all."""

    def __init__(self, size: Size, specimen: Specimen, crop: int, recipe: CycleRecipe, device: Device) -> None:
        self.recipe, self.device = recipe, device
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            self.painter = Painter(size, specimen)
            self.sketcher = ResNet(1, 2, size)  # image to mask, which closes both cycles
            self.locator = ResNet(1, 1, size)  # the paper's H
            self.image_discriminator = _Discriminator(1, size, crop)
            self.mask_discriminator = _Discriminator(2, size, crop)
        self.generators = nn.ModuleList([self.painter, self.sketcher, self.locator])
        self.discriminators = nn.ModuleList([self.image_discriminator, self.mask_discriminator])
        self.networks = nn.ModuleDict({"generators": self.generators, "judges": self.discriminators})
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
            "adversarial": self.image_discriminator(painted, 1) + self.mask_discriminator(sketched, 1),
            "cycle": l1_loss(self.sketcher(painted), drawn) + l1_loss(self.painter(sketched), real),
            "spatial": mse_loss(self.locator(painted), drawn[:, :1]),
        }
        total = losses["adversarial"] + self.recipe.cycle_weight * losses["cycle"]
        total = total + self.recipe.spatial_weight * losses["spatial"]
        if progress < _GUIDED:  # All three losses are as content with dark nuclei on a bright ground.
            total = total + self.recipe.cycle_weight * (l1_loss(painted, drawn[:, 1:]) + l1_loss(sketched[:, 1:], real))
        rng = np.random.default_rng([self.recipe.seed, index, 1])
        discriminator_loss = self.image_discriminator.loss(real, painted, index, rng)
        discriminator_loss = discriminator_loss + self.mask_discriminator.loss(drawn, sketched, index, rng)

        self.networks.zero_grad()
        total.backward(inputs=list(self.generators.parameters()))
        discriminator_loss.backward()
        for optimiser in self.optimisers.values():
            optimiser.step()
        return {name: loss.item() for name, loss in (losses | {"discriminator": discriminator_loss}).items()}


class Painter(nn.Module):
    """The generator that turns a sketch of nuclei into an image, slice by slice.

    It gives each pixel a mean and a level of noise, since no network makes fresh noise from a clean mask.
    """

    def __init__(self, size: Size, specimen: Specimen) -> None:
        super().__init__()
        self.size, self.specimen = size, specimen
        self.network = ResNet(2, 2, size)

    def forward(self, slices: Tensor, noise: Tensor | None = None) -> Tensor:
        """Map (n, 2, y, x) sketches to (n, 1, y, x) images, which are clean unless ``noise`` is given."""
        mean, spread = self.network(slices).chunk(2, dim=1)
        image: Tensor = mean if noise is None else (mean + 0.3 * (spread - 2).sigmoid() * noise).clamp(min=0)
        return image

    @torch.no_grad()
    def paint(self, rng: np.random.Generator, slices: Tensor) -> Tensor:
        """Turn a whole sketch into a volume on the counter's intensity scale."""
        device, fixed = next(self.parameters()).device, copy.deepcopy(self).eval()
        noise = grain(rng, as_shape(slices[:, 0].shape), self.specimen)
        slabs = zip(slices.to(device).split(8), noise.to(device).split(8), strict=True)
        return torch.cat([fixed(*slab)[:, 0].cpu() for slab in slabs])

    def photograph(self, rng: np.random.Generator, nuclei: Nuclei, diameter: float) -> Field:
        """Return an image of drawn nuclei on their own grid, scaled as the simulator's are."""
        painted = self.paint(rng, sketch(rng, nuclei, diameter, self.specimen))
        return regrid(Intensity(0, 1).undo(painted).numpy(), as_shape(nuclei.depth.shape))

    def save(self, path: Path, run: dict[str, object]) -> None:
        """Write the weights, with the specimen and the options of their ``run``."""
        header = {"size": asdict(self.size), "specimen": asdict(self.specimen), "recipe": run}
        write_tensors(path, KIND, self.state_dict(), header)

    @classmethod
    def load(cls, path: Path) -> Painter:
        """Read a file that ``save`` wrote."""
        arrays, header = read_tensors(path, KIND)
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        try:
            with torch.random.fork_rng(devices=[]):  # its first weights must not move the caller's random sequence
                painter = cls(Size(**header["size"]), Specimen(**header["specimen"]))
            painter.load_state_dict(tensors)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise not_usable(path, KIND) from error
        return painter


class _Discriminator(nn.Module):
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
        """Return the discriminator's own loss at step ``index``, and renew the pool."""
        shown, batches = fake.detach(), self.pool.split(len(fake))
        if index < len(batches):
            batches[index].copy_(shown)
        elif rng.random() < 0.5:
            past = batches[rng.integers(len(batches))]
            shown = past.clone()
            past.copy_(fake.detach())
        loss: Tensor = (self(real, 1) + self(shown, 0)) / 2
        return loss


class UnpairedSlices(Dataset[list[Tensor]]):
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


def nuclei_like(rng: np.random.Generator, shape: Shape, specimen: Specimen) -> Nuclei:
    """Draw nuclei about as many and as crowded as the specimen's."""
    packing = Packing(
        fill=specimen.fill * rng.uniform(0.8, 1.3),
        separation=rng.uniform(0.9, 1.05),
        size_spread=rng.uniform(0.05, 0.18),
        elongation=log_uniform(rng, 0.06, 0.25),
    )
    number = max(round(specimen.nuclei_per_voxel * np.prod(shape) * rng.uniform(0.7, 1.3)), 1)
    return draw(rng, shape, specimen.diameter, place_up_to(rng, shape, specimen.diameter, packing, number), packing)


def sketch(rng: np.random.Generator, nuclei: Nuclei, diameter: float, specimen: Specimen) -> Tensor:
    """Return the slices that a painter is shown, (z, 2, y, x) on the specimen's grid.

    The first channel is the mask, as soft along z as the specimen. The second shades it with what a slice of a
    mask cannot tell, and what must agree from slice to slice: the brightness of each nucleus, and the light of
    those above and below.
    """
    optics = Optics(
        blur_z=math.hypot(Optics.blur_xy, specimen.blur_z),
        defocus=log_uniform(rng, 0.1, 1.5),
        unevenness=0.2,
        read_noise=0,
        shot_noise=0,
    )
    shade = photograph(rng, stain(rng, nuclei, diameter, Stain(variation=0.3, cytoplasm=0)), diameter, optics)
    shape = Resampling.fit(as_shape(shade.shape), (diameter,) * 3, specimen.diameter).model_shape
    soft = blur((nuclei.depth > 0).astype(np.float32), (specimen.blur_z * diameter, 0, 0))
    mask, shaded = (torch.from_numpy(regrid(field, shape)) for field in (soft, shade))
    return torch.stack([mask, Intensity(0, 1).apply(shaded)], dim=1)


def grain(rng: np.random.Generator, shape: Shape, specimen: Specimen) -> Tensor:
    """Return noise of unit variance, (z, 1, y, x), as coarse in the plane as the microscope's pixels."""
    pixels = (shape[0], *(max(round(size / step), 2) for size, step in zip(shape[1:], specimen.step[1:], strict=True)))
    noise = regrid(rng.standard_normal(pixels, dtype=np.float32), shape)
    return torch.from_numpy(noise / noise.std())[:, None]


def report_paths(out: Path) -> list[Path]:
    """Return the three files that ``write_report`` writes beside ``out``."""
    return [out.with_name(f"{out.name}.{suffix}") for suffix in ("losses.csv", "losses.png", "samples.png")]


def write_report(out: Path, painter: Painter, batches: UnpairedSlices, history: History) -> None:
    """Write the losses as a table and as curves, and the sheet of samples, beside the weights ``out``."""
    losses = pd.DataFrame(history).sort_index(axis=1).rename_axis("step")
    table, curves, sheet = report_paths(out)
    with replacing(table) as partial:
        partial.write_bytes(losses.to_csv(float_format="%.4g").encode())
    for path, figure in ((curves, _curves(losses)), (sheet, _sheet(painter, batches))):
        with replacing(path) as partial:
            figure.savefig(partial, format="png")


def _curves(losses: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    axes.semilogy(losses.rolling(max(len(losses) // 50, 1), min_periods=1).mean(), label=list(losses))
    axes.set(xlabel="step", ylabel="loss, running mean")
    axes.legend()
    return figure


def _sheet(painter: Painter, batches: UnpairedSlices) -> Figure:
    """Show masks, their paintings and real subvolumes along xy, and along xz, where stripes would show."""
    figure = Figure(figsize=(2 * _SHOWN, 10))
    figure.subplots_adjust(0.04, 0.01, 0.99, 0.96, 0.03, 0.03)
    figure.suptitle("Each panel: an xy slice above an xz slice", y=0.99)
    rows, rng = figure.subplots(3, _SHOWN), np.random.default_rng(0)
    for column in range(_SHOWN):
        drawn, real = batches.sketches[column], batches.real[column % len(batches.real)]
        drawn_at, real_at = (rng.choice(part.centres) for part in (drawn, real))
        volumes = (drawn.slices[:, 0], painter.paint(rng, drawn.slices), real.slices[:, 0])
        for axes, volume, at in zip(rows[:, column], volumes, (drawn_at, drawn_at, real_at), strict=True):
            z, y, _ = np.clip(at.astype(int), 0, np.array(volume.shape) - 1)
            panel = np.vstack([volume[z], np.full((1, volume.shape[2]), np.nan), volume[:, y]])
            axes.imshow(panel, "gray", vmin=0, vmax=1.4, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for axes, name in zip(rows[:, 0], ("mask", "painted", "real"), strict=True):
        axes.set_ylabel(name)
    return figure
