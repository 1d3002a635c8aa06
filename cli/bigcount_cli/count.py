"""``bigcount count``"""

import json
from pathlib import Path
from typing import Any

import click

import bigcount
from bigcount import BigcountError
from bigcount_cli import options
from bigcount_cli.messages import progress


@click.command()
@click.argument("sources", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("-o", "--out", type=click.Path(path_type=Path), help="Folder for the results.  [required]")
@options.volume
@options.selection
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
@click.option("--labels", is_flag=True, help="Also grow whole nuclei, measure them and write labels.ome.zarr.")
@click.option("--regions", metavar="LABELS", help="Also count in each region of this atlas or mask.")
@click.option("--region-names", metavar="TABLE", help="The regions' ids and names.")
@click.option(
    "--table",
    type=click.Choice(["csv", "parquet"], case_sensitive=False),
    default="csv",
    show_default=True,
    help="Format of the table of nuclei.",
)
@click.option(
    "--block", metavar="Z,Y,X", callback=options.per_axis, help="Input voxels in a task, rounded to whole tiles."
)
@options.device
@options.cluster
@click.option("--dry-run", is_flag=True, help="Print the blocks, memory, output size and time, and count nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print summary.json, or the plan, as JSON.")
def count(sources: tuple[str, ...], out: Path | None, dry_run: bool, as_json: bool, **others: Any) -> None:
    """Count the nuclei in files, folders, plates or time series.

    One volume gives nuclei.csv, summary.json and report.html in the output folder. Several give a folder each, and
    counts.csv. Run the same command again to finish a count that was stopped.
    """
    if not (out or dry_run):
        raise click.UsageError("Missing option '-o' / '--out'.")
    from bigcount.counting.api import count_one_or_all

    others |= {"out": out, "progress": progress()}
    if dry_run:
        plan = bigcount.forecast(*sources, **others)
        click.echo(json.dumps(plan, indent=2) if as_json else _describe(plan))
    elif isinstance(done := count_one_or_all(*sources, **others), bigcount.Result):
        click.echo(json.dumps(done.summary, indent=2) if as_json else f"{done.count} nuclei")
    else:
        lines = (f"{row['count']} nuclei in {row['folder']}" for row in done.rows if not row["error"])
        click.echo(json.dumps(done.summaries, indent=2) if as_json else "\n".join(lines))
        if done.failures:
            raise BigcountError(
                f"{done.failures} of {len(done.rows)} volumes have no count; {out}/counts.csv says why."
            )


def _describe(plan: dict[str, Any]) -> str:
    from dask.utils import format_time

    from bigcount.text import show, show_bytes

    free = plan["output_bytes_available"]
    lines = [
        f"Volumes   {plan['volumes']:,}, of {plan['voxels']:,} voxels in all",
        f"Diameter  {show(plan['diameter_voxels'])} voxels" + " (assumed; pass --diameter)" * plan["diameter_assumed"],
        f"Blocks    {plan['blocks']:,}, of {show(plan['block'])} voxels",
        f"Memory    {show_bytes(plan['worker_bytes'])} per worker of {plan['worker_threads']} threads, "
        f"which has {show_bytes(plan['worker_bytes_available'])}",
        "If all of it is dense tissue:",
        f"Nuclei    {plan['nuclei']:,}; the client holds up to {show_bytes(plan['client_bytes'])} of rows",
        f"Output    {show_bytes(plan['output_bytes'])}" + (f", with {show_bytes(free)} free" if free else ""),
        f"Time      {format_time(plan['seconds'])} with {plan['tasks_at_once']} tasks at a time on {plan['device']}, "
        f"of which {format_time(plan['reading_seconds'])} is reading",
    ]
    if free and plan["output_bytes"] > free:
        lines.append("That much output would not fit; choose a larger disk with -o, or pass --table parquet.")
    if plan["scratch_bytes"]:
        lines.append(f"A decoded copy of {show_bytes(plan['scratch_bytes'])} lies in the output folder meanwhile.")
    if plan["sufficient_level"] is not None:
        lines.append(f"Nuclei are still wide enough at --level {plan['sufficient_level']}, which has less to read.")
    return "\n".join(lines)
