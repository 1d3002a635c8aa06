"""``bigcount register``, and the two commands that use its transforms."""

import json
from typing import Any

import click

import bigcount
from bigcount_cli import options
from bigcount_cli.messages import progress


@click.command()
@click.argument("sections", type=click.Path(readable=False))
@click.option("-o", "--out", required=True, type=click.Path(), help="Folder for the results.")
@click.option("--reference", metavar="REFERENCES", help="Block-face images, named or numbered as the sections are.")
@click.option(
    "--method",
    type=click.Choice(["simultaneous", "references", "consecutive", "sequential", "affine"], case_sensitive=False),
    help="What each section is matched with.  [default: simultaneous]",
)
@click.option("--gamma", type=float, help="Weight of the neighbours against the references.")
@click.option("--lambda", "stiffness", type=float, help="Weight of smoothness: higher bends the sections less.")
@click.option("--cells", type=int, help="Cells of the finest grid along the longer side: more follow finer folds.")
@click.option("--size", type=int, help="Most pixels along that side while estimating. The volume has the full size.")
@click.option(
    "--spacing",
    metavar="Z,Y,X",
    callback=options.per_axis,
    help="Distance between planes, and the sections' pixel size, in µm.  [default: from the files]",
)
@options.device
@options.cluster
@click.option("--json", "as_json", is_flag=True, help="Print summary.json.")
def register(sections: str, out: str, as_json: bool, **others: Any) -> None:
    """Rebuild a volume from serial sections.

    SECTIONS is a folder of PNG, JPEG or TIFF images, whose names give their order, or one stack. The output folder
    gets volume.ome.zarr, the transforms, sections.csv, summary.json and report.html. Run the same command again to
    finish a run that was stopped.
    """
    given = {name: value for name, value in others.items() if value is not None}
    done = bigcount.register(sections, out, progress=progress(), **given)
    said = f"{done.summary['sections']} sections in {done.volume}, with {len(done.summary['flagged'])} flagged"
    click.echo(json.dumps(done.summary, indent=2) if as_json else said)


@click.command("map-points")
@click.argument("registration", metavar="OUT", type=click.Path())
@click.argument("points", metavar="POINTS.csv", type=click.Path())
@click.option(
    "--to", required=True, type=click.Choice(["volume", "section"], case_sensitive=False), help="Where to map them."
)
@click.option("-o", "--out", metavar="MAPPED.csv", required=True, type=click.Path(), help="The table to write.")
def map_points(registration: str, points: str, to: str, out: str) -> None:
    """Map points between sections and their volume.

    OUT is the folder that `bigcount register` wrote. The table has the columns z, the section's place in the stack
    from 0, and y and x in pixels. Its row order and its other columns are kept.
    """
    count = len(bigcount.map_points(registration, points, to, out=out))
    click.echo(f"{count} point{'s' * (count != 1)} in {out}")


@click.command()
@click.argument("registration", metavar="OUT", type=click.Path())
@click.argument("sections", type=click.Path(readable=False))
@click.option("-o", "--out", metavar="NEW.ome.zarr", required=True, type=click.Path(), help="The image to make.")
@click.option("--labels", is_flag=True, help="Take the nearest pixel, and 0 where there is none.")
@options.cluster
def warp(registration: str, sections: str, out: str, **others: Any) -> None:
    """Apply a registration to other channels or to labels.

    OUT is the folder that `bigcount register` wrote. SECTIONS are images of the same sections, at the same size.
    """
    click.echo(bigcount.warp(registration, sections, out, progress=progress(), **others))
