"""Look through windows of a volume for bright spots: where to try the generator, and the baselines' levels.

The windows and their order follow from the volume's shape and the nucleus size alone, never from chunks or blocks.
"""

import functools
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from bigcount.backend import is_usable
from bigcount.blockwise.run import Runner
from bigcount.counting.calibration import Calibration
from bigcount.geometry import Box, Lengths, Reader, Shape, as_shape
from bigcount.io.volume import Volume
from bigcount.networks.model import Intensity
from bigcount.text import Bar, Progress

USUAL_DIAMETER = (8, 12, 12)  # voxels; a survey at this size also meets far smaller and larger nuclei
_SMALLEST = (3, 3, 3)  # voxels; about the least object, sought where no diameter is given and the usual finds none
_FIRST_ROUND, _LARGEST_ROUND = 32, 4096  # windows
_ENOUGH_SPOTS, _MOST_SPOTS = 64, 4096
_ENOUGH_WINDOWS = 1024  # for a sample that has met any clear spot
_HURRIED_WINDOWS = 256
_TASK_VOXELS = 2**24

Seen = TypeVar("Seen")
Inspect = Callable[[NDArray[Any], Box], Seen]  # takes a window's voxels and its place
Reads = dict[Box, list[Box]]  # a box to read, and the windows in it

#: Its voxel, its height over its surroundings, and their level. A spot ``stands_out`` from white noise, and one that
#: ``is_clear`` also from filtered noise.
SPOT = np.dtype(
    [("place", np.int64, 3), ("contrast", float), ("ground", float), ("stands_out", bool), ("is_clear", bool)]
)

_BINS_ACROSS = 4.5  # a window is binned until a nucleus is about this wide
_SMOOTHING, _WIDEST = 0.18, 2.5  # diameters
_CLEAR, _BEYOND_DOUBT = 12, 50  # σ of the noise in the smoothed image
_MOST_IN_WINDOW, _MOST_PLACES = 8, 64
_LEAST_RISE = 0.1  # of a threshold, as a share of the way from the background to the nuclei
logger = logging.getLogger("bigcount")


def survey(
    runner: Runner, volume: Volume, diameter: Lengths, advance: Callable[[int], object], *, hurry: bool = False
) -> Iterator[NDArray[np.void]]:
    """Search a volume window by window, and yield the strongest spots so far as an array of ``SPOT``.

    They are yielded once enough of them are clear, and again whenever the sample has doubled. The caller stops when it
    has found nuclei. Otherwise the whole volume is searched, except in a ``hurry``.
    """
    if volume.is_blank():
        return
    spots, seen, due = np.empty(0, SPOT), 0, 0
    for boxes in _rounds(volume.shape, diameter):
        spots = np.concatenate([spots, *look_at(runner, volume, boxes, functools.partial(find_spots, diameter))])
        spots = spots[np.argsort(-spots["contrast"], kind="stable")[:_MOST_SPOTS]]
        seen += len(boxes)
        advance(len(boxes))
        if hurry and seen >= _HURRIED_WINDOWS:
            break
        if seen >= due and spots["is_clear"].sum() >= (1 if seen >= _ENOUGH_WINDOWS else _ENOUGH_SPOTS):
            yield spots
            due = 2 * seen
    if len(spots) and due != 2 * seen:
        yield spots


def sample_windows(runner: Runner, volume: Volume, diameter: Lengths, count: int, look: Inspect[Seen]) -> list[Seen]:
    """Return what ``look`` makes of the survey's first ``count`` windows."""
    boxes = list(itertools.islice(itertools.chain.from_iterable(_rounds(volume.shape, diameter)), count))
    return look_at(runner, volume, boxes, look)


def look_at(runner: Runner, volume: Volume, boxes: list[Box], look: Inspect[Seen]) -> list[Seen]:
    """Return what ``look`` makes of each window, on the workers."""
    tasks = _tasks(boxes, volume.chunks, runner.slots)
    done = runner.map(volume, functools.partial(_look_at_all, look), tasks)
    seen = {box: value for _, windows in done for box, value in windows.items()}
    return [seen[box] for box in boxes]


def survey_bytes(shape: Shape, diameter: Lengths, itemsize: int) -> int:
    """Return the most bytes that a task of the survey holds: the largest window, a masked copy, and the masks."""
    sides, grid = _windows(shape, diameter)
    return (2 * itemsize + 3) * math.prod(np.maximum(shape - (grid - 1) * sides, np.minimum(sides, shape)).tolist())


def _windows(shape: Shape, diameter: Lengths) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a window's sides, and their number along each axis. The last ones reach to the far faces."""
    # Sides are powers of two, so that a window mostly lies within one chunk; or for large nuclei, whole chunks.
    sides = np.array(
        [64 * math.ceil(d / 16) if d > 64 else 2 ** math.ceil(math.log2(max(4 * d, 32))) for d in diameter]
    )
    return sides, np.maximum(np.rint(np.divide(shape, sides)), 1).astype(int)


