"""Match found nuclei with true ones, by one of three rules, and score the result (Han et al., equations 7 and 8).

Relations are sparse matrices with a row for each found nucleus and a column for each true one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from bigcount.errors import BigcountError
from bigcount.evaluation.labels import Labels
from bigcount.geometry import Box, Lengths, runs_along_x
from bigcount.text import show

_FIGURES = ("found", "true", "count_error", "precision", "recall", "f1")
_LEAST_REACH = 1.5  # voxels: marks are made on whole voxels, so a neighbouring one has to do
_SPECK = 0.05  # of a typical label's size
_HALF = 0.5
_MAX_PAIRS = 50_000_000
_LOOKUPS = 2**17  # voxels of balls that are looked up at once

Coordinates = NDArray[np.float64]  #: z, y and x in voxels: (n, 3) points, or three lengths
_Pairs = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # the two sides of each, and how often it occurs


@dataclass(frozen=True)
class Score:
    """The outcome of matching found nuclei with true ones."""

    matched: int  #: true positives
    extra: int  #: false positives
    missed: int  #: false negatives
    ignored_found: int = 0  #: objects that the rule leaves out of every figure
    ignored_true: int = 0

    @property
    def found(self) -> int:
        """The number of found nuclei that count."""
        return self.matched + self.extra

    @property
    def true(self) -> int:
        """The number of true nuclei that count."""
        return self.matched + self.missed

    @property
    def count_error(self) -> float | None:
        """The count's error as a fraction of the true count, which is negative where too few were found."""
        return _ratio(self.found - self.true, self.true)

    @property
    def precision(self) -> float | None:
        """The fraction of found nuclei that match a true one."""
        return _ratio(self.matched, self.found)

    @property
    def recall(self) -> float | None:
        """The fraction of true nuclei that were found."""
        return _ratio(self.matched, self.true)

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall."""
        return _ratio(2 * self.matched, self.found + self.true)

    @property
    def summary(self) -> dict[str, Any]:
        """All figures by name."""
        return {name: getattr(self, name) for name in _FIGURES} | asdict(self)


@dataclass(frozen=True)
class Pair:
    """The score of one volume, with the names of its two sources."""

    found_in: str
    truth_in: str
    diameter_voxels: Lengths | None  #: None where the score did not depend on one
    score: Score


@dataclass(frozen=True)
class Evaluation:
    """What ``evaluate`` returns: the ``rule``, and the ``pairs`` with a score each. It prints as a table."""

    rule: str
    pairs: tuple[Pair, ...]

    @property
    def overall(self) -> Score:
        """The score of all pairs' nuclei together."""
        return Score(*map(sum, zip(*(astuple(pair.score) for pair in self.pairs), strict=True)))

    @property
    def mape(self) -> float | None:
        """The mean absolute count error, as a fraction, of the pairs that have any true nuclei."""
        errors = [abs(pair.score.count_error) for pair in self.pairs if pair.score.count_error is not None]
        return fmean(errors) if errors else None

    @property
    def summary(self) -> dict[str, Any]:
        """All figures by name, as ``--json`` prints them."""
        pairs = [
            {"found_in": pair.found_in, "truth_in": pair.truth_in, "diameter_voxels": pair.diameter_voxels}
            | pair.score.summary
            for pair in self.pairs
        ]
        return {"rule": self.rule, "mape": self.mape, "overall": self.overall.summary, "pairs": pairs}

    def __str__(self) -> str:
        rows = [_row(pair.score, None) for pair in self.pairs] + [_row(self.overall, self.mape)]
        headings = ["found", "true", "matched", "extra", "missed", "precision", "recall", "F1", "error", "MAPE"]
        table = pd.DataFrame(rows, [pair.found_in for pair in self.pairs] + ["overall"], headings)
        return "\n".join(line.rstrip() for line in table.to_string().splitlines())


def _row(score: Score, mape: float | None) -> list[object]:
    shares = ["-" if share is None else f"{share:.3f}" for share in (score.precision, score.recall, score.f1)]
    errors = ["-" if score.count_error is None else f"{score.count_error:+.1%}", "" if mape is None else f"{mape:.1%}"]
    return [score.found, score.true, score.matched, score.extra, score.missed, *shares, *errors]


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def reach_of(diameter: Coordinates) -> Coordinates:
    """Return how far from a true centre a detection may lie, in voxels along z, y and x."""
    return np.maximum(diameter / 2, _LEAST_REACH)


def score_centres(
    found: Coordinates, true: Coordinates, labels: Labels | None, diameter: Coordinates, box: Box | None = None
) -> Score:
    """Score the points that lie in a true label or near its centre as matches.

    Specks, nuclei that are mostly cut off and those centred outside the counted ``box`` count neither way.
    """
    allowed, required = _near(found, true, reach_of(diameter)), np.ones(len(true), bool)
    if labels and len(true):
        allowed += inside(found, labels)
        required = labels.sizes >= np.median(labels.sizes[labels.whole]) * np.where(labels.cut, _HALF, _SPECK)
    if box:
        required &= ((true + 0.5 >= box.start) & (true + 0.5 < box.stop)).all(axis=1)
    # One matching reaches both maxima, since extending a matching never unmatches a nucleus.
    hits = _most_matches(allowed[:, required])
    excused = 0 if required.all() else _most_matches(allowed) - hits
    return _score(hits, len(found) - excused, required, len(found))


