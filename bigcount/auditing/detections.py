"""The positions in a count's table, which an audit goes over several times."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from bigcount.auditing.grid import Positions
from bigcount.auditing.sample import Detection
from bigcount.errors import BigcountError
from bigcount.geometry import Box, nearest_voxels
from bigcount.io.counted import Counted

_WHAT_WAS_COUNTED = ("shape", "box", "well", "scene", "timepoint", "channel", "level")
_HELD_BYTES, _ROW_BYTES, _PART_ROWS = 2**26, 24, 2**17


def read_positions(counted: Counted) -> Iterator[Positions]:
    deepest = -np.inf
    for part in counted.parts(*"zyx"):
        zyx = np.column_stack([part[axis] for axis in "zyx"]).astype("<f8", copy=False)
        if not np.isfinite(zyx).all() or (np.diff(zyx[:, 0], prepend=deepest) < 0).any():
            raise BigcountError(f"{counted.table} was sorted or edited; move it away, and run the same count again.")
        deepest = zyx[:, 0].max(initial=deepest)
        yield zyx


@dataclass(frozen=True)
class _Spool:
    file: IO[bytes]

    def __iter__(self) -> Iterator[Positions]:
        self.file.seek(0)
        while rows := self.file.read(_ROW_BYTES * _PART_ROWS):
            yield np.frombuffer(rows, "<f8").reshape(-1, 3)


@contextlib.contextmanager
def spooled(parts: Iterable[Positions], folder: Path) -> Iterator[Iterable[Positions]]:
    """Keep the parts for one pass after another, so that the table is parsed once. Many go to a file in ``folder``."""
    with tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=str(folder)) as file:
        for zyx in parts:
            file.write(zyx.tobytes())
        yield _Spool(file)


def fingerprint(counted: Counted, parts: Iterable[Positions]) -> str:
    """Name the count by its positions, so that marks outlive a repeat that only adds columns or moves the image."""
    digest = hashlib.sha256(json.dumps([counted.summary.get(key) for key in _WHAT_WAS_COUNTED]).encode())
    for zyx in parts:
        digest.update(zyx.tobytes())
    return digest.hexdigest()[:16]


def find_detections(parts: Iterable[Positions], whole: Box, boxes: Sequence[Box]) -> list[list[Detection]]:
    """Return the detections that lie in each box."""
    found: list[list[Detection]] = [[] for _ in boxes]
    depths, first_id = np.array([box.spans[0] for box in boxes]), 1
    for zyx in parts:
        voxels = nearest_voxels(zyx, whole.start, whole.stop)
        firsts, lasts = np.searchsorted(voxels[:, 0], depths.T)
        for at in np.flatnonzero(lasts > firsts).tolist():
            slab = voxels[firsts[at] : lasts[at]]
            rows = firsts[at] + np.flatnonzero(((slab >= boxes[at].start) & (slab < boxes[at].stop)).all(axis=1))
            found[at] += [Detection(first_id + row, *zyx[row].tolist()) for row in rows.tolist()]
        first_id += len(zyx)
    return found
