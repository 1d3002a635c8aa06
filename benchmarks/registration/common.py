"""What the parts of the registration benchmark share."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import timing
from benchmarks.common.doc_tables import table


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, object]]

    def __str__(self) -> str:
        headings = list(dict.fromkeys(name for row in self.rows for name in row))
        cells = [[_show(row.get(name, "")) for name in headings] for row in self.rows]
        return f"### {self.title}\n\n{table(headings, cells)}\n"


def _show(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.{1 + (abs(value) < 100) + (abs(value) < 1)}f}"
    return value


def shared(name: str) -> Path:
    """A folder of third-party sections."""
    return Path(os.environ["BIGCOUNT_DATA"]).resolve() / "sections" / name


def read_grey(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"), np.float32)


def register(sections: Path, out: Path, args: argparse.Namespace, *options: object) -> timing.Run:
    """Run the whole command as a fresh process."""
    return timing.bigcount("register", sections, "-o", out, "--device", args.device, "--workers", args.cores, *options)
