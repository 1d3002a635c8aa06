"""Stream the positions of a count's table."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import numpy as np

from bigcount.auditing.grid import Positions, nearest_voxels
from bigcount.auditing.sample import Detection
from bigcount.errors import BigcountError
from bigcount.geometry import Box
from bigcount.io.counted import Counted

_WHAT_WAS_COUNTED = ("shape", "box", "well", "scene", "timepoint", "channel", "level")


def counted_box(counted: Counted) -> Box:
    return Box.spanning(counted.summary["box"])


def read_positions(counted: Counted) -> Iterator[Positions]:
    deepest = -np.inf
    for part in counted.parts(*"zyx"):
        zyx = np.column_stack([part[axis] for axis in "zyx"])
        if not np.isfinite(zyx).all() or (np.diff(zyx[:, 0], prepend=deepest) < 0).any():
            raise BigcountError(f"{counted.table} was sorted or edited; move it away, and run the same count again.")
        deepest = zyx[:, 0].max(initial=deepest)
        yield zyx


def fingerprint(counted: Counted) -> str:
    """Name the count by its positions, so that marks outlive a repeat that only adds columns or moves the image."""
    digest = hashlib.sha256(json.dumps([counted.summary.get(key) for key in _WHAT_WAS_COUNTED]).encode())
    for zyx in read_positions(counted):
        digest.update(zyx.astype("<f8").tobytes())
    return digest.hexdigest()[:16]


def find_detections(counted: Counted, boxes: Sequence[Box]) -> list[list[Detection]]:
    """Return the detections that lie in each box."""
    found: list[list[Detection]] = [[] for _ in boxes]
    whole, first_id = counted_box(counted), 1
    depths = np.array([box.spans[0] for box in boxes])
    for zyx in read_positions(counted):
        voxels = nearest_voxels(zyx, whole)
        firsts, lasts = np.searchsorted(voxels[:, 0], depths.T)
        for at in np.flatnonzero(lasts > firsts).tolist():
            slab = voxels[firsts[at] : lasts[at]]
            rows = firsts[at] + np.flatnonzero(((slab >= boxes[at].start) & (slab < boxes[at].stop)).all(axis=1))
            found[at] += [Detection(first_id + row, *zyx[row].tolist()) for row in rows.tolist()]
        first_id += len(zyx)
    return found
