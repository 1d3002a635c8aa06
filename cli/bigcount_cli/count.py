"""``bigcount count``"""

from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount_cli import options


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path())
@click.option("-o", "--out", required=True, type=click.Path(path_type=Path), help="Folder for the results.")
@options.volume
@click.option(
    "--method",
    type=click.Choice(["gan", "watershed", "objects"], case_sensitive=False),
    default="gan",
    show_default=True,
    help="The learned counter, or one of two classical baselines.",
)
@click.option("--model", type=click.Path(path_type=Path), help="Weights.  [default: the shipped model]")
@click.option(
    "--threshold",
    type=float,
    help="Level of the cores from 0 to 1, or for a baseline an intensity.  [default: the model's, or Otsu's]",
)
@click.option(
    "--block", metavar="Z,Y,X", callback=options.per_axis, help="Input voxels in a task, rounded to whole tiles."
)
@options.device
@click.option("--workers", type=int, help="Number of threads, or of GPUs.  [default: all]")
@click.option("--json", "as_json", is_flag=True, help="Print summary.json in place of the count.")
def count(source: str, as_json: bool, **others: Any) -> None:
    """Count the nuclei in a zarr array, an OME-Zarr image or a TIFF stack.

    Writes nuclei.csv and summary.json to the output folder.
    """
    from bigcount.io.results import summary_text

    result = bigcount.count(source, progress=True, **others)
    click.echo(summary_text(result.summary) if as_json else f"{result.count} nuclei\n", nl=False)
