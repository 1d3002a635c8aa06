"""Assign nuclei to the regions of an atlas, and give each region's count, volume and density.

The labels are stretched over the whole image. An image voxel belongs to the label voxel that holds its centre, and a
nucleus to the image voxel that holds its own, so counts and volumes follow the same borders.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Reader, Shape, as_shape, densities, nearest_voxels
from bigcount.io.tables import Columns
from bigcount.io.volume import Volume
from bigcount.measuring.atlas import Names, find_runs, open_atlas, read_names, require_few, require_fit, require_labels
from bigcount.text import Bar, Progress, show

_PIECE_VOXELS = 2**24
_COARSE_PIECE_VOXELS = 2**21  # each may hold a nucleus, and a task's list of them should stay small
_READ_WHOLE = 2**31  # of more voxels than this, only those under the counted box are read

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Placed:
    """The nuclei of a count, assigned to regions."""

    column: NDArray[Any]  #: the region of each row of the table, or 0
    rows: list[dict[str, Any]]  #: of ``regions.csv``, in order of id, with "unassigned" last
    summary: dict[str, Any]

    def columns(self, rows: slice) -> Columns:
        """Return the table's ``region`` column for some rows."""
        return {"region": self.column[rows]}


@dataclass(frozen=True, eq=False)
class Regions:
    """An open atlas or mask, with the names of its regions."""

    labels: Volume
    flat: bool  #: one mask stands for every plane
    names: dict[int, str]

    def check(self, volume: Volume) -> None:
        """Refuse an image whose whole field the labels do not cover."""
        if volume.path and volume.path == self.labels.path:
            raise BigcountError(f"{self.labels.name} is the image itself; give --regions a label volume or a mask.")
        require_fit(self.labels, self.flat, volume)

    def place(self, runner: Runner, volume: Volume, parts: Iterable[Columns], *, progress: Progress = False) -> Placed:
        """Assign nuclei to regions. ``parts`` have z, y and x in voxels of the whole level, and come in order of z."""
        labels, whole = self.labels, volume.levels[volume.level]
        shape = labels.shape[self.flat :]
        each = show(np.divide(whole[self.flat :], shape).tolist())
        logger.info("Regions   %s voxels, each %s of the image's%s", show(shape), each, ", in every plane" * self.flat)
        counted = Box.of(volume.shape).shift(volume.origin)
        column, nuclei, voxels = _look_up(runner, self, _Overlay(labels.shape, whole, counted), parts, progress)

        ids = sorted(set(voxels) - {0})
        if not any(voxels[region] for region in ids):
            logger.warning("%s marks no region in what was counted, so every nucleus is unassigned.", labels.name)
        if self.names and (unnamed := [region for region in ids if not self.names.get(region)]):
            logger.warning("%d of %d regions have no name, first the id %d.", len(unnamed), len(ids), unnamed[0])
        names = self.names | {0: "unassigned"}
        rows = [
            {"id": region, "name": names.get(region, "")} | densities(nuclei[region], voxels[region], volume.spacing_um)
            for region in [*ids, 0]
        ]
        summary = {
            "labels": labels.source,
            "labels_path": labels.path and str(labels.path),
            "shape": list(shape),
            "regions": len(ids),
            "assigned": len(column) - nuclei[0],
            "unassigned": nuclei[0],
        }
        return Placed(column, rows, summary)


def open_regions(labels: Any, names: Names | None = None) -> Regions:
    """Open a path, a URL or an array of ids, with a table or a mapping of their names."""
    if labels is None:
        raise BigcountError("--region-names needs the regions that it names; pass --regions too.")
    return Regions(*open_atlas(labels), {} if names is None else read_names(names))


