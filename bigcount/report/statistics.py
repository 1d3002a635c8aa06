"""Sample and summarise the table of nuclei for the report, in two passes and bounded memory."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box, Lengths, Shape
from bigcount.io.tables import Columns
from bigcount.results.table import Parts, Points, TopRows, inside, points_of, with_random_keys

MOST_MARKS = 20_000  #: in one box
_SAMPLE, _DOUBTFUL = 4096, 12
_MOST_CELLS, _BARS = 64, 30
_SCORE_EDGES = (np.arange(0, 256, 5) + 0.5) / 255  # scores are whole 255ths


@dataclass(frozen=True, eq=False)
class SampledRows:
    """A few rows of the table."""

    sample: Columns  #: in random order
    doubtful: Columns  #: the least certain first

    @property
    def size_column(self) -> str:
        """The name of the best measure of size that the table has."""
        return "equivalent_diameter" if "equivalent_diameter" in self.sample else "core_voxels"


@dataclass(frozen=True, eq=False)
class Distributions:
    """How all nuclei are spread in space, in size and in score."""

    cells: NDArray[np.int64]  #: nuclei in each cell of a grid over the volume
    histograms: dict[str, dict[str, Any]]  #: by column: ``edges`` and ``counts``
    near: list[Points]  #: for each box, the first ``MOST_MARKS`` nuclei in it


def sample_rows(parts: Parts, *, has_scores: bool) -> SampledRows:
    """Return a random sample of the table, and its most doubtful rows."""
    sample, doubtful = TopRows(_SAMPLE), TopRows(_DOUBTFUL)
    for part, keys in with_random_keys(parts):
        sample.add(part, keys)
        # Nuclei that a face cuts score low for that reason alone, so they come last. Random keys only break ties.
        rank = part["score"] + 2 * part["touches_face"] if has_scores else part["core_voxels"]
        doubtful.add(part, rank + keys / 1e4)
    return SampledRows(sample.rows, doubtful.rows)


def distributions(
    parts: Parts, sampled: SampledRows, shape: Shape, origin: Shape, diameter: Lengths, boxes: list[Box]
) -> Distributions:
    """Bin all nuclei, and collect those in some ``boxes``. Positions are in voxels from ``origin``."""
    grid = np.clip(np.divide(shape, np.maximum(np.divide(diameter, 2), 1)), 1, _MOST_CELLS).astype(int)
    cells = np.zeros(math.prod(grid), np.int64)
    edges = {"score": _SCORE_EDGES, sampled.size_column: _edges(sampled.sample[sampled.size_column])}
    counts = {name: np.zeros(len(at) - 1, np.int64) for name, at in edges.items()}
    near = [np.empty((0, 3)) for _ in boxes]
    for part in parts():
        points = points_of(part, origin)
        places = ((points + 0.5) * (grid / shape)).astype(np.intp)
        cells += np.bincount(np.ravel_multi_index(tuple(places.T), grid, mode="clip"), minlength=len(cells))
        for name, at in edges.items():
            counts[name] += np.histogram(np.clip(part[name], at[0], at[-1]), at)[0]
        depths = np.ascontiguousarray(points[:, 0])
        for index, box in enumerate(boxes):
            slab = points[slice(*depths.searchsorted(np.subtract(box.spans[0], 0.5)))]
            near[index] = np.r_[near[index], inside(slab, box)[: MOST_MARKS - len(near[index])]]
    histograms = {name: {"edges": at.tolist(), "counts": counts[name].tolist()} for name, at in edges.items()}
    return Distributions(cells.reshape(grid), histograms, near)


def _edges(sizes: NDArray[Any]) -> NDArray[np.float64]:
    """Return a histogram's edges. Sizes come in steps, and bars of no whole number of steps would make a comb."""
    values = np.sort(sizes[np.isfinite(sizes)].astype(float))
    if not values.size:
        return np.array([0.0, 1.0])
    least, most = values[0], values[int(0.995 * len(values))]
    common = np.unique(values[: len(values) * 3 // 4 + 1])
    step = np.ptp(common) / (len(common) - 1) if len(common) > 1 else max(least / 10, 1)
    width = step * math.ceil((most - least + step) / step / min(_BARS, 2 * math.sqrt(len(values))))
    return np.asarray(least - step / 2 + width * np.arange(math.ceil((most - least + step) / width) + 1))