def _rounds(shape: Shape, diameter: Lengths) -> Iterator[list[Box]]:
    """Yield ever more windows, until they cover the volume."""
    sides, grid = _windows(shape, diameter)
    # A stride that shares no factor with the number of windows visits each once. One that is an irrational
    # share of every axis spreads any run of them evenly.
    total = int(grid.prod())
    start = int(np.ravel_multi_index((grid * (0.8192, 0.671, 0.5497)).astype(int), tuple(grid)))
    stride = next(step for step in itertools.count(start) if math.gcd(step, total) == 1)
    done = 0
    while done < total:
        size = min(max(done, _FIRST_ROUND), _LARGEST_ROUND, total - done)
        order = [index * stride % total for index in range(done, done + size)]
        cells = np.column_stack(np.unravel_index(order, tuple(grid)))
        stops = np.where(cells == grid - 1, shape, (cells + 1) * sides)
        yield [Box(as_shape(start), as_shape(stop)) for start, stop in zip(cells * sides, stops, strict=True)]
        done += size


def _tasks(boxes: list[Box], chunks: Shape, slots: int) -> Iterator[tuple[Reads, list[Box]]]:
    """Share windows among tasks. Those in the same chunks are read together, and so decoded once."""
    groups = defaultdict(list)
    for box in boxes:
        groups[box.snap(chunks), box.snap((256, 512, 512))].append(box)
    hulls = {functools.reduce(Box.hull, group): group for group in groups.values()}
    per_task = max(min(len(hulls) // (2 * slots), _TASK_VOXELS // max(hull.size for hull in hulls)), 1)
    reads = iter(hulls.items())
    while task := dict(itertools.islice(reads, per_task)):
        yield task, list(task)


def _look_at_all(look: Inspect[Seen], reads: Reads, read: Reader) -> dict[Box, Seen]:
    windows: dict[Box, Seen] = {}
    for hull, boxes in reads.items():
        voxels = read(hull)
        windows |= {box: look(voxels[box.within(hull)], box) for box in boxes}
    return windows


def find_spots(diameter: Lengths, voxels: NDArray[Any], window: Box, *, is_inverted: bool = False) -> NDArray[np.void]:
    """Return a window's strongest peaks that are narrow in both y and x, which edges, ramps and sheets are not."""
    bins = np.clip(np.rint(np.divide(diameter, _BINS_ACROSS)), 1, voxels.shape).astype(int)
    image, across = _bin(voxels, bins) * (-1 if is_inverted else 1), diameter / bins
    present = np.isfinite(image)
    if not present.any() or np.ptp(image[present]) <= 1e-6 * abs(image[present]).max():
        return np.empty(0, SPOT)
    image[~present] = np.median(image[present])
    level, contrast = _top_hat(image, across)
    ground = level - contrast
    peaks = np.argwhere((contrast == ndimage.maximum_filter(contrast, 3)) & (contrast > 1e-6 * abs(level)))
    peaks = peaks[np.argsort(-contrast[*peaks.T], kind="stable")[:_MOST_IN_WINDOW]]

    spots = np.empty(len(peaks), SPOT)
    spots["place"] = peaks * bins + bins // 2 + window.start
    spots["contrast"], spots["ground"] = contrast[*peaks.T], ground[*peaks.T]
    averaged = np.maximum(2 * math.sqrt(math.pi) * _SMOOTHING * across, 1).prod()  # bins in the Gaussian
    sigmas = spots["contrast"] * math.sqrt(averaged) / max(_noise(image), 1e-30)
    is_mask = ((voxels == voxels.min()) | (voxels == voxels.max())).all()
    spots["stands_out"], spots["is_clear"] = is_mask | (sigmas > _CLEAR), is_mask | (sigmas > _BEYOND_DOUBT)
    if (unsure := spots["stands_out"] & ~spots["is_clear"]).any():  # filtered noise is as strong, but so are its dips
        spots["is_clear"] |= unsure & (spots["contrast"] > 2 * _top_hat(-image, across)[1].max())
    # Smoothing has lowered the peaks.
    spots["contrast"] = np.maximum(spots["contrast"], image[*peaks.T] - spots["ground"])
    return spots


def _top_hat(image: NDArray[np.float64], across: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the smoothed image, and its height over what is wider than a nucleus along y or x."""
    # A hot pixel is bright in one bin alone.
    opened = ndimage.grey_opening(image, (1, 2, 2), mode="mirror")
    level = ndimage.gaussian_filter(opened, _SMOOTHING * across, mode="mirror")
    # Along an axis that is thinner than a nucleus, nothing is narrow.
    axes = [axis for axis in (1, 2) if image.shape[axis] > across[axis]] or [1, 2]
    wider = [ndimage.grey_opening(level, math.ceil(_WIDEST * across[axis]), axes=(axis,)) for axis in axes]
    return level, level - np.max(wider, axis=0)


def spread_over(spots: NDArray[np.void]) -> list[Shape]:
    """Return the places of spots that are sorted by contrast, so that any first few hold strong and weak ones."""
    shares = (0.2 + 0.618034 * np.arange(_MOST_PLACES)) % 1
    totals = spots["contrast"].cumsum()
    return [as_shape(spots["place"][at]) for at in dict.fromkeys([0, *np.searchsorted(totals, shares * totals[-1])])]


def _noise(image: NDArray[np.float64]) -> float:
    """Estimate σ from second differences along all axes at once, in which nuclei leave almost no trace."""
    for axis, size in enumerate(image.shape):
        if size > 2:
            image = np.diff(image, 2, axis) / math.sqrt(6)
    varying = image[image != 0]  # which leaves out margins
    return float(np.sqrt(np.mean(varying**2))) if varying.size else 0.0


def _bin(voxels: NDArray[Any], bins: NDArray[np.intp]) -> NDArray[np.float64]:
    """Average over whole bins. One that holds no usable voxel is NaN."""
    if voxels.dtype.kind == "f" and not (usable := is_usable(voxels)).all():
        counts = _bin(usable, bins)
        return _bin(np.where(usable, voxels, 0), bins) / np.where(counts, counts, np.nan)
    for axis, width in enumerate(bins):
        whole = voxels.shape[axis] // width * width
        parts = [voxels[(slice(None),) * axis + (slice(first, whole, width),)] for first in range(width)]
        voxels = sum(parts[1:], parts[0].astype(np.float64, order="C"))
    return np.asarray(voxels / bins.prod())


def calibrate_baseline(
    runner: Runner,
    volume: Volume,
    given: Calibration,
    sample: Callable[[float], list[NDArray[Any]]],
    progress: Progress,
) -> Calibration:
    """Add the intensities of the survey's clear spots to what is ``given``, and a threshold unless it has one.

    ``sample`` takes the background, and returns the values for Otsu's threshold.
    """
    for diameter in [given.diameter_voxels] if given.diameter_voxels else [USUAL_DIAMETER, _SMALLEST]:
        with Bar(progress, "Sampling intensities", unit=" windows") as bar:
            spots = next(survey(runner, volume, diameter, bar.advance), None)
        if spots is not None and len(spots := spots[spots["is_clear"]]):
            break
    else:
        return replace(given, has_nuclei=False)
    ground, contrast = (weighted_quantile(spots[name], 0.5, spots["contrast"]) for name in ("ground", "contrast"))
    # The background is that of the nuclei in the darkest places. What is darker still is margin or medium.
    intensity = Intensity(float(np.quantile(spots["ground"], 0.01)), ground + contrast)
    if (threshold := given.threshold) is None:
        threshold = _default_threshold(sample(intensity.background), intensity, ground)
    return replace(given, threshold=threshold, intensity=intensity, contrast=intensity.nucleus - ground)


def otsu(values: NDArray[Any]) -> float | None:
    """Return the least value of the brighter class, or None if all values are the same.

    The classes are those with the greatest variance between them (Otsu, 1979). Every distinct value is tried,
    so neither the order of the values nor a choice of bins can move the answer.

    >>> otsu(np.array([1, 2, 2, 3, 8, 9]))
    8.0
    """
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2:
        return None
    darker = counts.cumsum()[:-1].astype(float)
    deviations = (levels.astype(float) - np.average(levels.astype(float), weights=counts)) * counts
    variance = deviations.cumsum()[:-1] ** 2 / (darker * (values.size - darker))
    return float(levels[variance.argmax() + 1])


def _default_threshold(sample: list[NDArray[Any]], intensity: Intensity, ground: float) -> float:
    """Return Otsu's threshold of ``sample``, or else half of a nucleus's height over its ``ground``.

    Otsu's method needs two classes of comparable weight. Where nuclei are rare it cuts the noise in half, and
    beside a wide margin it parts the margin from the rest.
    """
    threshold = otsu(np.concatenate([values.ravel() for values in sample]))
    least = intensity.background + _LEAST_RISE * (intensity.nucleus - intensity.background)
    if threshold is not None and threshold >= least:
        logger.info("Threshold %.6g (Otsu's)", threshold)
        return threshold
    threshold = (ground + intensity.nucleus) / 2
    logger.info("Threshold %.6g (half a nucleus's height, since Otsu's lies in the background)", threshold)
    return threshold


def weighted_quantile(values: ArrayLike, share: float, weights: ArrayLike) -> float:
    """Return the least value at or below which a ``share`` of the total weight lies."""
    return float(np.quantile(np.asarray(values), share, weights=np.asarray(weights), method="inverted_cdf"))
