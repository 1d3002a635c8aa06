"""Pick a bounded number of rows from a table that comes in parts. No pick depends on where the parts were cut."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box, Shape
from bigcount.io.tables import Columns

Parts = Callable[[], Iterable[Columns]]
Points = NDArray[np.float64]  #: (n, 3): z, y and x in the counted box


def points_of(rows: Columns, origin: Shape) -> Points:
    return np.stack([rows[axis] - start for axis, start in zip("zyx", origin, strict=True)], axis=1, dtype=float)


def inside(points: Points, box: Box) -> Points:
    for axis, (start, stop) in enumerate(box.spans):
        points = points[(points[:, axis] >= start - 0.5) & (points[:, axis] < stop - 0.5)]
    return points


def with_lots(parts: Parts) -> Iterator[tuple[Columns, NDArray[np.float64]]]:
    """Yield each part with a seeded random number from 0 to 1 for each row. The lowest lots are a fair sample."""
    rng = np.random.default_rng(0)
    return ((part, rng.random(len(part["id"]))) for part in parts())


class Lowest:
    """The rows with the lowest keys so far, in order of their keys."""

    def __init__(self, most: int) -> None:
        self.rows: dict[str, NDArray[Any]] = {}
        self._keys, self._most = np.empty(0), most

    def add(self, part: Columns, keys: NDArray[np.float64]) -> None:
        new = np.flatnonzero(keys < (self._keys[-1] if len(self._keys) == self._most else np.inf))
        keys = np.r_[self._keys, keys[new]]
        order = keys.argsort()[: self._most]
        self._keys = keys[order]
        self.rows = {name: np.r_[self.rows.get(name, column[:0]), column[new]][order] for name, column in part.items()}
