"""The third-party volumes in the folder that BIGCOUNT_DATA names, and the score of a count against their truth."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import bigcount
from bigcount.evaluation.matching import Score


@dataclass(frozen=True)
class RealVolume:
    folder: Path
    source: str
    grade: str
    diameter: list[float]  #: in voxels

    @property
    def complete(self) -> bool:
        """Whether all its nuclei are marked; otherwise only recall means anything."""
        return self.grade != "C"

    @property
    def image(self) -> Path:
        return self.folder / "image.tif"

    @property
    def arguments(self) -> list[object]:
        return [self.image, "--spacing", 1, "--diameter", ",".join(map(str, self.diameter))]

    def score(self, nuclei: pd.DataFrame) -> Score:
        """Match a count's table with the labels, or else with the marked points, by the centre rule."""
        truth = labels if (labels := self.folder / "labels.tif").exists() else self.folder / "points.csv"
        return bigcount.evaluate(nuclei[["z", "y", "x"]], truth, spacing=1, diameter=self.diameter).overall


@functools.cache
def real_volumes(kind: str = "nuclei") -> dict[str, RealVolume]:
    """Return the volumes of a ``kind`` by name: "nuclei", or "hard" for organoids and dense cleared tissue."""
    folder = Path(os.environ["BIGCOUNT_DATA"]).resolve() / kind
    return {
        row.name: RealVolume(folder / row.name, row.source, row.grade, [*map(float, row.diameter_vox_zyx.split("/"))])
        for row in pd.read_csv(folder / "index.csv").itertuples()
    }
