"""Train a SpCycleGAN on unpaired subvolumes of a real volume."""

import functools
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bigcount.backend import Device, choose_device
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis
from bigcount.io.output import require_new, require_outside
from bigcount.io.sources import open_volume
from bigcount.networks.model import load_model
from bigcount.networks.spcyclegan import SIZES, Size
from bigcount.training.cycle import CycleGan, Unpaired
from bigcount.training.loop import Running, checkpoint_of, fit, sha256_of
from bigcount.training.recipe import CycleRecipe
from bigcount.training.sheets import report_paths, write_report
from bigcount.training.subvolumes import Sample, pick_subvolumes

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
    running: Running = Running(),
) -> None:
    """Learn to paint masks as ``source`` looks, and write the painter to ``out``.

    Loss curves and a sheet of samples lie beside ``out``, and so does a checkpoint until the run is whole.
    ``diameter``, ``spacing`` and ``channel`` are those of ``bigcount.count``.
    """
    out, chosen = Path(out), choose_device(device)
    volume = open_volume(source, channel)
    require_outside(out, volume.path)
    require_room(out)
    size = choose_size(recipe, chosen)
    sample = pick_subvolumes(
        volume, load_model(), subvolume_side(size), diameter=diameter, spacing=spacing, progress=running.progress
    )
    learn_painter(sample, out, size, recipe, chosen, running)


def choose_size(recipe: CycleRecipe, device: Device) -> Size:
    name = {"cuda": "published", "cpu": "small"}[device] if recipe.size == "auto" else recipe.size
    if name not in SIZES:
        raise BigcountError(f"There is no size {name!r}; choose auto, {' or '.join(SIZES)}.")
    return SIZES[name]


def subvolume_side(size: Size) -> int:
    return max(size.crop, 64)


def require_room(out: Path) -> None:
    """Refuse names that are taken, except by an unfinished run."""
    require_new(out)
    if not checkpoint_of(out).exists() and (taken := [str(path) for path in report_paths(out) if path.exists()]):
        raise BigcountError(f"This run would replace {', '.join(taken)}; move those, or choose another name with -o.")


def describe(sample: Sample, size: Size, recipe: CycleRecipe) -> dict[str, Any]:
    """Return what two runs must share to be the same."""
    digest = sha256_of(part.slices for part in sample.subvolumes)
    return asdict(recipe) | {"size": asdict(size), "subvolumes_sha256": digest}


def learn_painter(sample: Sample, out: Path, size: Size, recipe: CycleRecipe, device: Device, running: Running) -> None:
    batches = Unpaired(sample, size, recipe.seed)
    gan = CycleGan(size, sample.specimen, batches.crop, recipe, device)
    run = describe(sample, size, recipe)
    logger.info("Samples   %s, renewed at each checkpoint", report_paths(out)[-1])
    fit(
        gan,
        batches,
        checkpoint_of(out),
        run,
        steps=recipe.steps,
        seconds=recipe.minutes and 60 * recipe.minutes,
        running=running,
        report=functools.partial(write_report, out, gan, batches),
    )
    gan.painter.save(out, run)
    checkpoint_of(out).unlink()
