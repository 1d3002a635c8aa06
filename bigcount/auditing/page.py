"""Read the sampled boxes, and make the page in which they are marked."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.auditing.estimator import FEWEST_BOXES, FORMAT
from bigcount.auditing.sampling import FORMAT_VERSION, Detection, Sample
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.report.page import image_url, render_page

# Pixels across a nucleus. Large boxes get fewer, so that the page stays small.
_RESOLUTIONS = np.geomspace([6, 20, 20], [2, 5, 5], 8)
_PICTURE_PIXELS = 500_000
_LOSSLESS_PIXELS = 40_000  # JPEG would blur the tiniest nuclei, whose pictures are small anyway
_MOST_GAIN = 3  # of a dim box over a typical one. More would make noise look like nuclei.
_PIECE_VOXELS = 2**24

Picture = NDArray[np.float32]
logger = logging.getLogger("bigcount")


def with_context(boxes: list[Box], diameter: Lengths, whole: Box) -> list[Box]:
    """Add room to see all of a nucleus whose centre is at the frame, and its neighbours in the plane."""
    margins, steps = _margins(diameter), _choose_steps(boxes[0], diameter)
    grown = (Box(as_shape(box.start - margins), as_shape(box.stop + margins)) for box in boxes)
    # On one grid, each of the coarser planes lies in the frames of one layer of boxes, so none is gained or lost.
    return [box.snap(steps).intersect(whole) for box in grown]


def make_page(
    volume: Volume, sample: Sample, views: Iterable[Box], shown: Sequence[list[Detection]], about: dict[str, Any]
) -> str:
    """Return the audit's HTML. ``views`` are the boxes with their context, and ``shown`` the detections in them."""
    steps = _choose_steps(sample.boxes[0], sample.diameter)
    boxes, contrasts = [], []
    for view, box, detections, ids in zip(views, sample.boxes, shown, sample.ids, strict=True):
        picture = read_picture(volume, view, steps)
        boxes.append({"frame": box.spans, "view": view.spans, "detections": detections, "ids": ids, **_encode(picture)})
        if detections:
            cells = np.clip((np.array(detections)[:, 1:] + 0.5 - view.start) // steps, 0, np.subtract(picture.shape, 1))
            contrasts.append(picture[*cells.astype(int).T].mean() - picture.mean())
    if len(contrasts) >= 10 and np.mean(np.greater(contrasts, 0)) < 0.75:
        logger.warning(
            "The detections do not lie on bright spots of %s; check that it is the counted image.", volume.name
        )

    _limit_gain(boxes)
    data = {
        "identity": {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "run": sample.run,
            "sample": sample.name,
            "seed": sample.seed,
        },
        "diameter": sample.diameter,
        "aspect": about["spacing_um"] or [1 / across for across in sample.diameter],
        "calibrated": bool(about["spacing_um"]),
        "steps": steps,
        "fewest": min(FEWEST_BOXES, len(boxes)),
        "boxes": boxes,
    }
    return render_page("bigcount.auditing", "audit.html", data, **about)


def _limit_gain(boxes: list[dict[str, Any]]) -> None:
    typical = [box for box in boxes if box["ids"]] or boxes
    narrowest = float(np.median([box["white"] - box["black"] for box in typical])) / _MOST_GAIN
    for box in boxes:
        box["white"] = box["black"] + (max(box["white"] - box["black"], narrowest) or 1)


def _choose_steps(box: Box, diameter: Lengths) -> Shape:
    for resolution in _RESOLUTIONS:
        steps = np.maximum(diameter // resolution, 1)
        if np.prod((box.shape + 2 * _margins(diameter)) / steps) <= _PICTURE_PIXELS:
            break
    return as_shape(steps)


def _margins(diameter: Lengths) -> NDArray[np.float64]:
    return np.asarray(np.ceil(np.maximum(np.multiply(diameter, [0.75, 1.25, 1.25]), [2, 6, 6])))


def _encode(picture: Picture) -> dict[str, Any]:
    """Stack the planes into one grey image. It holds square roots, to keep dim nuclei beside bright ones."""
    least, black, white, most = np.quantile(picture.astype(float), [0, 0.02, 0.999, 1]).tolist()
    grey = np.rint(255 * np.sqrt(((picture - least) / (most - least or 1)).clip(0, 1))).astype(np.uint8)
    url = image_url(grey.reshape(math.prod(grey.shape[:2]), -1), lossy=grey.size > _LOSSLESS_PIXELS)
    return {"image": url, "shape": grey.shape, "least": least, "most": most, "black": black, "white": white}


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
    """Return a box's brightest spot of half a nucleus's width. It only ranks boxes, so it cannot bias the total."""
    return float(read_picture(volume, box, as_shape(max(across / 2, 1) for across in diameter)).max())
