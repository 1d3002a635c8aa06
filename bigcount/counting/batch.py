"""Count many volumes on one cluster, into one table."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bigcount.counting.entries import Entry, name_folders
from bigcount.counting.groups import Diameter, share_diameters
from bigcount.counting.options import Options
from bigcount.counting.pipeline import count_volume
from bigcount.counting.workforce import Workforce
from bigcount.errors import BigcountError, FatalError
from bigcount.geometry import show
from bigcount.io.results import COUNTS, REPORT, check_output, claim
from bigcount.io.tables import write_sheet
from bigcount.report.overview import render_overview

if TYPE_CHECKING:
    import pandas as pd

_MEASURED = ("channel", "count", "volume_mm3", "density_per_mm3", "voxels", "density_per_megavoxel")
_SMALL_VOXELS = 2**25  # such volumes cannot keep a cluster busy alone
_MOST_AT_ONCE = 32
logger = logging.getLogger("bigcount.batch")


@dataclass(frozen=True, eq=False)
class Batch:
    rows: list[dict[str, Any]] = field(repr=False)  #: the content of ``counts.csv``
    summaries: list[dict[str, Any] | None] = field(repr=False)  #: for each row; None where it has no count

    @property
    def counts(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows).astype(dict.fromkeys(("timepoint", "count", "voxels"), "Int64"))

    @property
    def failures(self) -> int:
        return self.summaries.count(None)


def count_batch(force: Workforce, entries: list[Entry], options: Options, out: Path | None) -> Batch:
    with claim(out) if out else contextlib.nullcontext() as output, _without_details():
        logger.info("Volumes   %d\nDevice    %s, %d tasks at a time", len(entries), force.device, force.runner.slots)
        estimates = share_diameters(force, entries, options, output) if options.estimates_diameter else None
        if output:
            output.write({})  # an earlier total must not stand beside this run's folders
        folders = name_folders(entries, out)

        def count(options: Options, index: int) -> tuple[dict[str, Any], dict[str, Any] | None]:
            estimate = estimates[index] if estimates else None
            row, summary = _count_entry(force, entries[index], options, out, folders[index], estimate)
            logger.info("%d/%d  %s: %s", index + 1, len(entries), folders[index], row["error"] or _brief(summary))
            return row, summary

        small = [i for i, e in enumerate(entries) if not e.volume or math.prod(e.volume.shape) <= _SMALL_VOXELS]
        pool = ThreadPoolExecutor(min(force.runner.slots + 1, _MOST_AT_ONCE))
        try:
            counted = pool.map(functools.partial(count, replace(options, progress=False)), small)
            done = dict(zip(small, counted, strict=True))
        except BaseException:
            force.runner.close()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
        rows, summaries = zip(*(done.get(i) or count(options, i) for i in range(len(entries))), strict=True)
        if output:
            page = render_overview(rows, summaries)
            output.write(
                {
                    COUNTS: lambda path: write_sheet(path, rows),
                    REPORT: lambda path: path.write_text(page, "utf-8", "replace"),
                }
            )
    return Batch(list(rows), list(summaries))


def _count_entry(
    force: Workforce, entry: Entry, options: Options, out: Path | None, folder: str, estimate: Diameter | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    summary, reason = None, None
    try:
        volume = entry.require()
        if volume.spacing_um and not np.allclose(volume.spacing_um, entry.spacing_um or 0, rtol=0.01):
            logger.warning("--spacing replaces the %s µm that %s states.", show(volume.spacing_um), volume.name)
        if out:
            check_output(out / folder, volume.path)
        summary = count_volume(force, volume, options, out and out / folder, estimate).summary
    except FatalError:
        raise
    except BigcountError as error:
        reason = str(error)
    known = summary or {}
    row: dict[str, Any] = {"file": entry.source, "well": entry.well, "scene": entry.scene, "timepoint": entry.timepoint}
    row |= {key: known.get(key) for key in _MEASURED}
    row |= zip(("diameter_z", "diameter_y", "diameter_x"), _diameter_used(summary), strict=True)
    warnings = " ".join(known.get("warnings", ())) or None
    return row | {"folder": folder if out and summary else None, "error": reason, "warnings": warnings}, summary


def _diameter_used(summary: dict[str, Any] | None) -> list[float | None]:
    """Return it in the spacing's units, after any correction."""
    if not summary or summary["diameter_fitted_voxels"] in (None, summary["diameter_voxels"]):
        return list((summary and summary["diameter"]) or [None] * 3)
    return [float(f"{d:.3g}") for d in np.multiply(summary["diameter_fitted_voxels"], summary["spacing_um"] or 1)]


def _brief(summary: Any) -> str:
    channel = f", channel {summary['channel']}" if summary["channel"] else ""
    spacing = f"of {show(summary['spacing_um'])} µm" if summary["spacing_um"] else "of unknown size"
    earlier = ", counted before" * (summary["blocks_reused"] == summary["blocks"])
    return f"{summary['count']} nuclei ({show(b - a for a, b in summary['box'])} voxels {spacing}{channel}{earlier})"


@contextlib.contextmanager
def _without_details() -> Iterator[None]:
    """Keep one line a volume. Warnings name their volume, and pass."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logging.getLogger("bigcount").addFilter(is_warning)
    try:
        yield
    finally:
        logging.getLogger("bigcount").removeFilter(is_warning)
