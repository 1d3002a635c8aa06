"""``bigcount demo``"""

from pathlib import Path

import click

from bigcount_cli.messages import progress


@click.command()
@click.option("-o", "--out", type=click.Path(path_type=Path), help="Folder in which to keep the results.")
def demo(out: Path | None) -> None:
    """Simulate a volume, count it, and show the count beside the true one."""
    from bigcount.demo import run_demo

    found, true = run_demo(out, progress=progress())
    click.echo(f"Found  {found} nuclei\nTrue   {true} nuclei\nError  {(found - true) / true:+.1%}")
