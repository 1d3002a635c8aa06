"""What one window says of background, noise and nuclei, and the intensity scale that many windows give."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bigcount.backend import is_usable
from bigcount.counting.blobs import NO_BLOBS, Blobs, find_blobs, weighted_quantile
from bigcount.counting.intensity import Intensity
from bigcount.geometry import Lengths, Shape

_BINS_ACROSS = 4.5  # a window is binned until a nucleus is about this wide
_SIGNIFICANT = 10  # the least contrast of a blob, in σ of the noise averaged over one nucleus
_NOISE_LEVELS, _UNKNOWN_BELOW = 8, 200  # the second in the same unit
_NOISE_FLOOR = 80  # the least height of the scale, in the same unit


@dataclass(frozen=True)
class Reading:
    voxels: int
    dark: float  #: the level of the darkest places
    bright: float  #: and of the brightest
    noise: float  #: σ of the noise, averaged over one nucleus
    blobs: Blobs


@dataclass(frozen=True)
class Window:
    """Two readings, because only the whole sample can tell what zeros mean.

    They are background where a camera or a script clipped it, and missing data in the margins left by
    stitching or masking. Only in the second case do the other voxels fill areas much wider than a nucleus.
    """

    with_zeros: Reading
    without_zeros: Reading
    in_wide_areas: int  #: voxels


def examine(voxels: NDArray[Any], diameter: Lengths, start: Shape = (0, 0, 0)) -> Window | None:
    """Read the window that begins at ``start``, or return None if it is all one value."""
    usable = is_usable(voxels) if voxels.dtype.kind == "f" else np.broadcast_to(True, voxels.shape)
    if not usable.any() or _is_constant(voxels if usable.all() else voxels[usable]):
        return None
    nonzero = voxels != 0
    with_zeros = _read(voxels, usable, diameter, start)
    if nonzero.all():
        return Window(with_zeros, with_zeros, with_zeros.voxels)
    area = [1, *(min(max(round(2.5 * d), 8), size) for d, size in zip(diameter[1:], voxels.shape[1:], strict=True))]
    wide = int((_bin(nonzero, area) == math.prod(area)).sum()) * math.prod(area)
    return Window(with_zeros, _read(voxels, usable & nonzero, diameter, start), wide)


def blobs_in(windows: list[Window]) -> Blobs:
    return Blobs.join(reading.blobs for reading in _readings(windows))


def noise_in(windows: list[Window]) -> float:
    """Return σ of the noise, averaged over one nucleus."""
    readings = _readings(windows)
    return weighted_quantile([reading.noise for reading in readings], 0.75, [reading.voxels for reading in readings])


def background_noise(windows: list[Window]) -> list[list[float]]:
    """Return rising levels of background, and the least that the same σ is at each, to be interpolated.

    Only windows without nuclei can tell, since detail passes for noise. A window's noise may all come from its
    brightest part, and below the darkest such part nothing is known.
    """
    quiet = sorted((r.bright, r.noise) for r in _readings(windows) if r.voxels and not r.blobs.raised())
    if not quiet:
        return [[0.0], [0.0]]
    groups = np.array_split(np.array(quiet), min(len(quiet), _NOISE_LEVELS))
    levels = [group[:, 0].mean() for group in groups]
    noises = np.minimum.accumulate([np.quantile(group[:, 1], 0.1) for group in groups][::-1])[::-1]
    return [
        [quiet[0][0] - _UNKNOWN_BELOW * float(noises[0]), quiet[0][0], *map(float, levels)],
        [0.0, *noises[[0, *range(len(noises))]].tolist()],
    ]


def estimate_intensity(windows: list[Window]) -> Intensity | None:
    """Return the scale, or None if nothing stands out from the noise."""
    blobs = blobs_in(windows)
    if not blobs:
        return None
    readings = [reading for reading in _readings(windows) if reading.voxels]
    voxels = [reading.voxels for reading in readings]
    dark = weighted_quantile([reading.dark for reading in readings], 0.2, voxels)
    # Places far darker than the surroundings of any nucleus are margins or medium, and would waste the range.
    rise = max(blobs.typical(blobs.heights - blobs.floors), 2 * blobs.typical(blobs.contrasts))
    background = max(dark, float(np.quantile(blobs.floors, 0.01)) - 2 * rise)
    height = max(
        blobs.typical(blobs.heights) - background, blobs.typical(blobs.contrasts), _NOISE_FLOOR * noise_in(windows)
    )
    return Intensity(background, background + height)


def intensity_of(voxels: NDArray[Any], diameter: Lengths) -> Intensity | None:
    """Return the scale of an array that is small enough to be one window."""
    window = examine(voxels, diameter)
    return estimate_intensity([window] if window else [])


def _is_constant(values: NDArray[Any]) -> bool:
    return bool(values.min() == values.max())


def _readings(windows: list[Window]) -> list[Reading]:
    wide = sum(window.in_wide_areas for window in windows)
    zeros_are_missing = wide > 0.1 * sum(window.without_zeros.voxels for window in windows)
    return [window.without_zeros if zeros_are_missing else window.with_zeros for window in windows]


def _read(voxels: NDArray[Any], usable: NDArray[np.bool_], diameter: Lengths, start: Shape) -> Reading:
    bins = [min(max(round(d / _BINS_ACROSS), 1), size) for d, size in zip(diameter, voxels.shape, strict=True)]
    across = np.divide(diameter, bins)
    is_whole = usable.all()
    sums = _bin(voxels if is_whole else np.where(usable, voxels, 0), bins)
    counts = np.full(sums.shape, float(math.prod(bins))) if is_whole else _bin(usable, bins)
    present = counts > math.prod(bins) / 2
    if not present.any():
        return Reading(0, 0, 0, 0, NO_BLOBS)

    def smooth(sigma: float) -> NDArray[np.float64]:
        sigmas = tuple(sigma * across)
        weight = _blur_constant(math.prod(bins), sums.shape, sigmas) if is_whole else _blur(counts, sigmas)
        return np.asarray(_blur(sums, sigmas) / np.maximum(weight, 1e-12))

    image = np.where(present, sums / np.maximum(counts, 1), np.nan)
    level = smooth(0.18)
    contrast = np.where(present, level - smooth(0.5), 0)
    inner = ndimage.minimum_filter(present, [5 if size > 8 else 1 for size in present.shape], mode="constant")
    noise = max(
        _white_noise(image) / math.sqrt(0.52 * across.prod()),
        _smoothed_noise(contrast[inner], (image - level)[inner]),
    )
    # The second term is the resolution of float32, in which the model sees the image.
    least = _SIGNIFICANT * noise + 1e-6 * abs(level)
    blobs = find_blobs(np.where(present, level, np.nan), contrast, least, across)
    dark, bright = np.quantile(level[present], (0.05, 0.95)).tolist()
    return Reading(int(counts.sum()), dark, bright, noise, replace(blobs, places=blobs.places * bins + start))


def _blur(values: NDArray[np.float64], sigmas: tuple[float, ...]) -> NDArray[np.float64]:
    return np.asarray(ndimage.gaussian_filter(values, sigmas, mode="constant", truncate=3))


@functools.lru_cache(4)
def _blur_constant(value: float, shape: tuple[int, ...], sigmas: tuple[float, ...]) -> NDArray[np.float64]:
    """Most windows of a survey have one shape and lack no voxel."""
    return _blur(np.full(shape, float(value)), sigmas)


def _white_noise(image: NDArray[np.float64]) -> float:
    """Estimate σ from second differences along all axes at once, in which nuclei leave almost no trace."""
    for axis, size in enumerate(image.shape):
        if size > 2:
            image = np.diff(image, 2, axis) / math.sqrt(6)
    squares = image[np.isfinite(image)] ** 2
    # A mean, because the median of sparse photon counts is 0; capped, because of hot pixels.
    return math.sqrt(np.minimum(squares, np.quantile(squares, 0.98)).mean()) if squares.size else 0.0


def _smoothed_noise(contrast: NDArray[np.float64], detail: NDArray[np.float64]) -> float:
    """Estimate the noise of a window that holds nothing else, where a filter has hidden it from ``_white_noise``.

    Such noise is Gaussian at the scale of a nucleus, and stronger at finer scales. Nuclei, however dense,
    are not both. Return 0 for any other window.
    """
    if contrast.size < 500 or not 0 < 1.2 * contrast.std() < detail.std():
        return 0.0
    scores = (contrast - contrast.mean()) / contrast.std()
    squares = scores * scores
    gaussian = abs((squares * scores).mean()) < 0.2 and abs((squares * squares).mean() - 3) < 0.35
    return float(contrast.std()) / 1.3 if gaussian else 0.0  # for white noise, the two estimates then agree


def _bin(voxels: NDArray[Any], bins: list[int]) -> NDArray[np.float64]:
    """Sum whole bins."""
    for axis, width in enumerate(bins):
        whole = voxels.shape[axis] // width * width
        parts = [voxels[(slice(None),) * axis + (slice(first, whole, width),)] for first in range(width)]
        voxels = sum(parts[1:], parts[0].astype(np.float64, order="C"))
    return voxels
