"""``bigcount convert``"""

from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount_cli import options


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path())
@click.argument("target", metavar="OUT", type=click.Path(), required=False)
@click.option("-o", "--out", type=click.Path(), help="OUT, given as in the other commands.")
@click.option(
    "--spacing", metavar="Z,Y,X", callback=options.per_axis, help="Voxel size in µm to record.  [default: the file's]"
)
@click.option("--channel", metavar="NAME|INDEX", help="Keep only this channel.  [default: all]")
@options.selection
@click.option("--workers", type=int, help="Number of threads.  [default: all]")
@click.option("--scheduler", metavar="ADDRESS|FILE", help="A dask cluster to run on, whose workers all reach OUT.")
@click.option("--wait", metavar="SECONDS", default=30.0, show_default=True, help="How long to wait for that cluster.")
def convert(source: str, target: str | None, out: str | None, **others: Any) -> None:
    """Copy any input to chunked, multiscale OME-Zarr.

    OUT is a new folder, such as brain.ome.zarr. It gets every scene, time point and channel, with the same voxels,
    spacing and names.
    """
    if not (path := target or out) or (target and out):
        raise click.UsageError(f"Name one output, as in `bigcount convert {source} {Path(source).stem}.ome.zarr`.")
    done = bigcount.convert(source, path, progress=True, **others)
    click.echo(f"{len(done.images)} image{'s' * (len(done.images) > 1)} in {done.path}")
