"""Bright spots up to about a nucleus's size. They tell a calibration where to look, and the baselines their levels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bigcount.backend import is_usable
from bigcount.geometry import Box, Lengths, Shape, as_shape

#: Its voxel, its height over its surroundings, and their level. A spot ``stands_out`` from white noise, and one that
#: ``is_clear`` also from filtered noise.
SPOT = np.dtype(
    [("place", np.int64, 3), ("contrast", float), ("ground", float), ("stands_out", bool), ("is_clear", bool)]
)

_BINS_ACROSS = 4.5  # a window is binned until a nucleus is about this wide
_SMOOTHING, _WIDEST = 0.18, 2.5  # diameters
_CLEAR, _BEYOND_DOUBT = 12, 50  # σ of the noise in the smoothed image
_MOST_IN_WINDOW, _MOST_PLACES = 8, 64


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
