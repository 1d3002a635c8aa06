"""``bigcount audit``"""

from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount_cli.messages import progress
from bigcount_cli.options import per_axis


@click.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--marks", metavar="FILE", type=click.Path(), help="Score the marks that the page saved.")
@click.option("--boxes", type=int, help="Boxes in the sample.  [default: enough for about 300 nuclei]")
@click.option("--more", type=int, help="Add this many boxes. Earlier boxes and their marks stay valid.")
@click.option("--seed", type=int, help="Of the random sample.  [default: the last one used, or 0]")
@click.option("--input", "source", metavar="INPUT", help="The counted image, if it has moved.")
@click.option(
    "--diameter",
    metavar="D|Z,Y,X",
    callback=per_axis,
    help="Width of a typical nucleus: µm where the spacing is known, voxels otherwise.  [default: the count's]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the text.")
def audit(out: Path, marks: str | None, as_json: bool, **options: Any) -> None:
    """Check a count by eye on a random sample, and get a corrected total with a 95% interval.

    OUT is the folder of a finished count. The first call writes OUT/audit.html, where you mark false and missed
    nuclei and save your marks. A second call, with --marks, scores them.
    """
    from bigcount.io.output import summary_text

    if marks is not None and any(value is not None for value in options.values()):
        raise click.UsageError("--marks scores the sample as it was drawn; leave out the options that draw one.")
    result = (
        bigcount.draw_audit(out, progress=progress(), **options) if marks is None else bigcount.score_audit(out, marks)
    )
    click.echo(summary_text(result.summary) if as_json else f"{result}\n", nl=False)
