"""The inputs of ``commands``. Each is made on first use and then kept. None is a volume of the speed suite."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
import zarr

import bigcount
from benchmarks.common.volumes import Tissue
from benchmarks.registration.phantom import SIDE, write_phantom
from bigcount.io.output import SUMMARY, TABLES, replacing
from bigcount.io.tables import write_csv

DIAMETER = 13
_VOXELS_A_NUCLEUS = 4000


@dataclass(frozen=True)
class Samples:
    cache: Path
    name: str
    shape: tuple[int, int, int]
    points: int
    sections: int
    pairs: int  #: that synth makes
    steps: int  #: of training

    @property
    def volume(self) -> Path:
        return Tissue(self.shape, DIAMETER, fill=0.2).kept_in(self.cache)[0]

    @property
    def tiff(self) -> Path:
        return self._kept("stack.tif", lambda path: tifffile.imwrite(path, zarr.open_array(self.volume)[:]))

    @property
    def labelled(self) -> Path:
        """The results of a count with labels."""
        return self._kept("labelled", lambda out: bigcount.count(self.volume, diameter=DIAMETER, labels=True, out=out))

    @property
    def results(self) -> Path:
        """Results with ``points`` random rows, of an image that stores no chunk. Counting one would take long."""
        side = round(np.cbrt(self.points * _VOXELS_A_NUCLEUS))
        image = self._kept(
            "blank.zarr", lambda path: zarr.create_array(path, shape=[side] * 3, chunks=[64] * 3, dtype="u2")
        )

        def write(out: Path) -> None:
            out.mkdir()
            write_csv(out / TABLES["csv"], [self._columns(side, side) | {"score": np.full(self.points, 0.9)}])
            about = {"count": self.points, "input_path": str(image), "shape": [side] * 3, "box": [[0, side]] * 3}
            (out / SUMMARY).write_text(json.dumps(json.loads((self.labelled / SUMMARY).read_text()) | about))

        return self._kept("results", write)

    @property
    def marked(self) -> Path:
        """A table of the same points."""
        return self._kept("marked.csv", lambda path: shutil.copy(self.results / TABLES["csv"], path))

    @property
    def phantom(self) -> Path:
        return self._kept("phantom", lambda path: write_phantom(path, 7, sections=self.sections))

    @property
    def registered(self) -> Path:
        return self._kept("registered", lambda out: bigcount.register(self.phantom / "sections", out))

    @property
    def section_points(self) -> Path:
        return self._kept("section-points.csv", lambda path: write_csv(path, [self._columns(self.sections, SIDE)]))

    def _columns(self, planes: int, side: int) -> dict[str, np.ndarray]:
        z, y, x = np.random.default_rng(0).uniform(0, [planes - 1, side - 1, side - 1], (self.points, 3)).round(2).T
        return {"id": np.arange(self.points) + 1, "z": np.sort(z), "y": y, "x": x}

    def _kept(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.cache.absolute() / f"{self.name}-{name}"
        if not path.exists():
            with replacing(path) as partial:
                make(partial)
        return path
