"""The report of one volume: its figures, its settings, and a paragraph for a paper's methods."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage

from bigcount.report.page import HELPERS, Chart, Line, bar_chart, colours, image_url, line_chart, render_page
from bigcount.results.result import MethodInfo, Summary
from bigcount.text import file_name, number, show, title

_MOST_REGIONS = 5000
Figure = tuple[str, Chart, str]  #: with its title and its caption


def render_report(
    summary: Summary,
    method: MethodInfo,
    pictures: dict[str, Any],
    sensitivity: dict[str, Any] | None,
    regions: list[dict[str, Any]] | None = None,
) -> str:
    """Return the HTML of a count's report. The last of the ``regions`` holds the unassigned nuclei."""
    shape, origin = _counted_shape(summary), [start for start, _ in summary["box"]]
    frame = {"origin": origin, "unit": "µm" if summary["spacing_um"] else "voxels along x"}
    listed = regions[:-1] if regions else []
    if left_out := max(len(listed) - _MOST_REGIONS, 0):
        listed = sorted(listed, key=lambda row: -row["count"])[:_MOST_REGIONS]
    return render_page(
        "bigcount.report",
        "report.html",
        {name: pictures[name] for name in ("diameter", "voxel", "places", "gallery")} | frame,
        **HELPERS,
        summary=summary,
        method=method,
        unbiased=_unbiased(summary),
        pictures=pictures,
        shape=shape,
        is_cropped=pictures["places"][0]["shape"] != shape,
        title=title(summary["input"], summary["well"], summary["scene"], summary["timepoint"]),
        density=_density,
        settings=_settings(summary, method),
        methods=_methods_paragraph(summary, method, has_regions=bool(regions)),
        maps=[_density_map(summary, np.array(cells)) for cells in pictures["projections"]],
        figures=list(_figures(summary, method, pictures, sensitivity)) if summary["count"] else [],
        regions=regions and listed + regions[-1:],
        regions_left_out=left_out,
    )


def _density_map(summary: Summary, cells: Any) -> dict[str, Any]:
    cell_size = (summary["volume_mm3"] or summary["voxels"] / 1e6) / cells.size
    density = ndimage.gaussian_filter(cells / cell_size, 1.1)
    return {"image": image_url(colours(density / (density.max() or 1))), "most": density.max()}


def _figures(
    summary: Summary, method: MethodInfo, pictures: dict[str, Any], sensitivity: dict[str, Any] | None
) -> Iterator[Figure]:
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
        caption = "Of the cores; --labels measures whole nuclei." if method.has_scores else "Of the objects."
    yield "Size", bar_chart(**sizes, label=label), f"{caption} The outer bars include all beyond them."

    if method.has_scores:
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
        chart = line_chart([line], "Threshold", "Nuclei", summary["threshold"], whole="y")
        yield "Count against threshold", chart, caption


def _counted_shape(summary: Summary) -> list[int]:
    return [stop - start for start, stop in summary["box"]]


def _unbiased(summary: Summary) -> dict[str, Any] | None:
    """Return the figures inside the guard zone, unless they show that the tissue does not fill the volume."""
    inner: dict[str, Any] | None = summary.get("unbiased")
    if not inner or inner["count"] < 10:
        return None
    return inner if 0.6 < inner["density_per_megavoxel"] / summary["density_per_megavoxel"] < 1.25 else None


def _settings(summary: Summary, method: MethodInfo) -> dict[str, str]:
    spacing, model, levels = summary["spacing_um"], summary["model"], summary["intensity"]
    is_part = _counted_shape(summary) != summary["shape"]
    rows = {
        "Input": file_name(summary["input"]),
        "Channel": summary["channel"],
        "Shape (z, y, x)": f"{show(summary['shape'])} voxels of {summary['dtype']}",
        "Pyramid level": summary["level"],
        "Box counted": is_part and _box(summary),
        "Voxel size": f"{show(spacing)} µm" if spacing else "unknown",
        "Nucleus diameter": _diameter(summary),
        "Method": f"{summary['method']} ({method.title})",
        "Threshold": "none" if summary["threshold"] is None else f"{summary['threshold']:.6g}",
        "Model": model and f"{file_name(model['path'] or 'shipped')}, SHA-256 {model['sha256'][:12]}",
        "Intensity": levels and f"background {levels['background']:.5g}, nucleus {levels['nucleus']:.5g}",
        "Device": summary["device"],
        "Versions": ", ".join(f"{name} {version}" for name, version in summary["versions"].items()),
    }
    return {name: str(value) for name, value in rows.items() if value}


def _methods_paragraph(summary: Summary, method: MethodInfo, *, has_regions: bool) -> str:
    spacing, unbiased = summary["spacing_um"], _unbiased(summary)
    sentences = [
        f"Nuclei were counted with bigcount {summary['versions']['bigcount']} in "
        + (f"channel {summary['channel']} of " if summary["channel"] else "")
        + f"a volume of {show(_counted_shape(summary))} voxels (z, y, x)"
        + (f", each {show(spacing)} µm" if spacing else "")
        + (f", taken from a larger image at {_box(summary)}" if _counted_shape(summary) != summary["shape"] else "")
        + (f", at level {summary['level']} of the image pyramid" if summary["level"] else "")
        + ".",
        method.needs_diameter and f"The typical nucleus diameter was {_diameter(summary)}.",
        _detection(summary, method),
        summary.get("labels") and "Each detection was grown to a whole nucleus and measured.",
        has_regions and "Each nucleus was assigned to the region that holds its centre.",
        f"The count was {number(summary['count'])}, or {_density(summary)}.",
        unbiased
        and "To avoid edge bias, density was also taken from the nuclei centred inside a guard zone of one diameter, "
        f"as in the optical disector: {number(unbiased['count'])} nuclei, or {_density(unbiased)}.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _density(counted: dict[str, Any]) -> str:
    if counted["density_per_mm3"] is None:
        return f"{number(counted['density_per_megavoxel'])} per million voxels"
    return f"{number(counted['density_per_mm3'])} per mm³"


def _detection(summary: Summary, method: MethodInfo) -> str:
    if summary["threshold"] is None or (method.needs_diameter and not summary["intensity"]):
        return "No object of the size of a nucleus stood out from the noise."
    weights = ""
    if model := summary["model"]:
        kind = "custom weights" if model["path"] else "the shipped weights, trained on simulated volumes only"
        weights = f"{kind}; SHA-256 {model['sha256'][:12]}"
    return method.description.format(threshold=f"{summary['threshold']:.6g}", weights=weights)


def _diameter(summary: Summary) -> str | None:
    origin = "estimated from the data" if summary["diameter_estimated"] else "set by the user"
    if (fitted := summary["diameter_fitted_voxels"]) and fitted != summary["diameter_voxels"]:
        origin += f" and corrected from the data to {show(fitted)} voxels"
    unit = "µm" if summary["spacing_um"] else "voxels"
    return f"{show(summary['diameter'])} {unit}, {origin}" if summary["diameter"] else None


def _box(summary: Summary) -> str:
    return ", ".join(f"{axis} {start}:{stop}" for axis, (start, stop) in zip("zyx", summary["box"], strict=True))
