"""The rules for what is a match, and which objects count at all."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bigcount.evaluation.labels import Labels
from bigcount.evaluation.matching import Coordinates, ball_overlaps, inside, label_overlaps, most_matches, near
from bigcount.evaluation.scores import Score
from bigcount.geometry import Box

_LEAST_REACH = 1.5  # voxels: marks are made on whole voxels, so a neighbouring one has to do
_SPECK = 0.05
_HALF = 0.5


def reach_of(diameter: Coordinates) -> Coordinates:
    return np.maximum(diameter / 2, _LEAST_REACH)


def score_centres(
    found: Coordinates, true: Coordinates, labels: Labels | None, diameter: Coordinates, box: Box | None = None
) -> Score:
    """Match what lies in a true label or near its centre. Specks and nuclei mostly cut off count neither way.

    Nor do those centred outside the ``box`` that was counted.
    """
    allowed, required = near(found, true, reach_of(diameter)), np.ones(len(true), bool)
    if labels and len(true):
        allowed += inside(found, labels)
        required = labels.sizes >= np.median(labels.sizes[labels.whole]) * np.where(labels.cut, _HALF, _SPECK)
    if box:
        required &= ((true + 0.5 >= box.start) & (true + 0.5 < box.stop)).all(axis=1)
    # One matching reaches both maxima, since extending a matching never unmatches a nucleus.
    hits = most_matches(allowed[:, required])
    excused = 0 if required.all() else most_matches(allowed) - hits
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
    covers = shared.data >= _HALF * truth.sizes[shared.indices]
    if mutual and isinstance(found, Labels):
        covers = shared.data > _HALF * np.maximum(
            truth.sizes[shared.indices], found.sizes.repeat(np.diff(shared.indptr))
        )
    allowed = sparse.csr_array((covers, shared.indices, shared.indptr), shared.shape)
    allowed.eliminate_zeros()
    required = truth.sizes >= least
    return _score(most_matches(allowed[kept][:, required]), int(kept.sum()), required, len(kept))


def _score(hits: int, counted: int, required: NDArray[np.bool_], found: int) -> Score:
    true = int(required.sum())
    return Score(hits, counted - hits, true - hits, found - counted, len(required) - true)
