"""``bigcount export``"""

from typing import Any

import click

import bigcount


@click.command()
@click.argument("results", metavar="OUT", type=click.Path())
@click.option(
    "--to",
    required=True,
    type=click.Choice(["napari", "fiji", "brainglobe"], case_sensitive=False),
    help="The program that will open the points.",
)
@click.option("-o", "--out", metavar="FILE", type=click.Path(), help="The file to write.  [default: in OUT]")
@click.option("--title", help="Title of the image's window in Fiji.  [default: the input's file name]")
@click.option("--single-stack", is_flag=True, help="Fiji shows only the counted channel and time point.")
def export(**options: Any) -> None:
    """Write the nuclei as points for napari, Fiji's Cell Counter or BrainGlobe.

    OUT is the folder of a finished `bigcount count`.
    """
    click.echo(bigcount.export(**options))
