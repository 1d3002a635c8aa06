"""The paper's whole chain for one volume: subvolumes, SpCycleGAN, synthetic pairs, and a fine-tuned counter."""

import logging
import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from bigcount.backend import choose_device
from bigcount.counting.intensity import Intensity
from bigcount.counting.scale import regrid
from bigcount.errors import BigcountError
from bigcount.evaluation.rules import score_centres
from bigcount.geometry import PerAxis
from bigcount.io.atomic import require_new, require_outside
from bigcount.io.sources import open_volume
from bigcount.networks.generator import Generator
from bigcount.networks.weights import Settings, load_model, read_tensors, save_model
from bigcount.training.gan import CountingGan
from bigcount.training.loop import Running, checkpoint_of, fit
from bigcount.training.painter import KIND, Painter, nuclei_like, sketch
from bigcount.training.patches import add_faces, random_pair
from bigcount.training.recipe import CycleRecipe, Recipe
from bigcount.training.rounding import round_to_integers
from bigcount.training.spcyclegan import choose_size, describe, learn_painter, require_room, subvolume_side
from bigcount.training.subvolumes import nuclei_in, pick_subvolumes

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
    running: Running = Running(),
) -> None:
    """Fine-tune the shipped counter to the look of ``source``, with no labels, in about ``minutes``.

    The SpCycleGAN, its loss curves and its samples stay beside ``out``. Called again after an interruption, it
    goes on from its last checkpoint. ``diameter``, ``spacing`` and ``channel`` are those of ``bigcount.count``.
    """
    out, chosen, shipped = Path(out), choose_device(device), load_model()
    cycle = CycleRecipe(steps=_MOST_CYCLE_STEPS, minutes=minutes, seed=seed, size=size)
    cycle, cycle_size = replace(cycle, minutes=_PAINTING * minutes), choose_size(cycle, chosen)
    volume = open_volume(source, channel)
    require_outside(out, volume.path)
    require_new(out)
    painter_path = out.with_name(f"{out.name}.spcyclegan")
    if not painter_path.exists():
        require_room(painter_path)
    sample = pick_subvolumes(
        volume, shipped, subvolume_side(cycle_size), diameter=diameter, spacing=spacing, progress=running.progress
    )
    painted_by = describe(sample, cycle_size, cycle)
    if not painter_path.exists():
        learn_painter(sample, painter_path, cycle_size, cycle, chosen, running)
    elif read_tensors(painter_path, KIND)[1]["recipe"] != painted_by:
        raise BigcountError(f"{painter_path} is from a run with other options; repeat those, or choose another -o.")

    rng, settings = np.random.default_rng([seed, 1]), shipped.settings
    painted = _paint_pairs(rng, Painter.load(painter_path).to(chosen), _PAIRING * 60 * minutes)
    held_out = [painted[:_HELD_OUT], [random_pair(rng, _TUNE.side, settings.diameter) for _ in range(3 * _HELD_OUT)]]
    before = np.array([_f1(shipped.generator, settings, pairs) for pairs in held_out])
    if before[0] < _LEAST_F1:
        raise BigcountError(
            f"The SpCycleGAN does not paint nuclei where its masks have them (F1 {before[0]:.2f}), so no model was "
            "written; try more --minutes or another --seed, with another -o."
        )

    logger.info("Tuning    the counter on %d painted pairs", len(painted) - _HELD_OUT)
    gan = CountingGan(settings, replace(_TUNE, seed=seed), chosen)
    gan.generator.load_state_dict(shipped.generator.state_dict())
    run = asdict(gan.recipe) | {"adapted_from": shipped.sha256, "spcyclegan": painted_by}
    batches = _Mixed(painted[_HELD_OUT:], gan.recipe, settings.diameter)
    fit(gan, batches, checkpoint_of(out), run, steps=_TUNE.steps, seconds=_TUNING * 60 * minutes, running=running)
    after = np.array([_f1(gan.generator.cpu().eval(), settings, pairs) for pairs in held_out])
    for kind, old, new in zip(("painted", "simulated"), before, after, strict=True):
        logger.info("F1        %.3f before and %.3f after, on %s volumes that it did not train on", old, new, kind)
    if (after < before - _LARGEST_LOSS_OF_F1).any():
        raise BigcountError("Tuning made the counter worse, so no model was written; count with the shipped one.")
    save_model(out, gan.generator, settings, run, round_to_integers(gan.generator, [batches], round(8 * minutes)))
    checkpoint_of(out).unlink()


def _paint_pairs(rng: np.random.Generator, painter: Painter, seconds: float) -> list[Tensor]:
    """Return images stacked on their distance maps: as many as there is time for."""
    specimen, shape, deadline = painter.specimen, (_TUNE.side,) * 3, time.monotonic() + seconds
    # A painter knows only slices, so the microscope's spacing between them is added here.
    count = round(_TUNE.side / specimen.step[0])
    planes = ((np.arange(count) + 0.5) * _TUNE.side / count).astype(int)
    pairs: list[Tensor] = []
    while len(pairs) < 2 * _HELD_OUT or (len(pairs) < _MOST_PAIRS and time.monotonic() < deadline):
        nuclei = nuclei_like(rng, shape, specimen)
        image = painter.paint(rng, sketch(rng, nuclei, specimen.diameter, specimen)).numpy()
        pairs.append(torch.from_numpy(np.stack([regrid(image[planes], shape), np.maximum(nuclei.depth, 0)])))
    return pairs


@dataclass(frozen=True)
class _Mixed(Dataset[list[Tensor]]):
    """Batches that are half simulated, so that the counter keeps what a painter cannot teach it."""

    painted: list[Tensor]
    recipe: Recipe
    diameter: float

    def __getitem__(self, index: int) -> list[Tensor]:
        rng = np.random.default_rng([self.recipe.seed, index, 2])
        pairs = []
        for _ in range(self.recipe.batch // 2):
            pair = self.painted[rng.integers(len(self.painted))].rot90(int(rng.integers(4)), (2, 3))
            pair = pair.flip([axis for axis in (1, 2) if rng.random() < 0.5])
            pair[0] = Intensity(0, math.exp(rng.normal(0, 0.25))).apply(Intensity(0, 1).undo(pair[0]))
            pairs += [add_faces(rng, pair), random_pair(rng, self.recipe.side, self.diameter)]
        return list(torch.stack(pairs, dim=1))


@torch.no_grad()
def _f1(generator: Generator, settings: Settings, pairs: list[Tensor]) -> float:
    """Match the cores of the generator's distance maps with those of the true ones."""
    images, truths = torch.stack(pairs, dim=1)
    # The maps stand on top of each other, with a gap.
    stacks = (functional.pad(maps, (0, 0, 0, 0, 0, 8)).flatten(0, 1) for maps in (generator(images).sigmoid(), truths))
    found, true = (nuclei_in(stack.mul(255).round().byte().numpy(), settings) for stack in stacks)
    return score_centres(found, true, None, np.full(3, settings.diameter)).f1 or 0.0
