"""``bigcount evaluate``"""

from typing import Any

import click

import bigcount
from bigcount_cli.options import per_axis


@click.command()
@click.argument("sources", metavar="FOUND TRUTH [FOUND TRUTH]...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--rule",
    type=click.Choice(["centre", "overlap", "mutual"], case_sensitive=False),
    default="centre",
    show_default=True,
    help="A match lies in the true label or near its centre; or it covers half of the true label.",
)
@click.option(
    "--diameter",
    metavar="D|Z,Y,X",
    callback=per_axis,
    help="Width of a typical nucleus: µm where the spacing is known, voxels otherwise.  "
    "[default: from the results or the labels]",
)
@click.option(
    "--spacing", metavar="Z,Y,X", callback=per_axis, help="Voxel size in µm.  [default: from the results or the labels]"
)
@click.option("--marker-channels", default=1, show_default=True, help="Channels of the stack marked in Cell Counter.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def evaluate(sources: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Compare found nuclei with marked ones: count error, precision, recall and F1.

    FOUND and TRUTH are each a results folder of `bigcount count`, a table of points (CSV with columns z, y, x;
    napari CSV; Cell Counter XML) or a label volume (TIFF or zarr).
    """
    from bigcount.io.output import summary_text

    evaluation = bigcount.evaluate(*sources, **options)
    click.echo(summary_text(evaluation.summary) if as_json else f"{evaluation}\n", nl=False)
