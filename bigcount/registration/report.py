"""The page that shows a registration."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigcount.registration.side_views import SideView
from bigcount.registration.summary import MEANINGS, Row, show_spacing
from bigcount.report.page import HELPERS, Chart, Line, image_url, line_chart, render_page
from bigcount.text import show

#: The least and the most height of a side view, as a share of its width.
_PROPORTIONS = (0.25, 1.2)
_LOWEST = 8


def render_report(summary: dict[str, Any], rows: Sequence[Row], views: Sequence[SideView]) -> str:
    planes, height, width = summary["shape"]
    depth, *pixel = summary["spacing_um"]
    pictures = []
    for view, length, side in zip(views, (width, height), reversed(pixel), strict=True):
        true = planes * depth / (length * side) if depth and side else None
        proportion = float(np.clip(true or 2 * planes / length, *_PROPORTIONS))
        urls = {"Before": image_url(view.before), "After": image_url(view.after)}
        pictures.append({"view": view, "urls": urls, "proportion": proportion, "stretch": true and proportion / true})
    charts = {
        "Correlation with the neighbours": _chart(
            rows, {"correlation": "Registered", "correlation_before": "Only pre-aligned"}, "Local correlation"
        ),
        "Match with the reference": _chart(rows, {"reference_nmi": "Registered"}, "Normalised mutual information"),
    }
    rated = sorted((row for row in rows if row["correlation"] is not None), key=lambda row: row["correlation"])
    return render_page(
        "bigcount.registration",
        "registration.html",
        summary=summary,
        rows=rows,
        lowest=rated[:_LOWEST] if len(rated) > _LOWEST else [],
        pictures=pictures,
        charts={title: chart for title, chart in charts.items() if chart},
        meanings=MEANINGS,
        shape=show(summary["shape"]),
        spacing=show_spacing(summary["spacing_um"]),
        **HELPERS,
    )


def _chart(rows: Sequence[Row], columns: dict[str, str], label: str) -> Chart | None:
    lines = [
        Line(name, [row["z"] for row in known], [row[column] for row in known])
        for column, name in columns.items()
        if (known := [row for row in rows if row[column] is not None])
    ]
    return line_chart(lines, "z", label, whole="x") if lines else None
