"""Gather the slices, close-ups and histograms of a report, reading a bounded part of a volume of any size."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import is_usable
from bigcount.blockwise.run import Runner
from bigcount.geometry import Box, Lengths, Reader, Shape, as_lengths
from bigcount.io.ome_zarr import ContrastLimits
from bigcount.io.tables import Columns
from bigcount.io.volume import Volume
from bigcount.report.page import image_url
from bigcount.results.result import MethodInfo, Summary
from bigcount.results.table import Parts, Points, TopRows, inside, points_of, with_random_keys

_WHOLE_VOXELS, _LONGEST_SIDE = 2**24, 1024  # a larger volume is shown in crops
_CROPS, _CROP_DIAMETERS, _CROP_VOXELS = 3, 14, 2**23
_PIXELS, _MOST_SLICES = 3 * 2**20, 15  # in all slices, at up to a byte each; and across one axis
_CLOSE_UP_DIAMETERS, _CLOSE_UP_PIXELS = 3, 128
_BANDS, _PROBES_PER_BAND, _PROBE_DIAMETERS, _PROBE_VOXELS = 12, 3, (1, 6, 6), 2**20
_MOST_MEASURED = 2000
_USUAL_DIAMETER = 12.0
_BRIGHTNESS = np.dtype([(name, float) for name in ("z", "nucleus", "background")])
_PLANE_SAMPLES = 48  # along y and x
_STENCIL = np.array([(0, y, x) for y, x in itertools.product((-0.2, 0, 0.2), repeat=2)])  # diameters
_STEP_SIGMAS = 0.954  # the median step between two voxels of Gaussian noise
_TENTH_SIGMAS = 1.28  # by which noise alone puts the 10th percentile below the background
_MOST_MARKS = 20_000  # in one box
_SAMPLE, _DOUBTFUL = 4096, 12
_MOST_CELLS, _BARS = 64, 30
_SCORE_EDGES = (np.arange(0, 256, 5) + 0.5) / 255  # scores are whole 255ths


def gather_pictures(
    runner: Runner, volume: Volume, parts: Parts, summary: Summary, method: MethodInfo
) -> dict[str, Any]:
    """Return the pictures and the numbers for ``render_report``, fit for JSON. Positions are in the counted box."""
    whole = Box.of(volume.shape)
    sample_rows, doubtful_rows = _sample_rows(parts, has_scores=method.has_scores)
    diameter = _diameter(summary, sample_rows["core_voxels"])
    sample, doubtful = (points_of(rows, volume.origin) for rows in (sample_rows, doubtful_rows))
    is_small = whole.size <= _WHOLE_VOXELS and max(whole.shape) <= _LONGEST_SIDE and summary["count"] <= _MOST_MARKS
    places = [whole] if is_small else _places(sample, diameter, volume.shape)
    probes = [whole] if is_small else _probes(sample, diameter, volume)
    # A nucleus that is centred just outside a place still shows in it.
    surroundings = [place.grow(math.ceil(max(diameter) * 0.75)) for place in places]
    cells, histograms, near = _distributions(parts, sample_rows, volume, diameter, surroundings + probes)

    positions = [_positions(place, len(places)) for place in places]
    views = [_Crop(place, functools.partial(_slices, at)) for place, at in zip(places, positions, strict=True)]
    close_ups = [[_close_up(point, axis, diameter, volume.shape) for axis in (0, 1)] for point in doubtful]
    meters = [
        _Crop(box, functools.partial(_measure_brightness, box, points[:: len(points) // _MOST_MEASURED + 1], diameter))
        for box, points in zip(probes, near[len(places) :], strict=True)
    ]
    small = [*meters, *(crop for pair in close_ups for crop in pair)]
    seen = _read_crops(runner, volume, [views + small] if is_small else [*zip(views), small[::2], small[1::2]])

    window = functools.reduce(ContrastLimits.__or__, (ContrastLimits.of(seen[view][0]) for view in views))
    return {
        "diameter": list(diameter),
        # Without a spacing, the shape that makes nuclei round is the best guess at a voxel's.
        "voxel": summary["spacing_um"] or [diameter[2] / across for across in diameter],
        "places": [
            _place(view.box, at, seen[view], marks, window, diameter)
            for view, at, marks in zip(views, positions, near, strict=False)
        ],
        "gallery": [
            {name: doubtful_rows[name][row].item() for name in ("id", "z", "y", "x", "score", "core_voxels")}
            | {"tiles": _close_up_images(doubtful[row], pair, seen)}
            for row, pair in enumerate(close_ups)
        ],
        "projections": [cells.sum(axis).tolist() for axis in (0, 1)],
        "histograms": histograms,
        "brightness": _brightness(np.concatenate([np.empty(0, _BRIGHTNESS), *map(seen.__getitem__, meters)]), whole),
    }


@dataclass(frozen=True, eq=False)
class _Crop:
    box: Box
    take: Callable[[NDArray[Any]], Any]  #: reduces the box's voxels to something small


def _read_crops(runner: Runner, volume: Volume, tasks: Sequence[Sequence[_Crop]]) -> dict[_Crop, Any]:
    """Read and reduce crops, each list of them as one task."""
    pieces = ((crops, _to_read(crops)) for crops in tasks if crops)
    done = runner.map(volume, _take, pieces)
    return {crop: result for crops, results in done for crop, result in zip(crops, results, strict=True)}


def _to_read(crops: Sequence[_Crop]) -> list[Box]:
    """Return the crops' boxes, or only the first if it holds all the others."""
    first = crops[0].box
    return [first] if all(first.hull(crop.box) == first for crop in crops) else [crop.box for crop in crops]