@dataclass(frozen=True)
class _Overlay:
    """The grid of the labels, stretched over that of the image."""

    labels: Shape
    image: Shape
    counted: Box  #: in the image

    def to_labels(self, axis: int, positions: NDArray[Any]) -> NDArray[np.int64]:
        voxels = nearest_voxels(positions, *self.counted.spans[axis])
        return np.asarray((2 * voxels + 1) * self.labels[axis] // (2 * self.image[axis]))

    def edges(self, axis: int, box: Box) -> NDArray[np.int64]:
        """Return the counted image voxel at which each label voxel of a box begins, and where the last one ends."""
        own, whole = self.labels[axis], self.image[axis]
        indices = np.arange(box.start[axis], box.stop[axis] + 1, dtype=np.int64)
        return np.clip((2 * whole * indices + own - 1) // (2 * own), *self.counted.spans[axis])

    def to_read(self) -> Box:
        if math.prod(self.labels) <= _READ_WHOLE:
            return Box.of(self.labels)
        first, last = np.transpose([self.to_labels(axis, np.array([0, self.image[axis]])) for axis in range(3)])
        return Box(as_shape(first), as_shape(last + 1))


@dataclass(frozen=True, eq=False)
class _Answer:
    ids: NDArray[np.uint64]
    voxels: NDArray[np.int64]  #: of each id
    owners: NDArray[Any]  #: for each voxel that was asked for, the place of its id
    run_totals: NDArray[np.int64]


_Question = tuple[Box, NDArray[Any]]  # a piece, and the sorted voxels in it that hold nuclei


def _look_up(
    runner: Runner, regions: Regions, overlay: _Overlay, parts: Iterable[Columns], progress: Progress
) -> tuple[NDArray[Any], Counter[int], Counter[int]]:
    """Return each nucleus's region, and the nuclei and the counted voxels of every region that was met."""
    labels = regions.labels
    cell, area = _piece_shape(labels, overlay), overlay.to_read()
    # Only the nuclei in one layer of pieces wait at a time: a part's codes to fill in, their rows, and their voxels.
    waiting: dict[Box, list[tuple[NDArray[np.uint16], NDArray[Any], NDArray[Any]]]] = defaultdict(list)
    coded: list[NDArray[np.uint16]] = []

    def questions() -> Iterator[tuple[_Question, list[Box]]]:
        pending, reached = iter(parts), -1
        for piece in area.split(cell):
            while reached < piece.stop[0] and (part := next(pending, None)) is not None:
                zyx = np.stack([overlay.to_labels(axis, part[name]) for axis, name in enumerate("zyx")])
                if zyx[0].min(initial=overlay.labels[0]) < reached:
                    raise ValueError("The parts of the table are not in order of z.")
                reached = zyx[0].max(initial=reached)
                coded.append(np.zeros(zyx.shape[1], np.uint16))
                for box, rows, within in _by_piece(zyx, cell, area):
                    waiting[box].append((coded[-1], rows, within))
            asked = np.unique(np.concatenate([np.empty(0, np.uint8), *(np.unique(at) for *_, at in waiting[piece])]))
            yield (piece, asked), [piece]

    # Until the largest id is known, a nucleus has the number of its id in order of arrival.
    codes, run_totals = {0: 0}, np.zeros(2, np.int64)
    voxels: Counter[int] = Counter()
    answers = runner.map(labels, functools.partial(_answer, labels.name, overlay), questions())
    with Bar(progress, "Regions", area.size, unit=" voxels", unit_scale=True, delay=2) as bar:
        for (piece, asked), answer in answers:
            ids = answer.ids.tolist()
            known = np.array([codes.setdefault(each, len(codes)) for each in ids])
            require_few(labels.name, len(codes) - 1)
            voxels.update(dict(zip(ids, answer.voxels.tolist(), strict=True)))
            run_totals += answer.run_totals
            for part, rows, within in waiting.pop(piece):
                part[rows] = known[answer.owners[asked.searchsorted(within)]]
            bar.advance(piece.size)
    require_labels(labels.name, len(codes) - 1, run_totals // (labels.shape[0] if regions.flat else 1))
    return *_decode(coded, list(codes)), voxels


def _piece_shape(labels: Volume, overlay: _Overlay) -> Shape:
    """Return whole chunks, in as thin a layer as they allow."""
    is_coarse = 8 * math.prod(overlay.labels) < math.prod(overlay.image)
    cell = list(map(min, labels.chunks, labels.shape))
    for axis in (2, 1, 0):
        times = (_COARSE_PIECE_VOXELS if is_coarse else _PIECE_VOXELS) // math.prod(cell)
        cell[axis] = min(cell[axis] * max(times, 1), labels.shape[axis])
    return as_shape(cell)


def _by_piece(zyx: NDArray[np.int64], cell: Shape, area: Box) -> Iterator[tuple[Box, NDArray[Any], NDArray[Any]]]:
    """Yield each piece that holds some of these label voxels, with their rows and their places in it."""
    cells = zyx // np.array(cell)[:, None]
    keys = np.ravel_multi_index(tuple(cells), as_shape(np.floor_divide(area.stop, cell) + 1))
    order = keys.argsort(kind="stable").astype(np.min_scalar_type(len(keys)))
    for start, stop in itertools.pairwise(np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))):
        rows = order[start:stop].copy()
        corner = cells[:, rows[0]] * cell
        box = Box(as_shape(corner), as_shape(corner + cell)).intersect(area)
        within = np.ravel_multi_index(tuple(zyx[:, rows] - np.array(box.start)[:, None]), box.shape)
        yield box, rows, np.asarray(within, np.min_scalar_type(box.size))


def _answer(name: str, overlay: _Overlay, question: _Question, read: Reader) -> _Answer:
    box, asked = question
    runs = find_runs(name, read(box))
    z, y, x = np.unravel_index(runs.starts, box.shape)
    deep, tall, wide = (overlay.edges(axis, box) for axis in range(3))
    voxels = np.zeros(len(runs.ids), np.int64)
    np.add.at(voxels, runs.owners, np.diff(deep)[z] * np.diff(tall)[y] * (wide[x + runs.lengths] - wide[x]))
    owners = runs.owners[runs.starts.searchsorted(asked, "right") - 1]
    return _Answer(runs.ids, voxels, owners.astype(np.min_scalar_type(len(runs.ids))), runs.run_totals())


def _decode(coded: list[NDArray[np.uint16]], ids: list[int]) -> tuple[NDArray[Any], Counter[int]]:
    table = np.array(ids, np.min_scalar_type(max(ids)))
    column, counts, start = np.empty(sum(map(len, coded)), table.dtype), np.zeros(len(ids), np.int64), 0
    for part in coded:
        column[start : start + len(part)] = table[part]
        counts += np.bincount(part, minlength=len(ids))
        start += len(part)
    return column, Counter(dict(zip(ids, counts.tolist(), strict=True)))
