"""``bigcount synth``"""

from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount_cli import options
from bigcount_cli.messages import progress


@click.command(context_settings={"show_default": True})
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="A new folder for the volumes.")
@click.option("--volumes", default=10, help="How many to make.")
@click.option("--shape", metavar="N|Z,Y,X", default="128", callback=options.per_axis, help="Voxels in each.")
@click.option("--diameter", default=12.0, help="Width of a typical nucleus, in voxels.")
@click.option("--nuclei", type=int, help="How many in each volume.  [default: dense tissue]")
@click.option(
    "--spcyclegan", type=click.Path(path_type=Path), help="Paint with these weights.  [default: the simulator]"
)
@options.seed
@options.device
def synth(out: Path, **others: Any) -> None:
    """Make volumes of ellipsoids with their images, distance maps and labels, as zarr."""
    counts = bigcount.synthesise(out, progress=progress(), **others)
    click.echo(f"{sum(counts)} nuclei in {len(counts)} volume{'s' * (len(counts) > 1)}")
