"""Gather all that the report shows of the voxels and the table. What it reads is bounded, whatever the volume."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.blockwise.run import Runner
from bigcount.converting.display import Window
from bigcount.geometry import Box, Lengths, Shape, as_lengths, as_shape
from bigcount.io.volume import Volume
from bigcount.report import looks
from bigcount.report.looks import Look, take_looks
from bigcount.report.page import image_url
from bigcount.report.rows import Parts, Points, inside, points_of
from bigcount.report.tally import MOST_MARKS, Picks, pick, tally

_WHOLE_VOXELS, _LONGEST_SIDE = 2**24, 1024  # a larger volume is shown in crops
_CROPS, _CROP_DIAMETERS, _CROP_VOXELS = 3, 14, 2**23
_PIXELS, _MOST_SLICES = 3 * 2**20, 15  # in all slices, at up to a byte each; and across one axis
_CLOSE_UP_DIAMETERS, _CLOSE_UP_PIXELS = 3, 128
_BANDS, _PROBES_PER_BAND, _PROBE_DIAMETERS, _PROBE_VOXELS = 12, 3, (1, 6, 6), 2**20
_MOST_READINGS = 2000
_USUAL_DIAMETER = 12.0


def gather(runner: Runner, volume: Volume, parts: Parts, summary: dict[str, Any]) -> dict[str, Any]:
    """Return the pictures and the numbers for ``render_report``, fit for JSON. Positions are in the counted box."""
    whole = Box.of(volume.shape)
    picks = pick(parts, has_scores=summary["method"] != "objects")
    diameter = _diameter(summary, picks)
    sample, doubtful = (points_of(rows, volume.origin) for rows in (picks.sample, picks.doubtful))
    is_small = whole.size <= _WHOLE_VOXELS and max(whole.shape) <= _LONGEST_SIDE and summary["count"] <= MOST_MARKS
    places = [whole] if is_small else _crops(sample, diameter, volume.shape)
    probes = [whole] if is_small else _probes(sample, diameter, volume)
    # A nucleus that is centred just outside a place still shows in it.
    surroundings = [place.grow(math.ceil(max(diameter) * 0.75)) for place in places]
    table = tally(parts, picks, volume.shape, volume.origin, diameter, surroundings + probes)

    positions = [_positions(place, len(places)) for place in places]
    views = [Look(place, functools.partial(looks.slices, at)) for place, at in zip(places, positions, strict=True)]
    close_ups = [[_close_up(point, axis, diameter, volume.shape) for axis in (0, 1)] for point in doubtful]
    meters = [
        Look(box, functools.partial(looks.readings, box, points[:: len(points) // _MOST_READINGS + 1], diameter))
        for box, points in zip(probes, table.near[len(places) :], strict=True)
    ]
    small = [*meters, *(look for pair in close_ups for look in pair)]
    seen = take_looks(runner, volume, [views + small] if is_small else [*zip(views), small[::2], small[1::2]])

    window = functools.reduce(Window.__or__, (Window.of(seen[view][0]) for view in views))
    return {
        "diameter": list(diameter),
        # Without a spacing, the shape that makes nuclei round is the best guess at a voxel's.
        "voxel": summary["spacing_um"] or [diameter[2] / across for across in diameter],
        "places": [
            _place(view.box, at, seen[view], marks, window, diameter)
            for view, at, marks in zip(views, positions, table.near, strict=False)
        ],
        "gallery": [
            {name: picks.doubtful[name][row].item() for name in ("id", "z", "y", "x", "score", "core_voxels")}
            | {"tiles": _tiles(doubtful[row], pair, [seen[look] for look in pair])}
            for row, pair in enumerate(close_ups)
        ],
        "projections": [table.cells.sum(axis).tolist() for axis in (0, 1)],
        "histograms": table.histograms,
        "brightness": _brightness(np.concatenate([np.empty(0, looks.READING), *map(seen.__getitem__, meters)]), whole),
    }


def _diameter(summary: dict[str, Any], picks: Picks) -> Lengths:
    """``objects`` has none, but its cores are whole objects."""
    if summary["diameter_voxels"]:
        return as_lengths(summary["diameter_voxels"])
    sizes, spacing = picks.sample["core_voxels"], np.array(summary["spacing_um"] or (1, 1, 1))
    across = np.cbrt(6 / np.pi * np.median(sizes)) if len(sizes) else _USUAL_DIAMETER
    return as_lengths(np.clip(across * np.cbrt(spacing.prod()) / spacing, 1, _LONGEST_SIDE / 4))


def _around(point: NDArray[Any], sides: NDArray[Any], shape: Shape, most: int) -> Box:
    """Return a box near ``point`` that lies in the volume and has about ``most`` voxels or fewer."""
    while (size := np.clip(np.ceil(sides), 1, np.minimum(shape, _LONGEST_SIDE))).prod() > most:
        sides = sides * 0.9
    start = np.clip(np.rint(point) - size // 2, 0, shape - size)
    return Box(as_shape(start), as_shape(start + size))


def _crops(sample: Points, diameter: Lengths, shape: Shape) -> list[Box]:
    """Around random nuclei, so that they show what is typical, and apart from each other."""
    crops: list[Box] = []
    for point in sample[:64] if len(sample) else [np.divide(shape, 2)]:
        crop = _around(point, np.multiply(np.maximum(diameter, (1, 4, 4)), _CROP_DIAMETERS), shape, _CROP_VOXELS)
        if len(crops) < _CROPS and all(4 * crop.intersect(other).size < crop.size for other in crops):
            crops.append(crop)
    return sorted(crops)


def _probes(sample: Points, diameter: Lengths, volume: Volume) -> list[Box]:
    """Around random nuclei at every depth. Each keeps to the chunks that its nucleus lies in."""
    bands, probes = _bands(sample[:, 0], volume.shape[0]), set()
    for band in range(_BANDS):
        for point in sample[bands == band][:_PROBES_PER_BAND]:
            own = _around(point, np.array(diameter), volume.shape, _PROBE_VOXELS)
            chunks = own.shift(volume.origin).snap(volume.chunks).shift(np.negative(volume.origin))
            wide = _around(point, np.multiply(diameter, _PROBE_DIAMETERS), volume.shape, _PROBE_VOXELS)
            probes.add(wide.intersect(chunks))
    return sorted(probes)


def _bands(z: NDArray[Any], planes: int) -> NDArray[np.intp]:
    return np.asarray((z + 0.5) * _BANDS / planes, np.intp)


def _positions(place: Box, places: int) -> list[list[int]]:
    """Spread slices evenly along each axis."""
    most = np.clip(_PIXELS // places // sum(place.size // side for side in place.shape), 1, _MOST_SLICES)
    counts = np.minimum(place.shape, most).tolist()
    return [[(2 * i + 1) * side // (2 * n) for i in range(n)] for side, n in zip(place.shape, counts, strict=True)]


def _close_up(point: NDArray[Any], axis: int, diameter: Lengths, shape: Shape) -> Look:
    sides = np.multiply(diameter, _CLOSE_UP_DIAMETERS) + 2
    sides[axis] = 1
    return Look(_around(point, sides, shape, _LONGEST_SIDE**2), functools.partial(looks.close_up, axis))


def _place(
    box: Box, positions: list[list[int]], stacks: list[NDArray[Any]], marks: Points, window: Window, diameter: Lengths
) -> dict[str, Any]:
    shown = inside(marks, box)
    planes = []
    for axis, (at, stack) in enumerate(zip(positions, stacks, strict=True)):
        crossed = abs(shown[:, axis, None] - box.start[axis] - at) <= max(diameter[axis] / 4, 0.5)
        first = np.argmax(crossed.sum(axis=0) - abs(np.linspace(-0.5, 0.5, len(at))))  # ties go to the middle
        images = [image_url(plane, lossy=True) for plane in _grey(stack, window)]
        planes.append({"positions": at, "images": images, "first": int(first)})
    return {
        "start": list(box.start),
        "shape": list(box.shape),
        "planes": planes,
        "marks": (marks - box.start).round(1).tolist(),
        "has_all_marks": len(marks) < MOST_MARKS,
    }


def _tiles(point: NDArray[Any], pair: list[Look], planes: list[NDArray[Any]]) -> list[dict[str, Any]]:
    """Each has its own contrast, since doubtful nuclei are often dim. ``start`` is measured from the detection."""
    window = Window.of(planes[0][None]) | Window.of(planes[1][None])
    tiles = []
    for axis, (look, plane) in enumerate(zip(pair, planes, strict=True)):
        rows, columns = (math.ceil(side / _CLOSE_UP_PIXELS) for side in plane.shape)
        image = image_url(_grey(plane[rows // 2 :: rows, columns // 2 :: columns], window))
        start = np.delete(look.box.start - point - 0.5, axis)
        tiles.append({"image": image, "start": start.round(2).tolist(), "shape": list(plane.shape)})
    return tiles


def _grey(values: NDArray[np.float32], window: Window) -> NDArray[np.uint8]:
    """The gamma lets dim nuclei show beside bright ones. NaN is black."""
    start, end = (window.start, window.end) if window.start < window.end else (window.least, window.most)
    if not start < end:
        return np.zeros(values.shape, np.uint8)
    levels = (np.fmin(np.fmax(values, start), end) - start) / np.float32(end - start)
    return np.asarray(255 * levels**0.75 + 0.5).astype(np.uint8)


def _brightness(readings: NDArray[np.void], whole: Box) -> dict[str, Any] | None:
    if not len(readings):
        return None
    bands = _bands(readings["z"], whole.shape[0])
    groups = [readings[bands == band] for band in np.unique(bands)]
    return {
        **{name: [float(np.median(group[name])) for group in groups] for name in ("z", "nucleus", "background")},
        "nuclei": list(map(len, groups)),
    }
