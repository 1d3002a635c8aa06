"""A small vocabulary for space. Axes are z, y, x, and boxes are half-open."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bigcount.errors import BigcountError

Shape = tuple[int, int, int]
Lengths = tuple[float, float, float]
PerAxis = float | Sequence[float]
Reader = Callable[["Box"], NDArray[Any]]  #: returns the (z, y, x) voxels in a box


def as_shape(values: Iterable[float]) -> Shape:
    """Return three numbers as a (z, y, x) tuple of Python integers, cutting off any fraction."""
    z, y, x = values
    return int(z), int(y), int(x)


def as_lengths(values: Iterable[float]) -> Lengths:
    """Return three numbers as a (z, y, x) tuple of Python floats."""
    z, y, x = values
    return float(z), float(y), float(x)


def per_axis(option: str, given: PerAxis) -> Lengths:
    """Spread one positive number over z, y and x, or take three. Anything else is an error that names ``option``."""
    try:
        values = np.broadcast_to(np.asarray(given, float), 3)
    except (TypeError, ValueError):
        values = np.zeros(3)
    if not (np.isfinite(values) & (values > 0)).all():
        raise BigcountError(f"{option} must be one positive number, or three as Z,Y,X, not {given}.")
    return as_lengths(values)


def nearest_voxels(positions: NDArray[np.floating], start: ArrayLike, stop: ArrayLike) -> NDArray[np.int64]:
    """Return the voxel in which each position counts, from ``start`` up to ``stop``. Halfway goes up.

    >>> nearest_voxels(np.array([-3, 0.5, 1.5, 9]), 0, 4).tolist()
    [0, 1, 2, 3]
    """
    return np.asarray(np.clip(np.floor(positions + 0.5), start, np.subtract(stop, 1)), np.int64)


@dataclass(frozen=True, order=True)
class Box:
    """The voxels from ``start`` up to, but without, ``stop``. Boxes sort by their first voxel."""

    start: Shape
    stop: Shape

    @classmethod
    def of(cls, shape: Iterable[int]) -> Box:
        """Make the box of a whole array of ``shape``."""
        return cls((0, 0, 0), as_shape(shape))

    @classmethod
    def spanning(cls, spans: Iterable[Iterable[int]]) -> Box:
        """Make a box from a start and a stop for each axis."""
        return cls(*map(as_shape, zip(*spans, strict=True)))

    @classmethod
    def around(cls, centre: Any, sides: Any, shape: Shape) -> Box:
        """Make a box of ``sides`` as near to a ``centre`` as a volume of ``shape`` allows."""
        start = np.clip(centre - np.floor_divide(sides, 2), 0, np.subtract(shape, sides))
        return cls(as_shape(start), as_shape(start + sides))

    @property
    def shape(self) -> Shape:
        """The number of voxels along z, y and x, which is never negative."""
        return as_shape(max(b - a, 0) for a, b in self.spans)

    @property
    def size(self) -> int:
        """The number of voxels."""
        return math.prod(self.shape)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The start and the stop along z, y and x."""
        return list(zip(self.start, self.stop, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The slices that pick this box from the whole volume."""
        return tuple(slice(a, b) for a, b in self.spans)

    def grow(self, margin: int) -> Box:
        """Move every face outward by ``margin`` voxels, or inward if that is negative."""
        return Box(as_shape(a - margin for a in self.start), as_shape(b + margin for b in self.stop))

    def shift(self, by: Iterable[int]) -> Box:
        """Move the box by (z, y, x) voxels."""
        return Box.spanning((a + step, b + step) for (a, b), step in zip(self.spans, by, strict=True))

    def scale(self, side: int) -> Box:
        """Turn a box of cells, each ``side`` voxels wide, into one of voxels."""
        return Box(as_shape(a * side for a in self.start), as_shape(b * side for b in self.stop))

    def intersect(self, other: Box) -> Box:
        """Return the voxels that both boxes hold. Its ``size`` is 0 if they do not meet."""
        return Box(as_shape(map(max, self.start, other.start)), as_shape(map(min, self.stop, other.stop)))

    def hull(self, other: Box) -> Box:
        """Return the smallest box that holds both boxes."""
        return Box(as_shape(map(min, self.start, other.start)), as_shape(map(max, self.stop, other.stop)))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Return the slices that pick this box from an array that holds ``outer``."""
        return tuple(slice(a - o, b - o) for (a, b), o in zip(self.spans, outer.start, strict=True))

    def snap(self, cell: Shape) -> Box:
        """Grow to whole cells of a grid that starts at the origin."""
        return Box(
            as_shape(a // c * c for a, c in zip(self.start, cell, strict=True)),
            as_shape(-(-b // c) * c for b, c in zip(self.stop, cell, strict=True)),
        )

    def split(self, cell: Shape) -> Iterator[Box]:
        """Cut along a grid that starts at the origin, and yield the pieces in C order."""
        starts = (range(a, b, c) for (a, b), c in zip(self.snap(cell).spans, cell, strict=True))
        for start in itertools.product(*starts):
            stop = (a + c for a, c in zip(start, cell, strict=True))
            yield Box(as_shape(start), as_shape(stop)).intersect(self)


def densities(count: int, voxels: int, spacing_um: Lengths | None) -> dict[str, float | None]:
    """Return a count with its volume and densities, under the keys that every table and summary uses."""
    volume_mm3 = voxels * math.prod(spacing_um) / 1e9 if spacing_um else None
    return {
        "count": count,
        "voxels": voxels,
        "volume_mm3": volume_mm3,
        "density_per_mm3": count / volume_mm3 if volume_mm3 else None,
        "density_per_megavoxel": count / voxels * 1e6 if voxels else None,
    }


def runs_along_x(*arrays: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the flat start and the length of each run along the last axis in which no array changes its value.

    Labels have several times fewer runs than voxels.

    >>> [each.tolist() for each in runs_along_x(np.array([[7, 7, 0], [0, 0, 0]]))]
    [[0, 2, 3], [2, 1, 3]]
    """
    begins = np.ones(arrays[0].shape, bool)
    np.not_equal(arrays[0][..., 1:], arrays[0][..., :-1], out=begins[..., 1:])
    for other in arrays[1:]:
        begins[..., 1:] |= other[..., 1:] != other[..., :-1]
    starts = np.flatnonzero(begins)
    return starts, np.diff(starts, append=begins.size)


def reader_of(voxels: Any, held: Box) -> Reader:
    """Return a reader of any box within ``held``, whose voxels are in memory."""
    return lambda box: voxels[box.within(held)]
