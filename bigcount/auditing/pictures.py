"""Read small pictures of a volume."""

import math

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.volume import Volume

Picture = NDArray[np.float32]
_PIECE_VOXELS = 2**24


def read_picture(volume: Volume, box: Box, steps: Shape) -> Picture:
    """Return the means over cells of ``steps`` from the box's start. The last cells may be smaller."""
    planes = steps[0] * max(_PIECE_VOXELS // (steps[0] * math.prod(box.shape[1:])), 1)
    pieces = []
    for top in range(box.start[0], box.stop[0], planes):
        piece = np.asarray(volume.voxels[slice(top, min(top + planes, box.stop[0])), *box.slices[1:]], np.float32)
        if not (known := np.isfinite(piece)).all():
            piece = np.where(known, piece, piece[known].min() if known.any() else 0)
        for axis, step in enumerate(steps):
            if step > 1:
                starts = np.arange(0, size := piece.shape[axis], step)
                sums = np.add.reduceat(piece.swapaxes(axis, 2), starts, axis=2)
                piece = (sums / np.diff(starts, append=size)).astype(np.float32).swapaxes(axis, 2)
        pieces.append(piece)
    return np.concatenate(pieces)


def brightness(volume: Volume, box: Box, diameter: Lengths) -> float:
    """The brightest spot of half a nucleus's width. It only ranks boxes, so a poor guess cannot bias the total."""
    return float(read_picture(volume, box, as_shape(max(across / 2, 1) for across in diameter)).max())
