"""``bigcount adapt``"""

from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount_cli import options
from bigcount_cli.messages import progress


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="VOLUME", type=click.Path())
@options.weights_out
@options.volume
@click.option("--minutes", default=30.0, help="The time to spend.")
@options.size
@options.seed
@options.device
def adapt(source: str, out: Path, **others: Any) -> None:
    """Fine-tune the shipped counter to the look of VOLUME, with no labels.

    Count with the result by passing it as --model. After an interruption, the same command goes on from its
    checkpoint.
    """
    bigcount.adapt(source, out, running=bigcount.TrainingOptions(checkpoint_every=250, progress=progress()), **others)
    click.echo(out)
