"""The report of one volume."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage

from bigcount.report import wording
from bigcount.report.charts import HELPERS, Chart, Line, bar_chart, colours, line_chart, number
from bigcount.report.page import image_url, render_page
from bigcount.report.wording import Summary

_MOST_REGIONS = 5000
Figure = tuple[str, Chart, str]  #: with its title and its caption


def render_report(
    summary: Summary,
    pictures: dict[str, Any],
    sensitivity: dict[str, Any] | None,
    regions: list[dict[str, Any]] | None = None,
) -> str:
    """Return ``report.html``, from what ``gather`` and ``sensitivity`` gave. The last region is the unassigned rest."""
    shape, origin = wording.shape_of(summary), [start for start, _ in summary["box"]]
    frame = {"origin": origin, "unit": "µm" if summary["spacing_um"] else "voxels along x"}
    return render_page(
        "bigcount.report",
        "report.html",
        {name: pictures[name] for name in ("diameter", "voxel", "places", "gallery")} | frame,
        **HELPERS,
        summary=summary,
        unbiased=wording.unbiased_of(summary),
        pictures=pictures,
        shape=shape,
        is_cropped=pictures["places"][0]["shape"] != shape,
        title=wording.title(summary["input"], summary["well"], summary["scene"], summary["timepoint"]),
        density=wording.density,
        settings=wording.settings(summary),
        methods=wording.methods_paragraph(summary, has_regions=bool(regions)),
        maps=[_density_map(summary, np.array(cells)) for cells in pictures["projections"]],
        figures=list(_figures(summary, pictures, sensitivity)) if summary["count"] else [],
        regions=regions and _largest(regions[:-1]) + regions[-1:],
        regions_left_out=max(len(regions or ()) - 1 - _MOST_REGIONS, 0),
    )


def _largest(regions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return regions if len(regions) <= _MOST_REGIONS else sorted(regions, key=lambda row: -row["count"])[:_MOST_REGIONS]


def _density_map(summary: Summary, cells: Any) -> dict[str, Any]:
    cell_size = (summary["volume_mm3"] or summary["voxels"] / 1e6) / cells.size
    density = ndimage.gaussian_filter(cells / cell_size, 1.1)
    return {"image": image_url(colours(density / (density.max() or 1))), "most": density.max()}


def _figures(summary: Summary, pictures: dict[str, Any], sensitivity: dict[str, Any] | None) -> Iterator[Figure]:
    first, stop = summary["box"][0]
    step, depth = (summary["spacing_um"][0], "z (µm)") if summary["spacing_um"] else (1, "z (planes)")
    counts = np.sum(pictures["projections"][1], axis=1).tolist()
    edges = (np.linspace(first, stop, len(counts) + 1) - 0.5) * step
    caption = "A fall with depth in even tissue points to missed nuclei."
    yield "Count against depth", bar_chart(edges.tolist(), counts, depth), caption

    if brightness := pictures["brightness"]:
        z = [(first + at) * step for at in brightness["z"]]
        lines = [Line("Nuclei", z, brightness["nucleus"]), Line("Background", z, brightness["background"])]
        caption = (
            f"Medians over {number(sum(brightness['nuclei']))} nuclei. Background is the dark part of their planes."
        )
        yield "Brightness against depth", line_chart(lines, depth, "Intensity"), caption

    histograms = pictures["histograms"]
    if sizes := histograms.get("equivalent_diameter"):
        label = f"Equivalent diameter ({'µm' if summary['spacing_um'] else 'voxels'})"
        caption = "Of a ball with the nucleus's volume."
    else:
        sizes, label = histograms["core_voxels"], "Volume (voxels)"
        caption = (
            "Of the objects." if summary["method"] == "objects" else "Of the cores; --labels measures whole nuclei."
        )
    yield "Size", bar_chart(**sizes, label=label), f"{caption} The outer bars include all beyond them."

    if summary["method"] != "objects":
        scores = histograms["score"]
        lowest = min(int(np.flatnonzero(scores["counts"])[0]), math.floor(len(scores["counts"]) / 2))
        chart = bar_chart(scores["edges"][lowest:], scores["counts"][lowest:], "Score")
        yield "Score", chart, "It ranks detections, and is not a probability."

    if sensitivity:
        line = Line("Count", sensitivity["thresholds"], [ratio * summary["count"] for ratio in sensitivity["ratios"]])
        places = f"{sensitivity['places']} place{'s' * (sensitivity['places'] > 1)}"
        caption = (
            f"An estimate from a sample of {number(sensitivity['nuclei'])} nuclei in {places}. "
            "The dashed line is this run. Flat is good."
        )
        yield (
            "Count against threshold",
            line_chart([line], "Threshold", "Nuclei", summary["threshold"], whole="y"),
            caption,
        )
