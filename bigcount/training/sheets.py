"""What a user looks at to judge a SpCycleGAN: its loss curves, and a sheet of samples."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from bigcount.io.output import replacing
from bigcount.training.cycle import CycleGan, Unpaired
from bigcount.training.loop import History

_COLUMNS = 4


def report_paths(out: Path) -> list[Path]:
    return [out.with_name(f"{out.name}.{suffix}") for suffix in ("losses.csv", "losses.png", "samples.png")]


def write_report(out: Path, gan: CycleGan, batches: Unpaired, history: History) -> None:
    losses = pd.DataFrame(history).sort_index(axis=1).rename_axis("step")
    contents = [losses.to_csv(float_format="%.4g").encode(), _png(_curves(losses)), _png(_samples(gan, batches))]
    for path, content in zip(report_paths(out), contents, strict=True):
        with replacing(path) as partial:
            partial.write_bytes(content)


def _curves(losses: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    axes.semilogy(losses.rolling(max(len(losses) // 50, 1), min_periods=1).mean(), label=list(losses))
    axes.set(xlabel="step", ylabel="loss, running mean")
    axes.legend()
    return figure


@torch.no_grad()
def _samples(gan: CycleGan, batches: Unpaired) -> Figure:
    """Show whole volumes from above and from the side, where stripes would show."""
    rows: dict[str, list[np.ndarray]] = {"mask": [], "painted": [], "real": []}
    rng = np.random.default_rng(0)
    for column in range(_COLUMNS):
        drawn, real = batches.sketches[column], batches.real[column % len(batches.real)]
        drawn_at, real_at = (rng.choice(part.centres) for part in (drawn, real))
        volumes = (drawn.slices[:, 0], gan.painter.paint(rng, drawn.slices), real.slices[:, 0])
        for row, volume, at in zip(rows.values(), volumes, (drawn_at, drawn_at, real_at), strict=True):
            z, y, _ = np.clip(at.astype(int), 0, np.array(volume.shape) - 1)
            row.append(np.vstack([volume[z], np.full((1, volume.shape[2]), np.nan), volume[:, y]]))
    figure = Figure(figsize=(2 * _COLUMNS, 10))
    figure.subplots_adjust(0.04, 0.01, 0.99, 0.96, 0.03, 0.03)
    figure.suptitle("Each panel: an xy slice above an xz slice", y=0.99)
    for line, (name, row) in zip(figure.subplots(len(rows), _COLUMNS), rows.items(), strict=True):
        for axes, panel in zip(line, row, strict=True):
            axes.imshow(panel, "gray", vmin=0, vmax=1.4, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        line[0].set_ylabel(name)
    return figure


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
