"""The paper's whole chain for one volume: subvolumes, SpCycleGAN, synthetic pairs, and a fine-tuned counter."""

import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from bigcount.backend import choose_device, get_backend
from bigcount.counting.cores import find_cores
from bigcount.errors import BigcountError
from bigcount.evaluation.matching import score_centres
from bigcount.geometry import Box, PerAxis
from bigcount.io.output import require_new, require_outside
from bigcount.io.sources import open_volume
from bigcount.networks.counting_gan import Generator, load_generator, save_model
from bigcount.networks.model import ModelConfig, load_model, read_tensors
from bigcount.resample import regrid
from bigcount.training.counter import CountingGan
from bigcount.training.datasets import TRIM, Batches, Patch, pick_subvolumes, random_patch, stack
from bigcount.training.loop import checkpoint_path, fit
from bigcount.training.quantise import quantise
from bigcount.training.recipe import CycleRecipe, Recipe, TrainingOptions
from bigcount.training.spcyclegan import (
    KIND,
    Painter,
    choose_size,
    identify_run,
    learn_painter,
    nuclei_like,
    require_free_names,
    subvolume_side,
)

_PAINTING, _PAIRING, _TUNING = 0.5, 0.06, 0.4  # shares of the time
_TUNE = Recipe(steps=20_000, kernel_rate=0.003, adam_rate=0.001, frozen_from=0)
_MOST_CYCLE_STEPS = 200_000
_HELD_OUT, _MOST_PAIRS = 8, 400
_LEAST_F1, _LARGEST_LOSS_OF_F1 = 0.6, 0.05
logger = logging.getLogger("bigcount")


def adapt(
    source: Any,
    out: str | Path,
    *,
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    channel: str | int | None = None,
    minutes: float = 30,
    seed: int = 0,
    size: str = "auto",
    device: str = "auto",
    running: TrainingOptions = TrainingOptions(),
) -> None:
    """Fine-tune the shipped counter to the look of a volume, with no labels.

    Called again after an interruption, it goes on from its last checkpoint.

    Parameters
    ----------
    source, diameter, spacing, channel, device
        As for ``count``.
    out
        The weight file to write, which ``count`` takes as ``model``. The SpCycleGAN and its plots stay beside it.
    minutes, seed
        About how long to take, and the seed of all random choices.
    size
        Of the SpCycleGAN: ``"small"``, ``"published"``, or ``"auto"`` for the first on a CPU and the second on a GPU.
    running
        Worker processes, checkpoints and progress.
    """
    out, chosen, shipped = Path(out), choose_device(device), load_model()
    cycle = CycleRecipe(steps=_MOST_CYCLE_STEPS, minutes=minutes, seed=seed, size=size)
    cycle, cycle_size = replace(cycle, minutes=_PAINTING * minutes), choose_size(cycle, chosen)
    volume = open_volume(source, channel)
    require_outside(out, volume.path)
    require_new(out)
    painter_path = out.with_name(f"{out.name}.spcyclegan")
    if not painter_path.exists():
        require_free_names(painter_path)
    sample = pick_subvolumes(
        volume, shipped, subvolume_side(cycle_size), diameter=diameter, spacing=spacing, progress=running.progress
    )
    painted_by = identify_run(sample, cycle_size, cycle)
    if not painter_path.exists():
        learn_painter(sample, painter_path, cycle_size, cycle, chosen, running)
    elif read_tensors(painter_path, KIND)[1]["recipe"] != painted_by:
        raise BigcountError(f"{painter_path} is from a run with other options; repeat those, or choose another -o.")

    rng, settings = np.random.default_rng([seed, 1]), shipped.config
    painted = _paint_pairs(rng, Painter.load(painter_path).to(chosen), _PAIRING * 60 * minutes)
    held_out = [painted[:_HELD_OUT], [random_patch(rng, _TUNE.side, settings.diameter) for _ in range(3 * _HELD_OUT)]]
    untuned = load_generator(shipped)
    before = np.array([_f1(untuned, settings, pairs) for pairs in held_out])
    if before[0] < _LEAST_F1:
        raise BigcountError(
            f"The SpCycleGAN does not paint nuclei where its masks have them (F1 {before[0]:.2f}), so no model was "
            "written; try more --minutes or another --seed, with another -o."
        )

    logger.info("Tuning    the counter on %d painted pairs", len(painted) - _HELD_OUT)
    gan = CountingGan(settings, replace(_TUNE, seed=seed), chosen)
    gan.generator.load_state_dict(untuned.state_dict())
    run = asdict(gan.recipe) | {"adapted_from": shipped.sha256, "spcyclegan": painted_by}
    batches = _MixedBatches(painted[_HELD_OUT:], gan.recipe, settings)
    fit(gan, batches, checkpoint_path(out), run, steps=_TUNE.steps, seconds=_TUNING * 60 * minutes, running=running)
    after = np.array([_f1(gan.generator.cpu().eval(), settings, pairs) for pairs in held_out])
    for kind, old, new in zip(("painted", "simulated"), before, after, strict=True):
        logger.info("F1        %.3f before and %.3f after, on %s volumes that it did not train on", old, new, kind)
    if (after < before - _LARGEST_LOSS_OF_F1).any():
        raise BigcountError("Tuning made the counter worse, so no model was written; count with the shipped one.")
    integer = quantise(gan.generator, [batches], round(8 * minutes))
    save_model(out, gan.generator, settings, run, integer.to_tensors() if integer else {})
    checkpoint_path(out).unlink()


