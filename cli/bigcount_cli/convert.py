"""``bigcount convert``"""

from pathlib import Path
from typing import Any

import click

from bigcount_cli import options


def _box(_context: click.Context, _option: click.Parameter, text: str | None) -> list[tuple[int | None, ...]] | None:
    try:
        return (
            None
            if text is None
            else [tuple(int(end) if end else None for end in s.split(":")) for s in text.split(",")]
        )
    except ValueError:
        raise click.BadParameter(f"give a start and a stop for each axis, such as 0:64,:,100:, not {text!r}.") from None


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path())
@click.argument("target", metavar="OUT", type=click.Path(), required=False)
@click.option("-o", "--out", type=click.Path(), help="OUT, given as in the other commands.")
@click.option(
    "--spacing", metavar="Z,Y,X", callback=options.per_axis, help="Voxel size in µm to record.  [default: the file's]"
)
@click.option("--channel", metavar="NAME|INDEX", help="Keep only this channel.  [default: all]")
@click.option("--scene", "scenes", multiple=True, callback=lambda _c, _o, v: v or None, help="Keep this scene or well.")
@click.option("--time", "timepoints", type=int, multiple=True, callback=lambda _c, _o, v: v or None, help="Keep this.")
@click.option("--box", metavar="Z:Z,Y:Y,X:X", callback=_box, help="Keep only these voxels.")
@click.option("--level", type=int, help="The level of a pyramid to start from.")
@click.option("--axes", help="The file's axes, such as czyx, where it names none or the wrong ones.")
@click.option("--workers", type=int, help="Number of threads.  [default: all]")
@click.option("--scheduler", metavar="ADDRESS|FILE", help="A dask cluster to run on, whose workers all reach OUT.")
def convert(source: str, target: str | None, out: str | None, **others: Any) -> None:
    """Copy any input to chunked, multiscale OME-Zarr.

    OUT is a new folder, such as brain.ome.zarr. It gets every scene, time point and channel, with the same voxels,
    spacing and names.
    """
    if not (path := target or out) or (target and out):
        raise click.UsageError(f"Name one output, as in `bigcount convert {source} {Path(source).stem}.ome.zarr`.")
    from bigcount.converting import pipeline

    done = pipeline.convert(source, path, progress=True, **others)
    click.echo(f"{len(done.images)} image{'s' * (len(done.images) > 1)} in {done.path}")