def _take(crops: Sequence[_Crop], read: Reader) -> list[Any]:
    if len(boxes := _to_read(crops)) > 1:
        return [crop.take(read(crop.box)) for crop in crops]
    voxels = read(boxes[0])
    return [crop.take(voxels[crop.box.within(boxes[0])]) for crop in crops]


def _diameter(summary: Summary, sizes: NDArray[Any]) -> Lengths:
    """Return the diameter in voxels. Without one, the cores are whole objects, whose ``sizes`` give it."""
    if summary["diameter_voxels"]:
        return as_lengths(summary["diameter_voxels"])
    spacing = np.array(summary["spacing_um"] or (1, 1, 1))
    across = np.cbrt(6 / np.pi * np.median(sizes)) if len(sizes) else _USUAL_DIAMETER
    return as_lengths(np.clip(across * np.cbrt(spacing.prod()) / spacing, 1, _LONGEST_SIDE / 4))


def _around(point: NDArray[Any], sides: NDArray[Any], shape: Shape, most: int) -> Box:
    """Return a box near ``point`` that lies in the volume and has about ``most`` voxels or fewer."""
    while (size := np.clip(np.ceil(sides), 1, np.minimum(shape, _LONGEST_SIDE))).prod() > most:
        sides = sides * 0.9
    return Box.around(np.rint(point), size, shape)


def _places(sample: Points, diameter: Lengths, shape: Shape) -> list[Box]:
    """Choose boxes to show: around random nuclei, so that they are typical, and apart from each other."""
    crops: list[Box] = []
    for point in sample[:64] if len(sample) else [np.divide(shape, 2)]:
        crop = _around(point, np.multiply(np.maximum(diameter, (1, 4, 4)), _CROP_DIAMETERS), shape, _CROP_VOXELS)
        if len(crops) < _CROPS and all(4 * crop.intersect(other).size < crop.size for other in crops):
            crops.append(crop)
    return sorted(crops)


def _probes(sample: Points, diameter: Lengths, volume: Volume) -> list[Box]:
    """Choose boxes to measure brightness in, around random nuclei at every depth and within their chunks."""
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


def _close_up(point: NDArray[Any], axis: int, diameter: Lengths, shape: Shape) -> _Crop:
    sides = np.multiply(diameter, _CLOSE_UP_DIAMETERS) + 2
    sides[axis] = 1
    return _Crop(_around(point, sides, shape, _LONGEST_SIDE**2), _floats)


def _place(
    box: Box,
    positions: list[list[int]],
    stacks: list[NDArray[Any]],
    marks: Points,
    window: ContrastLimits,
    diameter: Lengths,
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
        "has_all_marks": len(marks) < _MOST_MARKS,
    }


