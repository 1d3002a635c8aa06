"""The table of nuclei, which is held at 17 bytes a row and expanded part by part; and samples of its rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box, Lengths, Shape, densities
from bigcount.io.tables import Columns

ROW = np.dtype([("z", np.uint32), ("y", np.uint32), ("x", np.uint32), ("peak", np.uint8), ("size", np.float32)])
_NAMED_ROW = np.dtype([*ROW.descr, ("name", np.int64)])
_PER_VOXEL = 100  # positions are in hundredths
LONGEST_SIDE = 2**32 // _PER_VOXEL
_PART_ROWS = 2**18
_TOUCHING = 0.6  # diameters from a face: the radius of a nucleus a little larger than the typical one

Parts = Callable[[], Iterable[Columns]]
Points = NDArray[np.float64]  #: (n, 3): z, y and x in the counted box


@dataclass(frozen=True, eq=False)
class Table:
    """One row for each nucleus, with ids from 1 in order of z, y and x."""

    batches: list[NDArray[np.void]]  #: of ``ROW``, each sorted by z
    shape: Shape
    spacing_um: Lengths | None
    diameter_voxels: Lengths | None
    origin: Shape = (0, 0, 0)  #: of the counted box, in its file
    extras: tuple[Callable[[slice], Columns], ...] = ()  #: each gives more columns for some rows

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    def parts(self, rows: int = _PART_ROWS) -> Iterator[Columns]:
        """Yield the columns in order of position, about ``rows`` at a time, and at least once."""
        done = 0
        for part in self._sorted(rows):
            span = slice(done, done := done + len(part))
            columns = self._columns(part, span.start + 1)
            for extra in self.extras:
                columns |= extra(span)
            yield columns

    def with_columns(self, columns: Callable[[slice], Columns]) -> Table:
        """Return the table with more columns, which a function gives by name for any run of rows."""
        return replace(self, extras=(*self.extras, columns))

    def names(self) -> Iterator[NDArray[np.int64]]:
        """Yield the cores' provisional ids in the order of ``parts``."""
        return (part["name"] for part in self._sorted(_PART_ROWS) if len(part))

    def unbiased(self) -> dict[str, Any] | None:
        """Count the centres inside a guard zone of one diameter, as an optical disector does. No face cuts those."""
        if not self.diameter_voxels:
            return None
        guards = map(math.ceil, self.diameter_voxels)
        inner = Box.spanning((guard, size - guard) for guard, size in zip(guards, self.shape, strict=True))
        if not inner.size:
            return None
        edges = np.multiply(inner.spans, _PER_VOXEL) - _PER_VOXEL // 2
        within = (
            [(low <= batch[axis]) & (batch[axis] < high) for axis, (low, high) in zip("zyx", edges, strict=True)]
            for batch in self.batches
        )
        return densities(sum(int((z & y & x).sum()) for z, y, x in within), inner.size, self.spacing_um)

    def drop_repeats(self, reach: Lengths) -> None:
        """Drop the smaller of any two cores whose centres lie within an ellipsoid of ``reach`` voxels of each other."""
        edges, hundredths = np.r_[0, self._cuts(_PART_ROWS).astype(np.int64), 2**32], np.multiply(reach, _PER_VOXEL)
        ranges = np.c_[edges[:-1], edges[1:] + math.ceil(hundredths[0])]
        spans = [np.asarray(np.searchsorted(batch["z"], ranges)) for batch in self.batches]
        firsts = np.cumsum([0, *map(len, self.batches)])
        keep = np.ones(firsts[-1], bool)
        for index in range(len(ranges) if self.batches else 0):
            rows = np.concatenate([batch[slice(*at[index])] for batch, at in zip(self.batches, spans, strict=True)])
            numbers = np.concatenate([np.arange(*at[index]) + first for at, first in zip(spans, firsts, strict=False)])
            keep[numbers[_repeats(rows, hundredths)]] = False
        for index, batch in enumerate(self.batches):  # one at a time, so that the table is never held twice
            self.batches[index] = batch[keep[firsts[index] : firsts[index + 1]]]

    def _cuts(self, rows: int) -> NDArray[np.uint32]:
        """Return values of z that part the table into ranges of about so many rows."""
        step = max(rows // 256, 1)
        sample = np.sort(np.concatenate([np.empty(0, np.uint32), *(batch["z"][::step] for batch in self.batches)]))
        return np.unique(sample[rows // step :: rows // step])

    def _sorted(self, rows: int) -> Iterator[NDArray[np.void]]:
        # Parts are ranges of z, so each is sorted alone and the time grows in proportion to the rows.
        cuts = self._cuts(rows)
        bounds = [np.r_[0, np.searchsorted(batch["z"], cuts), len(batch)] for batch in self.batches]
        for start, stop in itertools.pairwise(range(len(cuts) + 2)):
            pieces = [batch[at[start] : at[stop]] for batch, at in zip(self.batches, bounds, strict=True)]
            part = np.frombuffer(b"".join(piece.data for piece in pieces), pieces[0].dtype if pieces else ROW)
            yield _in_order(part)

    def _columns(self, rows: NDArray[np.void], first: int) -> Columns:
        columns: dict[str, NDArray[Any]] = {"id": np.arange(first, first + len(rows))}
        touches = np.zeros(len(rows), bool)
        for axis, size, origin, across in zip(
            "zyx", self.shape, self.origin, self.diameter_voxels or (0, 0, 0), strict=True
        ):
            along = rows[axis] / _PER_VOXEL
            touches |= np.minimum(along, size - 1 - along) <= _TOUCHING * across
            columns[axis] = (along + origin).round(2)
        for axis, step in zip("zyx", self.spacing_um or (), strict=False):
            columns[f"{axis}_um"] = (columns[axis] * step).round(4)
        return columns | {
            "score": (rows["peak"] / 255).round(3),
            "core_voxels": rows["size"].astype(float).round(1),
            "touches_face": touches,
        }


def make_rows(
    centres: NDArray[np.floating], peaks: NDArray[np.uint8], sizes: NDArray[Any], names: NDArray[np.int64] | None
) -> NDArray[np.void]:
    """Return a batch for a ``Table``, from (n, 3) centres and n sizes in input voxels, and n peaks from 0 to 255."""
    rows = np.empty(len(peaks), ROW if names is None else _NAMED_ROW)
    rows["z"], rows["y"], rows["x"] = np.rint(centres * _PER_VOXEL).T
    rows["peak"], rows["size"] = peaks, sizes
    if names is not None:
        rows["name"] = names
    return rows.take(rows["z"].argsort())


def _repeats(rows: NDArray[np.void], reach: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the lesser row of each pair within ``reach``. Which that is does not depend on the order of the rows."""
    from scipy.spatial import KDTree  # which exports need not wait for

    tree = KDTree(np.column_stack([rows[axis] for axis in "zyx"]) / reach, compact_nodes=False, balanced_tree=False)
    pairs = tree.query_pairs(1, output_type="ndarray")
    order = np.lexsort([rows[name][pairs] for name in ("x", "y", "z", "peak", "size")])
    return np.asarray(pairs[np.arange(len(pairs)), order[:, 0]])


def _in_order(rows: NDArray[np.void]) -> NDArray[np.void]:
    """Sort by z, y, x, peak and size. Few rows share z and y, and only those need the slower sort by all keys."""
    rows = rows.take(_pair(rows, "z", "y").argsort())
    same = np.diff(_pair(rows, "z", "y")) == 0
    tied = np.flatnonzero(np.r_[same, False] | np.r_[False, same])
    ties = rows[tied]
    rows[tied] = ties[np.lexsort((ties["size"], _pair(ties, "x", "peak"), _pair(ties, "z", "y")))]
    return rows


def _pair(rows: NDArray[np.void], major: str, minor: str) -> NDArray[np.uint64]:
    return np.asarray(rows[major].astype(np.uint64) << 32 | rows[minor])


def points_of(rows: Columns, origin: Shape) -> Points:
    """Return the (n, 3) centres of some rows, in voxels from ``origin``."""
    return np.stack([rows[axis] - start for axis, start in zip("zyx", origin, strict=True)], axis=1, dtype=float)


def inside(points: Points, box: Box) -> Points:
    """Return those of (n, 3) points that lie in the voxels of a box."""
    for axis, (start, stop) in enumerate(box.spans):
        points = points[(points[:, axis] >= start - 0.5) & (points[:, axis] < stop - 0.5)]
    return points


def with_random_keys(parts: Parts) -> Iterator[tuple[Columns, NDArray[np.float64]]]:
    """Yield each part with a seeded random number from 0 to 1 for each row. The lowest are a fair sample."""
    rng = np.random.default_rng(0)
    return ((part, rng.random(len(part["id"]))) for part in parts())


class TopRows:
    """The rows with the lowest keys so far, in order of their keys."""

    def __init__(self, most: int) -> None:
        self.rows: dict[str, NDArray[Any]] = {}
        self._keys, self._most = np.empty(0), most

    def add(self, part: Columns, keys: NDArray[np.float64]) -> None:
        """Offer more rows, with a key for each."""
        new = np.flatnonzero(keys < (self._keys[-1] if len(self._keys) == self._most else np.inf))
        keys = np.r_[self._keys, keys[new]]
        order = keys.argsort()[: self._most]
        self._keys = keys[order]
        self.rows = {name: np.r_[self.rows.get(name, column[:0]), column[new]][order] for name, column in part.items()}
