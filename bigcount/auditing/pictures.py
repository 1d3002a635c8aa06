"""Reopen the image of a count, and read small pictures of it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Shape, as_shape, show
from bigcount.io.counted import Counted
from bigcount.io.remote import is_url
from bigcount.io.sources import Selection, open_volumes
from bigcount.io.volume import Volume

Picture = NDArray[np.float32]
_PIECE_VOXELS = 2**24


def reopen(counted: Counted, source: Any, *, boxed: bool = False) -> Volume:
    """Open the whole level that was counted, so that the table's positions index it; or only its box."""
    summary = counted.summary
    if source is None:
        source = summary.get("input_path") or summary["input"]
        if not (is_url(source) or summary.get("input_path")):
            raise BigcountError(
                f"{counted.folder} does not say where its image is; give the file with --input, "
                "or the array as source= in Python."
            )
        if not (is_url(source) or Path(source).exists()):
            raise BigcountError(f"The counted image is no longer at {source}; give its new place with --input.")
    scene = "/".join(name for name in (summary["well"], summary["scene"]) if name is not None)
    times = None if summary["timepoint"] is None else [summary["timepoint"]]
    chosen = Selection(summary["channel"], [scene] if scene else None, times, None, summary["level"], summary["axes"])
    if boxed:
        return open_volumes(source, replace(chosen, box=summary["box"]))[0]
    # An array of z, y and x stands for the channel and time point that were counted.
    is_chosen = getattr(source, "ndim", None) == 3 and len(summary["axes"] or "") != 3
    volume, *others = open_volumes(source, None if is_chosen else chosen)
    if others or (list(volume.shape), volume.dtype.name) != (summary["shape"], summary["dtype"]):
        held = f"{len(others) + 1} volumes" if others else f"{show(volume.shape)} voxels of {volume.dtype.name}"
        raise BigcountError(
            f"{volume.source} holds {held}, but the count was of {show(summary['shape'])} voxels of "
            f"{summary['dtype']}; give the counted image with --input."
        )
    return volume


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
