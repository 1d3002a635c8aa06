"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click


def per_axis(_context: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"give one number, or three as Z,Y,X, not {text!r}.") from None


def volume(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say how to read a volume."""
    channel = click.option("--channel", metavar="NAME|INDEX", help="The nuclear stain, where there are several.")
    spacing = click.option(
        "--spacing", metavar="Z,Y,X", callback=per_axis, help="Voxel size in µm.  [default: from the file]"
    )
    diameter = click.option(
        "--diameter",
        metavar="D|Z,Y,X",
        callback=per_axis,
        help="Width of a typical nucleus: µm where the spacing is known, voxels otherwise.  [default: estimated]",
    )
    return diameter(spacing(channel(command)))


device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False), default="auto", show_default=True
)
weights_out = click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="Weights to write.")
seed = click.option("--seed", default=0, help="Seed of all random choices.")
size = click.option(
    "--size",
    type=click.Choice(["auto", "small", "published"], case_sensitive=False),
    default="auto",
    help="Of the SpCycleGAN; auto is small on a CPU and as published on a GPU.",
)