def _close_up_images(point: NDArray[Any], pair: list[_Crop], seen: dict[_Crop, Any]) -> list[dict[str, Any]]:
    """Encode a close-up in its own contrast, since doubtful nuclei are often dim. ``start`` is from the detection."""
    planes = [seen[crop].squeeze(axis) for axis, crop in enumerate(pair)]
    window = ContrastLimits.of(planes[0][None]) | ContrastLimits.of(planes[1][None])
    tiles = []
    for axis, (crop, plane) in enumerate(zip(pair, planes, strict=True)):
        rows, columns = (math.ceil(side / _CLOSE_UP_PIXELS) for side in plane.shape)
        image = image_url(_grey(plane[rows // 2 :: rows, columns // 2 :: columns], window))
        start = np.delete(crop.box.start - point - 0.5, axis)
        tiles.append({"image": image, "start": start.round(2).tolist(), "shape": list(plane.shape)})
    return tiles


def _grey(values: NDArray[np.float32], window: ContrastLimits) -> NDArray[np.uint8]:
    """Map values to grey, with a gamma that lets dim nuclei show beside bright ones. NaN is black."""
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


def _slices(positions: Sequence[Sequence[int]], voxels: NDArray[Any]) -> list[NDArray[np.float32]]:
    """Return a stack of planes across each axis."""
    return [_floats(np.moveaxis(voxels, axis, 0)[list(at)]) for axis, at in enumerate(positions)]


def _measure_brightness(box: Box, points: Points, diameter: Lengths, voxels: NDArray[Any]) -> NDArray[np.void]:
    """Return a ``_BRIGHTNESS`` for each nucleus that has usable voxels."""
    at = np.rint(points[:, None] - box.start + _STENCIL * diameter).astype(np.intp).clip(0, np.subtract(box.shape, 1))
    within = _floats(voxels[*np.moveaxis(at, -1, 0)])
    planes, plane_of = np.unique(at[:, 0, 0], return_inverse=True)
    rows, columns = (math.ceil(side / _PLANE_SAMPLES) for side in box.shape[1:])
    lines = _floats(voxels[:, ::rows][planes])
    result = np.empty(len(points), _BRIGHTNESS)
    result["z"], result["nucleus"] = points[:, 0], _quantile(within, 0.5)
    noise = _noise(lines[..., :-1:columns], lines[..., 1::columns])[plane_of]
    result["background"] = _quantile(lines[..., ::columns], 0.1)[plane_of] + _TENTH_SIGMAS * noise
    return np.asarray(result[np.isfinite(result["nucleus"] + result["background"])])


def _noise(left: NDArray[np.float32], right: NDArray[np.float32]) -> NDArray[np.float32]:
    """Estimate each plane's noise from the darker half of some pairs of neighbours. In the other, edges add to it."""
    sums = left + right
    steps = np.where(sums <= _quantile(sums, 0.5)[:, None, None], abs(left - right), np.float32("nan"))
    return np.asarray(np.nan_to_num(_quantile(steps, 0.5)) / _STEP_SIGMAS, np.float32)


def _floats(voxels: NDArray[Any]) -> NDArray[np.float32]:
    """Convert to floats, with NaN for what is infinite or too large to compute with."""
    if voxels.dtype.kind == "f":
        voxels = np.where(is_usable(voxels), voxels, np.nan)
    return voxels.astype(np.float32)


def _quantile(values: NDArray[np.float32], share: float) -> NDArray[np.float32]:
    """Return a quantile of each item along the first axis. Unlike ``nanquantile``, it is fast, and silent on NaN."""
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    ordered = np.sort(np.c_[flat, np.full(len(flat), np.nan, np.float32)])  # an item may be empty
    return np.asarray(ordered[np.arange(len(values)), (share * np.isfinite(ordered).sum(axis=1)).astype(np.intp)])


def _sample_rows(parts: Parts, *, has_scores: bool) -> tuple[Columns, Columns]:
    """Return a sample of the table in random order, and its most doubtful rows with the least certain first."""
    sample, doubtful = TopRows(_SAMPLE), TopRows(_DOUBTFUL)
    for part, keys in with_random_keys(parts):
        sample.add(part, keys)
        # Nuclei that a face cuts score low for that reason alone, so they come last. Random keys only break ties.
        rank = part["score"] + 2 * part["touches_face"] if has_scores else part["core_voxels"]
        doubtful.add(part, rank + keys / 1e4)
    return sample.rows, doubtful.rows


def _distributions(
    parts: Parts, sample: Columns, volume: Volume, diameter: Lengths, boxes: list[Box]
) -> tuple[NDArray[np.int64], dict[str, dict[str, Any]], list[Points]]:
    """Return the count in each cell of a grid, histograms of score and size, and the first nuclei in each box."""
    shape, size = volume.shape, "equivalent_diameter" if "equivalent_diameter" in sample else "core_voxels"
    grid = np.clip(np.divide(shape, np.maximum(np.divide(diameter, 2), 1)), 1, _MOST_CELLS).astype(int)
    cells = np.zeros(math.prod(grid), np.int64)
    edges = {"score": _SCORE_EDGES, size: _edges(sample[size])}
    counts = {name: np.zeros(len(at) - 1, np.int64) for name, at in edges.items()}
    near = [np.empty((0, 3)) for _ in boxes]
    for part in parts():
        points = points_of(part, volume.origin)
        places = ((points + 0.5) * (grid / shape)).astype(np.intp)
        cells += np.bincount(np.ravel_multi_index(tuple(places.T), grid, mode="clip"), minlength=len(cells))
        for name, at in edges.items():
            counts[name] += np.histogram(np.clip(part[name], at[0], at[-1]), at)[0]
        depths = np.ascontiguousarray(points[:, 0])
        for index, box in enumerate(boxes):
            slab = points[slice(*depths.searchsorted(np.subtract(box.spans[0], 0.5)))]
            near[index] = np.r_[near[index], inside(slab, box)[: _MOST_MARKS - len(near[index])]]
    histograms = {name: {"edges": at.tolist(), "counts": counts[name].tolist()} for name, at in edges.items()}
    return cells.reshape(grid), histograms, near


def _edges(sizes: NDArray[Any]) -> NDArray[np.float64]:
    """Return a histogram's edges. Sizes come in steps, and bars of no whole number of steps would make a comb."""
    values = np.sort(sizes[np.isfinite(sizes)].astype(float))
    if not values.size:
        return np.array([0.0, 1.0])
    least, most = values[0], values[int(0.995 * len(values))]
    common = np.unique(values[: len(values) * 3 // 4 + 1])
    step = np.ptp(common) / (len(common) - 1) if len(common) > 1 else max(least / 10, 1)
    width = step * math.ceil((most - least + step) / step / min(_BARS, 2 * math.sqrt(len(values))))
    return np.asarray(least - step / 2 + width * np.arange(math.ceil((most - least + step) / width) + 1))
