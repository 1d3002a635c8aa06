"""``bigcount convert``"""

from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount_cli import options
from bigcount_cli.messages import progress


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path())
@click.argument("target", metavar="OUT", type=click.Path(), required=False)
@click.option("-o", "--out", type=click.Path(), help="OUT, given as in the other commands.")
@click.option(
    "--spacing", metavar="Z,Y,X", callback=options.per_axis, help="Voxel size in µm to record.  [default: the file's]"
)
@click.option("--channel", metavar="NAME|INDEX", help="Keep only this channel.  [default: all]")
@options.selection
@options.cluster
def convert(source: str, target: str | None, out: str | None, **others: Any) -> None:
    """Copy any input to chunked, multiscale OME-Zarr.

    OUT is a new folder, such as brain.ome.zarr. It gets every scene, time point and channel, with the same voxels,
    spacing and names.
    """
    if not (path := target or out) or (target and out):
        raise click.UsageError(f"Name one output, as in `bigcount convert {source} {Path(source).stem}.ome.zarr`.")
    done = bigcount.convert(source, path, progress=progress(), **others)
    click.echo(f"{len(done.images)} image{'s' * (len(done.images) > 1)} in {done.path}")
