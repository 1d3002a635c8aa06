"""Render the overview of a batch: its table, a heat map of each plate, and its time series."""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bigcount.report.page import HELPERS, Chart, Line, colours, line_chart, render_page
from bigcount.results.result import Summary
from bigcount.text import title

Row = dict[str, Any]
_WELL = re.compile(r"([A-Z]{1,2})(\d{1,3})")
_MOST_WELLS = 30_000  # in all heat maps, with the empty ones


def render_overview(rows: Sequence[Row], summaries: Sequence[Summary | None]) -> str:
    """Return a batch's page, from the rows of ``counts.csv`` and the summary of each."""
    counted = [row for row in rows if row["count"] is not None]
    used = [summary for summary in summaries if summary]
    # A file goes by its last part, unless another has the same.
    files = {row["file"]: title(row["file"], None, None) for row in rows}
    clash = len(set(files.values())) < len(files)
    shared = re.sub(r"[^/\\]*$", "", os.path.commonprefix(list(files)))  # noqa: RUF071
    prefixes = {file: file.removeprefix(shared).removesuffix(name) * clash for file, name in files.items()}

    def name(row: Row, *, with_time: bool = True) -> str:
        timepoint = row["timepoint"] if with_time else None
        return str(prefixes[row["file"]] + title(row["file"], row["well"], row["scene"], timepoint))

    series = _group([row for row in counted if row["timepoint"] is not None], "file", "well", "scene")
    return render_page(
        "bigcount.report",
        "overview.html",
        **HELPERS,
        name=name,
        counted=counted,
        doubtful=[row for row in counted if row["warnings"]],
        failed=[
            row | {"error": str(row["error"]).replace(row["file"], files[row["file"]])}
            for row in rows
            if row["count"] is None
        ],
        methods=sorted({summary["method"] for summary in used}),
        versions=sorted({summary["versions"]["bigcount"] for summary in used}),
        plates=_plates([row | {"file": prefixes[row["file"]] + files[row["file"]]} for row in rows]),
        series=_time_chart({name(group[0], with_time=False): group for group in series.values()}),
    )


def _group(rows: Sequence[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return dict(groups)


def _time_chart(series: dict[str, list[Row]]) -> Chart | None:
    lines = [
        Line(name, *zip(*sorted((row["timepoint"], row["count"]) for row in rows), strict=True))
        for name, rows in series.items()
    ]
    return line_chart(lines, "Time point", "Nuclei", whole="xy") if any(len(line.x) > 1 for line in lines) else None


def _plates(rows: Sequence[Row]) -> list[dict[str, Any]]:
    plates, room = [], _MOST_WELLS
    for group in _group([row for row in rows if _WELL.fullmatch(row["well"] or "")], "file").values():
        plate = _plate(group)
        if len(plate["wells"]) > 1 and (room := room - len(plate["letters"]) * len(plate["numbers"])) >= 0:
            plates.append(plate)
    return plates


def _plate(rows: list[Row]) -> dict[str, Any]:
    """Lay out a plate. A well shows the mean of its fields, so that one with a field fewer does not look emptier."""
    last = max((row["timepoint"] for row in rows if row["timepoint"] is not None), default=None)
    wells: dict[tuple[str, int], dict[str, Any]] = {}
    for (well,), fields in _group([row for row in rows if row["timepoint"] in (last, None)], "well").items():
        letter, digits = _WELL.findall(well)[0]
        counted = [row for row in fields if row["count"] is not None]
        wells[letter, int(digits)] = {
            "mean": statistics.fmean(row["count"] for row in counted) if counted else None,
            "folder": counted[0]["folder"] if counted else None,
            "counted": len(counted),
            "fields": len(fields),
            "is_doubtful": any(row["warnings"] for row in counted),
        }
    most = max(well["mean"] or 0 for well in wells.values())
    for well in wells.values():
        share = (well["mean"] or 0) / (most or 1)
        well |= {"colour": colours(share).tobytes().hex(), "is_dark": share > 0.6}
    letters, numbers = zip(*wells, strict=True)
    return {
        "name": rows[0]["file"],
        "timepoint": last,
        "letters": sorted(set(letters), key=lambda letter: (len(letter), letter)),
        "numbers": range(min(numbers), max(numbers) + 1),
        "wells": wells,
        "most": most,
    }
