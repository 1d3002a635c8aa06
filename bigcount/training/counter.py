"""Train a counter, on the simulator or on stored pairs."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.backend import choose_device, get_backend
from bigcount.io.output import require_new
from bigcount.networks.counting_gan import save_model
from bigcount.networks.model import PAPER, ModelConfig
from bigcount.training.cubes import Cubes
from bigcount.training.gan import CountingGan
from bigcount.training.loop import Running, checkpoint_of, fit, sha256_of
from bigcount.training.patches import Batches
from bigcount.training.recipe import Recipe
from bigcount.training.rounding import round_to_integers
from bigcount.training.synth import make_pair, read_pairs

_PAPER_VOLUMES = 10  # of eight cubes each
_STEPS_PER_EXAMPLE = 4  # which keeps rounding a small part of a short run


def train_counter(
    out: str | Path,
    recipe: Recipe = Recipe(),
    *,
    settings: ModelConfig | None = None,
    pairs: str | Path | None = None,
    device: str = "auto",
    running: Running = Running(),
) -> None:
    """Train the counting GAN and write its generator to ``out``.

    The run keeps a checkpoint beside ``out``. Called again after an interruption, it goes on from there and
    ends with the weights that an unbroken run gives.

    Parameters
    ----------
    settings
        The generator. By default it is the paper's where the recipe fits raw distances, and else the shipped kind.
    pairs
        A folder from ``bigcount synth`` to train on, in place of the simulator.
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
    fit(gan, batches, checkpoint_of(out), run, steps=recipe.steps, running=running)
    # Stored pairs may lack the brightest and dimmest nuclei, for which the integers must leave room.
    integer = round_to_integers(gan.generator, [batches, simulated], recipe.steps // _STEPS_PER_EXAMPLE)
    save_model(out, gan.generator, settings, described, integer.to_tensors() if integer else {})
    checkpoint_of(out).unlink()
