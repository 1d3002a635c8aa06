"""Plot a SpCycleGAN's loss curves and a sheet of its samples, by which a user judges it."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bigcount.io.output import replacing
from bigcount.training.loop import History

Panels = dict[str, list[np.ndarray]]  #: the 2D images of each named row


def report_paths(out: Path) -> list[Path]:
    """Return the three files that ``write_report`` writes beside ``out``."""
    return [out.with_name(f"{out.name}.{suffix}") for suffix in ("losses.csv", "losses.png", "samples.png")]


def write_report(out: Path, history: History, panels: Panels) -> None:
    """Write the losses as a table and as curves, and the sheet of samples, beside the weights ``out``."""
    losses = pd.DataFrame(history).sort_index(axis=1).rename_axis("step")
    table, curves, sheet = report_paths(out)
    with replacing(table) as partial:
        partial.write_bytes(losses.to_csv(float_format="%.4g").encode())
    for path, figure in ((curves, _curves(losses)), (sheet, _sheet(panels))):
        with replacing(path) as partial:
            figure.savefig(partial, format="png")


def _curves(losses: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    axes.semilogy(losses.rolling(max(len(losses) // 50, 1), min_periods=1).mean(), label=list(losses))
    axes.set(xlabel="step", ylabel="loss, running mean")
    axes.legend()
    return figure


def _sheet(panels: Panels) -> Figure:
    columns = max(map(len, panels.values()))
    figure = Figure(figsize=(2 * columns, 10))
    figure.subplots_adjust(0.04, 0.01, 0.99, 0.96, 0.03, 0.03)
    figure.suptitle("Each panel: an xy slice above an xz slice", y=0.99)
    for line, (name, row) in zip(figure.subplots(len(panels), columns), panels.items(), strict=True):
        for axes, panel in zip(line, row, strict=True):
            axes.imshow(panel, "gray", vmin=0, vmax=1.4, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        line[0].set_ylabel(name)
    return figure
