"""Estimate how the count moves with the threshold, from a few places.

The volume is cut into cells, which are drawn in proportion to their nuclei. The mean over the draws of a cell's count
at another threshold, over its count at the run's, then estimates that ratio for the volume (Hansen and Hurwitz). It
cannot see what a lower threshold would find in cells that now hold nothing.
"""

import functools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from bigcount.backend import Device, get_backend
from bigcount.blockwise.run import Runner
from bigcount.counting.calibration import Calibration
from bigcount.counting.methods import Method
from bigcount.geometry import Box, Reader, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.resample import Resampling
from bigcount.results.table import Parts, TopRows, inside, points_of, with_random_keys

_CELLS_PER_PLACE, _MOST_PLACES = 6, 4  # which keeps the cost a small share of the count's
_MOST_DRAWS = 64
_MOST_INPUT = 2**24  # voxels in a cell, however large the nuclei


def sensitivity(
    runner: Runner, volume: Volume, method: Method, calibration: Calibration, parts: Parts
) -> dict[str, Any] | None:
    """Return some ``thresholds`` and the count's ``ratios`` at them, or None where nothing was found.

    The dictionary also gives the size of the sample: its ``nuclei``, and the ``places`` that hold them.
    """
    side, margin = method.SAMPLED_CELL
    draws, thresholds = _draw_cells(parts, volume.origin, method.grid, side), method.nearby_thresholds(calibration)
    used = thresholds.index(method.threshold)
    blocks = {cell: method.align(cell.grow(margin)).intersect(Box.of(method.grid.model_shape)) for cell in draws}
    pieces = (((cell, block), [method.source(block)]) for cell, block in blocks.items())
    done = runner.map(volume, functools.partial(_count_at_each, method, runner.device, thresholds), pieces)
    counts = {cell: found for (cell, _), found in done}
    if not (cells := [cell for cell in draws if counts[cell][used]]):
        return None
    ratios = [np.divide(counts[cell], counts[cell][used]) for cell in cells]
    return {
        "thresholds": thresholds,
        "ratios": np.average(ratios, axis=0, weights=[draws[cell] for cell in cells]).tolist(),
        "nuclei": sum(counts[cell][used] for cell in cells),
        "places": len(cells),
    }


def _count_at_each(
    method: Method, device: Device, thresholds: list[float], piece: tuple[Box, Box], read: Reader
) -> list[int]:
    """Return the number of nuclei centred in a cell at each threshold, on a worker."""
    cell, block = piece
    swept = zip(thresholds, method.sweep(get_backend(device), block, read, thresholds), strict=True)
    # Taking one batch ends ``accept`` before it logs anything about the whole volume.
    nuclei = (next(replace(method, threshold=threshold).accept([found.cores])) for threshold, found in swept)
    return [len(inside(cores.centres, cell)) for cores in nuclei]


def _draw_cells(parts: Parts, origin: Shape, grid: Resampling, side: int) -> Counter[Box]:
    """Draw cells of the method's grid in proportion to their nuclei, and return how often each was drawn."""
    side = min(side, int(np.cbrt(_MOST_INPUT / math.prod(grid.step))))
    cells = np.rint(np.divide(grid.model_shape, max(side, 8))).clip(1)
    size = np.ceil(grid.model_shape / cells)
    sample = TopRows(_MOST_DRAWS)
    for part, keys in with_random_keys(parts):
        sample.add(part, keys)
    places = min(math.ceil(cells.prod() / _CELLS_PER_PLACE), _MOST_PLACES)
    draws: Counter[Box] = Counter()
    for start in (points_of(sample.rows, origin) + 0.5) / grid.step // size * size:
        if (cell := Box(as_shape(start), as_shape(start + size))) not in draws and len(draws) == places:
            break
        draws[cell] += 1
    return draws