def score_overlaps(found: Coordinates | Labels, truth: Labels, diameter: Coordinates, *, mutual: bool = False) -> Score:
    """Match what covers half of a true label, after dropping small objects: section 3 of Han et al.

    A ``mutual`` match shares more than half of both labels.
    """
    least = _SPECK * truth.sizes.mean() if len(truth.sizes) else 0
    if isinstance(found, Labels):
        shared, kept = label_overlaps(found, truth), found.sizes >= least
    else:
        shared, kept = ball_overlaps(found, diameter, truth), np.ones(len(found), bool)
    sizes = truth.sizes[shared.indices]
    if mutual and isinstance(found, Labels):
        covers = shared.data > _HALF * np.maximum(sizes, found.sizes.repeat(np.diff(shared.indptr)))
    else:
        covers = shared.data >= _HALF * sizes
    allowed = sparse.csr_array((covers, shared.indices, shared.indptr), shared.shape)
    allowed.eliminate_zeros()
    required = truth.sizes >= least
    return _score(_most_matches(allowed[kept][:, required]), int(kept.sum()), required, len(kept))


def _score(hits: int, counted: int, required: NDArray[np.bool_], found: int) -> Score:
    true = int(required.sum())
    return Score(hits, counted - hits, true - hits, found - counted, len(required) - true)


def _most_matches(allowed: sparse.csr_array) -> int:
    return int((maximum_bipartite_matching(allowed) >= 0).sum())


def _near(found: Coordinates, true: Coordinates, reach: Coordinates) -> sparse.csr_array:
    """Relate the points that lie within an ellipsoid with half-axes ``reach`` of each other."""
    trees = [KDTree(points / reach, 16, compact_nodes=False, balanced_tree=False) for points in (found, true)]
    stride = len(found) // 1000 + 1
    if trees[1].query_ball_point(found[::stride] / reach, 1, return_length=True).sum() * stride > _MAX_PAIRS:
        raise BigcountError(
            f"Too many points lie within {show(reach)} voxels of each other; check --diameter and the tables' units."
        )
    pairs = trees[0].sparse_distance_matrix(trees[1], 1, output_type="ndarray")
    return sparse.csr_array((np.ones(len(pairs), bool), (pairs["i"], pairs["j"])), (len(found), len(true)))


def inside(found: Coordinates, truth: Labels) -> sparse.csr_array:
    """Relate each point to the label at its nearest voxel."""
    return ball_overlaps(np.clip(found, 0, np.subtract(truth.volume.shape, 1)), np.ones(3), truth) > 0


def ball_overlaps(found: Coordinates, diameter: Coordinates, truth: Labels) -> sparse.csr_array:
    """Count the voxels that each label shares with a ball around each point, which holds its nearest voxel."""
    # A ball needs to reach no further than across the volume.
    half = np.minimum(np.ceil((diameter - 1) / 2), truth.volume.shape).astype(int)
    order = np.argsort(found[:, 0])
    centres = np.rint(found[order]).astype(int)
    batch = max(_LOOKUPS // int((2 * half + 1).prod()), 1)

    def look_up(part: slice, z: int, keys: NDArray[Any]) -> _Pairs:
        squares, places = [], []
        for axis, (start, size) in enumerate(zip((z, 0, 0), keys.shape, strict=True)):
            voxels = centres[part, axis, None] + np.arange(-half[axis], half[axis] + 1)
            square = np.square(2 * (voxels - found[order[part], axis, None]) / diameter[axis])
            square[(voxels < start) | (voxels >= start + size)] = np.inf
            shape = (len(voxels), *(-1 if other == axis else 1 for other in range(3)))
            squares.append(square.reshape(shape))
            places.append((voxels - start).reshape(shape) * math.prod(keys.shape[axis + 1 :]))
        distances = squares[0] + squares[1] + squares[2]
        within = distances <= 1
        within[:, *half] = distances[:, *half] < np.inf
        hit = keys.take((places[0] + places[1] + places[2])[within])
        rows, hit, lengths = _runs(order[part].repeat(within.sum(axis=(1, 2, 3))), hit)
        return rows[hit != 0], truth.nuclei(hit[hit != 0]), lengths[hit != 0]

    def shared() -> Iterator[_Pairs]:
        for z, keys in truth.slabs():
            first, stop = np.searchsorted(centres[:, 0], [z - half[0], z + len(keys) + half[0]])
            for start in range(first, stop, batch):
                yield look_up(slice(start, min(start + batch, stop)), z, keys)

    return _add_up(shared(), len(found), len(truth.sizes))


def label_overlaps(found: Labels, truth: Labels) -> sparse.csr_array:
    """Count the voxels that each found label shares with each true one."""

    def shared() -> Iterator[_Pairs]:
        for (_, our_slab), (_, their_slab) in zip(found.slabs(), truth.slabs(), strict=True):
            ours, theirs, lengths = _runs(our_slab.ravel(), their_slab.ravel())
            both = (ours != 0) & (theirs != 0)
            yield found.nuclei(ours[both]), truth.nuclei(theirs[both]), lengths[both]

    return _add_up(shared(), len(found.sizes), len(truth.sizes))


def _runs(left: NDArray[Any], right: NDArray[Any]) -> _Pairs:
    """Take each run of equal pairs once, with its length."""
    starts, lengths = runs_along_x(left, right)
    return left[starts], right[starts], lengths


def _add_up(batches: Iterable[_Pairs], rows: int, columns: int) -> sparse.csr_array:
    """Add up the numbers of each (row, column), holding only one batch's repeats at a time."""
    parts = [np.empty((2, 0), np.int64)]
    for row, column, numbers in batches:
        places, inverse = np.unique(row.astype(np.int64) * columns + column, return_inverse=True)
        parts.append(np.stack([places, np.bincount(inverse, numbers).astype(np.int64)]))
    places, counts = np.hstack(parts)
    return sparse.csr_array((counts, np.divmod(places, max(columns, 1))), (rows, columns))
