"""Estimate how the count moves with the threshold, from a few places.

The volume is cut into cells, which are drawn in proportion to their nuclei. The mean over the draws of a cell's count
at another threshold, over its count at the run's, then estimates that ratio for the volume (Hansen and Hurwitz). It
cannot see what a lower threshold would find in cells that now hold nothing.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigcount.backend import Backend, Device, get_backend
from bigcount.blockwise.run import Reader
from bigcount.counting import methods
from bigcount.counting.components import NO_BLOCK_CORES, BlockCores, Cores
from bigcount.counting.gan import Gan
from bigcount.counting.intensity import Intensity
from bigcount.counting.options import Options
from bigcount.counting.plan import Finder, Measures
from bigcount.counting.predict import level_of
from bigcount.counting.scale import Scale
from bigcount.counting.workforce import Workforce
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.networks.generator import CELL
from bigcount.report.rows import Lowest, Parts, inside, points_of, with_lots

# On a method's grid: the usual side of a cell, and a margin that holds the cores centred in it.
_CELLS = {"gan": (52, 4), "watershed": (48, 2), "objects": (96, 24)}
_CELLS_PER_PLACE, _MOST_PLACES = 6, 4  # which keeps the cost a small share of the count's
_MOST_DRAWS = 64
_MOST_INPUT = 2**24  # voxels in a cell, however large the nuclei
_SHIFTS = np.linspace(-0.2, 0.2, 9)  # of the distance map
_SHARES = np.linspace(-0.4, 0.4, 5)  # of an intensity threshold's height above the background


def sensitivity(
    force: Workforce,
    volume: Volume,
    options: Options,
    diameter_voxels: Lengths | None,
    measures: Measures,
    parts: Parts,
) -> dict[str, Any] | None:
    """Return ``thresholds`` and the count's ``ratios`` at them, or None where nothing was found.

    The sample is of ``nuclei`` in so many ``places``.
    """
    plan = methods.plan(volume.shape, options, diameter_voxels, measures)
    if not plan.finder or measures.threshold is None:
        return None
    side, margin = _CELLS[options.method]
    draws = _draw_cells(parts, volume.origin, plan.scale, side)
    thresholds = _thresholds(options.method, measures.threshold, measures.intensity)
    used = thresholds.index(measures.threshold)
    plans = (methods.plan(volume.shape, options, diameter_voxels, replace(measures, threshold=t)) for t in thresholds)
    finders = [each.finder for each in plans if each.finder]
    sweep = (
        _Learned(plan.finder, thresholds)
        if isinstance(plan.finder, Gan)
        else _Baseline(finders, options.method == "objects")
    )

    blocks = {cell: sweep.align(cell.grow(margin)).intersect(Box.of(plan.scale.model_shape)) for cell in draws}
    pieces = (((cell, block), [sweep.source(block)]) for cell, block in blocks.items())
    found = dict(force.runner.map(volume, functools.partial(_find, sweep, force.device), pieces))
    counts = {
        cell: [_count(finder, cores, cell) for finder, cores in zip(finders, found[cell, block], strict=True)]
        for cell, block in blocks.items()
    }
    if not (cells := [cell for cell in draws if counts[cell][used]]):
        return None
    ratios = [np.divide(counts[cell], counts[cell][used]) for cell in cells]
    return {
        "thresholds": thresholds,
        "ratios": np.average(ratios, axis=0, weights=[draws[cell] for cell in cells]).tolist(),
        "nuclei": sum(counts[cell][used] for cell in cells),
        "places": len(cells),
    }


@dataclass(frozen=True)
class _Learned:
    """One run of the generator serves all thresholds."""

    finder: Gan
    thresholds: list[float]

    def align(self, block: Box) -> Box:
        """The generator works on whole cells, and in floats on whole tiles."""
        return block.snap((CELL,) * 3 if self.finder.model.integer else self.finder.tile)

    def source(self, block: Box) -> Box:
        return self.finder.source(block)

    def find(self, backend: Backend, block: Box, read: Reader) -> Iterator[BlockCores]:
        drawn, shape = self.finder.predict(backend, block, read), self.finder.scale.model_shape
        return (drawn.cores(backend, level_of(t), shape) if drawn else NO_BLOCK_CORES for t in self.thresholds)


@dataclass(frozen=True)
class _Baseline:
    finders: list[Finder]  #: one for each threshold
    is_unbounded: bool  #: a core may run through the whole volume, so one that leaves the block cannot be judged

    def align(self, block: Box) -> Box:
        return block

    def source(self, block: Box) -> Box:
        return self.finders[0].source(block)

    def find(self, backend: Backend, block: Box, read: Reader) -> Iterator[BlockCores]:
        read_once = functools.cache(read)
        for finder in self.finders:
            found = finder.find(backend, block, read_once)
            yield replace(found, cores=found.cores.select(~found.on_seams())) if self.is_unbounded else found


def _draw_cells(parts: Parts, origin: Shape, scale: Scale, side: int) -> Counter[Box]:
    side = min(side, int(np.cbrt(_MOST_INPUT / math.prod(scale.step))))
    grid = np.rint(np.divide(scale.model_shape, max(side, 8))).clip(1)
    size = np.ceil(scale.model_shape / grid)
    sample = Lowest(_MOST_DRAWS)
    for part, lots in with_lots(parts):
        sample.add(part, lots)
    places = min(math.ceil(grid.prod() / _CELLS_PER_PLACE), _MOST_PLACES)
    draws: Counter[Box] = Counter()
    for start in (points_of(sample.rows, origin) + 0.5) / scale.step // size * size:
        if (cell := Box(as_shape(start), as_shape(start + size))) not in draws and len(draws) == places:
            break
        draws[cell] += 1
    return draws


def _thresholds(method: str, used: float, intensity: Intensity | None) -> list[float]:
    if method == "gan":
        return [t for t in (used + _SHIFTS.round(2)).tolist() if t == used or 0.02 < t < 0.98]
    height = abs(used - (intensity.background if intensity else 0)) or 1
    return list((used + height * _SHARES.round(2)).tolist())


def _find(sweep: _Baseline | _Learned, device: Device, piece: tuple[Box, Box], read: Reader) -> list[Cores]:
    return [found.cores for found in sweep.find(get_backend(device), piece[1], read)]


def _count(finder: Finder, cores: Cores, cell: Box) -> int:
    # Taking one batch ends ``accept`` before it logs anything about the whole volume.
    return len(inside(next(finder.accept([cores])).centres, cell))
