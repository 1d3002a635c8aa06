"""The options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path

import click


def per_axis(_context: click.Context, _option: click.Parameter, text: str | None) -> list[float] | None:
    """Parse one number, or three as Z,Y,X, as the callback of an option."""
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


def _scenes(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    return list(texts) or None  # split at commas once the scenes' names are known, since a name may hold one


def _timepoints(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part) for part in text.split(",")]
    ranges = [span and range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans]
    if not all(ranges):
        raise click.BadParameter(f"give numbers from 0, or ranges, such as 0,5,10-19, not {text!r}.")
    return [time for times in ranges for time in times or ()]


def _box(_context: click.Context, _option: click.Parameter, text: str | None) -> list[tuple[int | None, ...]] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d*:\d*,\d*:\d*,\d*:\d*", plain := text.replace(" ", "")):
        raise click.BadParameter(f"give START:STOP for each of z, y and x, such as 10:50,:,0:512, not {text!r}.")
    return [tuple(int(end) if end else None for end in span.split(":")) for span in plain.split(",")]


def selection(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that choose among a source's volumes."""
    for option in (
        click.option("--axes", metavar="LETTERS", help="Such as czyx, where the file names none or the wrong ones."),
        click.option("--level", type=int, help="Of a pyramid.  [default: the full resolution]"),
        click.option("--box", metavar="Z0:Z1,Y0:Y1,X0:X1", callback=_box, help="A part of each volume, in voxels."),
        click.option("--time", "timepoints", metavar="T,T0-T1", callback=_timepoints, help="Time points, from 0."),
        click.option(
            "--scene", "scenes", metavar="NAME|INDEX,...", multiple=True, callback=_scenes, help="Scenes or wells."
        ),
    ):
        command = option(command)
    return command


def cluster(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say where to run."""
    for option in (
        click.option(
            "--wait",
            metavar="SECONDS",
            default=30.0,
            show_default=True,
            help="How long to wait for it, or for a worker.",
        ),
        click.option(
            "--scheduler",
            metavar="ADDRESS|FILE",
            help="A dask cluster whose workers all reach the files.  [default: this host]",
        ),
        click.option("--workers", type=int, help="Number of threads, or of GPUs.  [default: all]"),
    ):
        command = option(command)
    return command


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
