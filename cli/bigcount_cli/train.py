"""``bigcount train``"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount.training.recipe import PRESETS, CycleRecipe, TrainingOptions
from bigcount_cli import options
from bigcount_cli.messages import progress


def _by_preset(field: str) -> str:
    return "[default: " + "; ".join(f"{getattr(r, field)} for {name}" for name, r in PRESETS.items()) + "]"


@click.group()
def train() -> None:
    """Train a counter on synthetic volumes, or a SpCycleGAN on a real one."""


@train.command(context_settings={"show_default": True})
@options.weights_out
@click.option("--preset", type=click.Choice(list(PRESETS)), default="default", help="The shipped recipe, or Han's.")
@click.option("--pairs", type=click.Path(path_type=Path), help="A folder from `bigcount synth` to train on.")
@click.option("--steps", type=int, help=f"Training steps.  {_by_preset('steps')}")
@options.seed
@click.option("--batch", type=int, help=f"Patches in a step.  {_by_preset('batch')}")
@click.option(
    "--adversarial-weight", type=float, help=f"The content loss has weight 1.  {_by_preset('adversarial_weight')}"
)
@click.option("--checkpoint-every", type=click.IntRange(min=1), default=100, help="Steps between checkpoints.")
@click.option("--workers", type=click.IntRange(0, 1024), default=1, help="Processes that simulate patches.")
@options.device
def counter(
    out: Path, preset: str, pairs: Path | None, checkpoint_every: int, workers: int, device: str, **changes: Any
) -> None:
    """Train the counting GAN. After an interruption, the same command goes on from its checkpoint."""
    recipe = replace(PRESETS[preset], **{name: value for name, value in changes.items() if value is not None})
    running = TrainingOptions(workers, checkpoint_every, progress=progress())
    bigcount.train_counter(out, recipe, pairs=pairs, device=device, running=running)
    click.echo(out)


@train.command(context_settings={"show_default": True})
@click.argument("source", metavar="VOLUME", type=click.Path())
@options.weights_out
@options.volume
@options.size
@click.option("--steps", default=CycleRecipe.steps, help="Training steps.")
@click.option("--minutes", type=float, help="Finish within this time, with fewer steps if need be.")
@options.seed
@click.option("--spatial-weight", default=CycleRecipe.spatial_weight, help="Of the spatial loss; each cycle has 10.")
@click.option("--checkpoint-every", type=click.IntRange(min=1), default=500, help="Steps between checkpoints.")
@options.device
def spcyclegan(source: str, out: Path, checkpoint_every: int, **others: Any) -> None:
    """Learn to paint masks as VOLUME looks, for `bigcount synth --spcyclegan`.

    Loss curves and a sheet of samples are written beside the weights. After an interruption, the same command
    goes on from its checkpoint.
    """
    recipe = CycleRecipe(**{name: others.pop(name) for name in ("size", "steps", "minutes", "seed", "spatial_weight")})
    running = TrainingOptions(0, checkpoint_every, progress=progress())
    bigcount.train_spcyclegan(source, out, recipe, running=running, **others)
    click.echo(out)
