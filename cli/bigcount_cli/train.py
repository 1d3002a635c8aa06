"""``bigcount train``"""

from pathlib import Path
from typing import Any

import click

from bigcount.training.recipe import Recipe
from bigcount_cli.options import device_option


@click.group()
def train() -> None:
    """Train a model on simulated volumes."""


@train.command(context_settings={"show_default": True})
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="The weight file to write.")
@click.option("--steps", default=Recipe.steps, help="Training steps.")
@click.option("--seed", default=Recipe.seed, help="Seed of the first weights and of all patches.")
@click.option("--batch", default=Recipe.batch, help="Patches in a step.")
@click.option("--adversarial-weight", default=Recipe.adversarial_weight, help="The content loss has weight 1.")
@click.option("--checkpoint-every", type=click.IntRange(min=1), default=100, help="Steps between checkpoints.")
@click.option("--workers", type=click.IntRange(0, 1024), default=1, help="Processes that simulate patches.")
@device_option
def counter(out: Path, checkpoint_every: int, workers: int, device: str, **recipe: Any) -> None:
    """Train the counting GAN. After an interruption, the same command goes on from its checkpoint."""
    from bigcount.training.counter import train_counter

    train_counter(
        out, Recipe(**recipe), device=device, workers=workers, checkpoint_every=checkpoint_every, progress=True
    )
    click.echo(out)
