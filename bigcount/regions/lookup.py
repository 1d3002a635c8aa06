"""Read a label volume once, piece by piece, for the region of each nucleus and the size of each region.

The labels are stretched over the whole image. An image voxel belongs to the label voxel that holds its centre, and a
nucleus to the image voxel that holds its own, so counts and volumes follow the same borders.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bigcount.blockwise.run import Reader, Runner
from bigcount.geometry import Box, Shape, as_shape, nearest_voxels
from bigcount.io.tables import Columns
from bigcount.io.volume import Volume
from bigcount.regions.runs import find_runs, require_few

_PIECE_VOXELS = 2**24
_COARSE_PIECE_VOXELS = 2**21  # each may hold a nucleus, and a task's list of them should stay small
_READ_WHOLE = 2**31  # of more voxels than this, only those under the counted box are read


@dataclass(frozen=True)
class Overlay:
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
class Found:
    column: NDArray[Any]  #: the id of each nucleus
    nuclei: Counter[int]
    voxels: Counter[int]  #: of the counted image, for every id that was met
    grain: NDArray[np.int64]  #: of all that was read


@dataclass(frozen=True, eq=False)
class _Waiting:
    """Those nuclei of one part of the table that lie in one piece of the labels."""

    codes: NDArray[np.uint16]  #: of the whole part, to be filled in
    rows: NDArray[Any]
    voxels: NDArray[Any]  #: in the flattened piece


@dataclass(frozen=True, eq=False)
class _Answer:
    ids: NDArray[np.uint64]
    voxels: NDArray[np.int64]  #: of each id
    owners: NDArray[Any]  #: for each voxel that was asked for, the place of its id
    grain: NDArray[np.int64]


_Question = tuple[Box, NDArray[Any]]  # a piece, and the sorted voxels in it that hold nuclei


def look_up(runner: Runner, labels: Volume, overlay: Overlay, parts: Iterable[Columns], progress: bool) -> Found:
    """``parts`` come in order of z, so only the nuclei in one layer of pieces wait at a time."""
    cell, area = _piece_shape(labels, overlay), overlay.to_read()
    waiting: dict[Box, list[_Waiting]] = defaultdict(list)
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
                    waiting[box].append(_Waiting(coded[-1], rows, within))
            asked = np.unique(np.concatenate([np.empty(0, np.uint8), *(np.unique(w.voxels) for w in waiting[piece])]))
            yield (piece, asked), [piece]

    # Until the largest id is known, a nucleus has the number of its id in order of arrival.
    codes, grain = {0: 0}, np.zeros(2, np.int64)
    voxels: Counter[int] = Counter()
    answers = runner.map(labels, functools.partial(_answer, labels.name, overlay), questions())
    with tqdm(None, "Regions", area.size, unit=" voxels", unit_scale=True, delay=2, disable=not progress) as bar:
        for (piece, asked), answer in answers:
            ids = answer.ids.tolist()
            known = np.array([codes.setdefault(each, len(codes)) for each in ids])
            require_few(labels.name, len(codes) - 1)
            voxels.update(dict(zip(ids, answer.voxels.tolist(), strict=True)))
            grain += answer.grain
            for each in waiting.pop(piece):
                each.codes[each.rows] = known[answer.owners[asked.searchsorted(each.voxels)]]
            bar.update(piece.size)
    return Found(*_decode(coded, list(codes)), voxels, grain)


def _piece_shape(labels: Volume, overlay: Overlay) -> Shape:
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


def _answer(name: str, overlay: Overlay, question: _Question, read: Reader) -> _Answer:
    box, asked = question
    runs = find_runs(name, read(box))
    z, y, x = np.unravel_index(runs.starts, box.shape)
    deep, tall, wide = (overlay.edges(axis, box) for axis in range(3))
    voxels = np.zeros(len(runs.ids), np.int64)
    np.add.at(voxels, runs.owners, np.diff(deep)[z] * np.diff(tall)[y] * (wide[x + runs.lengths] - wide[x]))
    owners = runs.owners[runs.starts.searchsorted(asked, "right") - 1]
    return _Answer(runs.ids, voxels, owners.astype(np.min_scalar_type(len(runs.ids))), runs.grain())


def _decode(coded: list[NDArray[np.uint16]], ids: list[int]) -> tuple[NDArray[Any], Counter[int]]:
    table = np.array(ids, np.min_scalar_type(max(ids)))
    column, counts, start = np.empty(sum(map(len, coded)), table.dtype), np.zeros(len(ids), np.int64), 0
    for part in coded:
        column[start : start + len(part)] = table[part]
        counts += np.bincount(part, minlength=len(ids))
        start += len(part)
    return column, Counter(dict(zip(ids, counts.tolist(), strict=True)))
