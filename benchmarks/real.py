"""The third-party volumes, and their scorer, which lies in ../tools beside the folder that BIGCOUNT_DATA names."""

import functools
import os
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bigcount.evaluation.scores import Score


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
        return Score(*_scorer()["tally"](self.folder, np.array(self.diameter), nuclei[["z", "y", "x"]].to_numpy()))


@functools.cache
def real_volumes(kind: str = "nuclei") -> dict[str, RealVolume]:
    """``kind`` is "nuclei", or "hard" for organoids full of debris and dense cleared tissue."""
    folder = _data() / kind
    return {
        row.name: RealVolume(
            folder / row.name, row.source, row.grade, _scorer()["triple"](row.diameter_vox_zyx).tolist()
        )
        for row in pd.read_csv(folder / "index.csv").itertuples()
    }


def _data() -> Path:
    return Path(os.environ["BIGCOUNT_DATA"]).resolve()


@functools.cache
def _scorer() -> dict:
    return runpy.run_path(str(_data().parent / "tools/score_nuclei.py"))