def _paint_pairs(rng: np.random.Generator, painter: Painter, seconds: float) -> list[Patch]:
    """Paint as many patches as ``seconds`` allow."""
    specimen, deadline = painter.specimen, time.monotonic() + seconds
    shape, inner = (_TUNE.side + 2 * TRIM,) * 3, (slice(TRIM, -TRIM),) * 3
    # A painter knows only slices, so the microscope's spacing between them is added here.
    count = round(shape[0] / specimen.step[0])
    planes = ((np.arange(count) + 0.5) * shape[0] / count).astype(int)
    patches: list[Patch] = []
    while len(patches) < 2 * _HELD_OUT or (len(patches) < _MOST_PAIRS and time.monotonic() < deadline):
        nuclei = nuclei_like(rng, shape, specimen)
        image = regrid(painter.photograph(rng, nuclei, specimen.diameter)[planes], shape)[inner]
        patches.append(Patch.from_nuclei(image.copy(), nuclei, specimen.diameter, TRIM))
    return patches


@dataclass(frozen=True)
class _MixedBatches(Dataset[list[Tensor]]):
    """Batches that are half simulated, so that the counter keeps what a painter cannot teach it."""

    painted: list[Patch]
    recipe: Recipe
    settings: ModelConfig

    def __getitem__(self, index: int) -> list[Tensor]:
        rng, half = np.random.default_rng([self.recipe.seed, index, 2]), self.recipe.batch // 2
        chosen = rng.integers(len(self.painted), size=half)
        painted = stack([self.painted[at].example(rng, self.settings) for at in chosen])
        simulated = Batches(self.recipe.seed, half, self.recipe.side, self.settings)[index]
        return [torch.cat(parts) for parts in zip(painted, simulated, strict=True)]


@torch.no_grad()
def _f1(generator: Generator, settings: ModelConfig, patches: list[Patch]) -> float:
    """Match the cores of the generator's distance maps with those of the true ones."""
    rng = np.random.default_rng(0)
    images, truths, *_ = stack([patch.example(rng, settings) for patch in patches])
    found, true = (_cores(maps, settings) for maps in (generator(images)["distance"][..., 0].sigmoid(), truths))
    return score_centres(found, true, None, np.full(3, settings.diameter)).f1 or 0.0


def _cores(maps: Tensor, settings: ModelConfig) -> NDArray[np.float64]:
    """Return the centres of the cores in (n, z, y, x) distance maps, which are stacked along z with gaps."""
    distance = functional.pad(maps, (0, 0, 0, 0, 0, 8)).flatten(0, 1).clamp(min=0).mul(255).byte().numpy()
    whole = Box.of(distance.shape)
    cores = find_cores(get_backend("cpu"), distance, int(settings.threshold * 255), whole, whole.shape).cores
    return cores.centres[cores.sizes >= settings.min_core]
