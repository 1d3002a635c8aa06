"""The suite's results as one picture."""

import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common.doc_tables import figure
from benchmarks.speed.suite.machine import in_words
from benchmarks.speed.suite.stages import STAGES

_OURS, _THEIRS = "#1f6fb2", "#9aa3ab"


def plot(results: dict, path: Path) -> None:
    cases = list(results["cases"].values())
    panels = [
        (_speeds, f"{case['title']}, beside the peers", [case | {"title": "bigcount"}, *case["peers"].values()])
        for case in cases
        if case["peers"]
    ]
    panels.append((_speeds, "bigcount, in all cases", cases))
    if watched := [case for case in cases if "stage_thread_seconds" in case]:
        panels.append((_stages, "Where its threads spend their time", watched))
    heights = [len(rows) + 1 for _, _, rows in panels]
    page = Figure((9, 1.2 + 0.27 * sum(heights) + 0.6 * len(panels)), layout="constrained")
    for (draw, title, rows), axes in zip(
        panels, page.subplots(len(panels), squeeze=False, height_ratios=heights).flat, strict=True
    ):
        draw(axes, rows)
        names = [row["title"] + ", network alone" * row.get("network_alone", False) for row in rows]
        axes.set_yticks(range(len(rows)), names)
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    note = f"Medians, with the range over repeats. {in_words(results['machine'])}"
    page.supxlabel(textwrap.fill(note, 130), fontsize="small")
    page.savefig(path, dpi=110)


def _speeds(axes: Axes, rows: list[dict]) -> None:
    ends = []
    for place, row in enumerate(rows):
        rate, f1 = row["megavoxels_per_second"], row["f1"]
        rates = rate * row["median_seconds"] / np.array(row["seconds"])
        axes.barh(place, rate, color=_THEIRS if "crop" in row else _OURS)
        axes.plot([rates.min(), rates.max()], [place] * 2, "|-", color="black", linewidth=1)
        label = figure(rate) + ("" if f1 is None else f", F1 {f1:.3f}")
        axes.annotate(label, (rates.max(), place), (5, 0), textcoords="offset points", va="center")
        ends.append(rates.max())
    axes.set(xlim=(0, 1.3 * max(ends)), xlabel="Megavoxels a second")


def _stages(axes: Axes, rows: list[dict]) -> None:
    spent = np.array([[row["stage_thread_seconds"][stage] for stage in STAGES] for row in rows])
    shares = 100 * spent / spent.sum(axis=1, keepdims=True)
    for stage, share, end in zip(STAGES, shares.T, shares.cumsum(axis=1).T, strict=True):
        axes.barh(range(len(rows)), share, left=end - share, label=stage)
    axes.set(xlim=(0, 130), xticks=range(0, 101, 20), xlabel="Per cent")
    axes.legend(loc="center right", fontsize="small", frameon=False, labelspacing=0.2)
