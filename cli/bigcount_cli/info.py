"""``bigcount info``"""

from __future__ import annotations

import json
import shlex
from typing import TYPE_CHECKING

import click

import bigcount

if TYPE_CHECKING:
    from bigcount.io.sources import Description


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--axes", metavar="LETTERS", help="The axes, such as czyx.  [default: from the file]")
@click.option("--json", "as_json", is_flag=True, help="Print a list with one object for each image.")
def info(source: str, axes: str | None, as_json: bool) -> None:
    """Show what bigcount sees in a file, a folder or a URL."""
    images = bigcount.describe(source, axes=axes)
    if as_json:
        click.echo(json.dumps([image.to_json() for image in images], indent=2))
    else:
        click.echo("\n\n".join(map(_for_people, images)))


def _for_people(image: Description) -> str:
    from bigcount.io.selection import list_channels, nuclear_channel
    from bigcount.text import show

    nuclear = nuclear_channel(image.channels)
    choice = "choose one with --channel" if nuclear is None else f"{image.channels[nuclear]} will be counted"
    spacing = " × ".join("?" if size is None else f"{size:.6g}" for size in image.spacing_um)
    rows = {
        "Select with": image.label and f"--scene {shlex.quote(image.label)}",
        "Axes": ", ".join(f"{axis} {size}" for axis, size in image.axes),
        "Voxels": f"{show(image.shape)} (z, y, x), {image.dtype}",
        "Spacing": f"{spacing} µm" if any(image.spacing_um) else "unknown",
        "Channels": list_channels(image.channels) + (f"; {choice}" if image.channels[1:] else ""),
        "Time points": image.timepoints,
        "Levels": image.levels[1:] and ", ".join(f"{i} ({show(shape)})" for i, shape in enumerate(image.levels)),
        "Problem": image.problem,
    }
    return "\n".join([image.name, *(f"  {label:<12} {value}" for label, value in rows.items() if value)])
