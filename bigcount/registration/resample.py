"""Resample a rectangle of the volume's plane from its section."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Box
from bigcount.registration.section import Read, Size
from bigcount.registration.spline import Floats
from bigcount.registration.transform import Transform

_TILE = (1, 256, 256)  # its coordinates stay in the cache
_PATCHES_A_SIDE, _PATCH_SIDE = 5, 16


def background(read: Read, shape: Size) -> NDArray[Any]:
    """Return each channel's median over patches along a section's border. They are few, as it may be huge."""
    sides = [min(max(side // 32, 1), _PATCH_SIDE) for side in shape]
    ys, xs = (np.linspace(0, size - side, _PATCHES_A_SIDE, dtype=int) for size, side in zip(shape, sides, strict=True))
    corners = [(y, x) for y, x in itertools.product(ys, xs) if y in ys[[0, -1]] or x in xs[[0, -1]]]
    patches = np.concatenate([read(slice(y, y + sides[0]), slice(x, x + sides[1])) for y, x in corners], axis=1)
    finite = [np.sort(channel[np.isfinite(channel)]) for channel in patches]
    return np.array([values[len(values) // 2] if len(values) else 0 for values in finite], patches.dtype)


def resample(read: Read, shape: Size, transform: Transform, box: Box, fill: NDArray[Any] | None) -> NDArray[Any]:
    """Return (channel, y, x): linear, with ``fill`` outside the section, or without it nearest, with 0 outside."""
    _, ys, xs = (np.arange(*span, dtype=float) for span in box.spans)
    # The map does not fold, so the rectangle's outline reaches furthest.
    outline = np.hstack([transform.grid(*lines).reshape(2, -1) for lines in ((ys[[0, -1]], xs), (ys, xs[[0, -1]]))])
    start = np.clip(np.floor(outline.min(axis=1)) - 1, 0, np.subtract(shape, 2)).astype(int)
    stop = np.clip(np.ceil(outline.max(axis=1)) + 2, start + 2, shape).astype(int)
    region = np.ascontiguousarray(read(*map(slice, start.tolist(), stop.tolist())))
    warped = np.empty((len(region), len(ys), len(xs)), region.dtype)
    warped[:] = 0 if fill is None else fill[:, None, None]
    for tile in box.split(_TILE):
        _, rows, columns = tile.within(box)
        y, x = transform.grid(ys[rows], xs[columns])
        inside = (y >= -0.5) & (y < shape[0] - 0.5) & (x >= -0.5) & (x < shape[1] - 0.5)
        if inside.any():
            y, x = np.clip(y - start[0], 0, region.shape[1] - 1), np.clip(x - start[1], 0, region.shape[2] - 1)
            np.copyto(warped[:, rows, columns], (_nearest if fill is None else _linear)(region, y, x), where=inside)
    return warped


def blend(first: NDArray[Any], second: NDArray[Any], share: float) -> NDArray[Any]:
    """Go ``share`` of the way from one image to another."""
    wide = np.result_type(first, np.float32)
    with np.errstate(invalid="ignore"):
        return _rounded(_between(first.astype(wide), second.astype(wide), wide.type(share)), first.dtype)


def _nearest(region: NDArray[Any], y: Floats, x: Floats) -> NDArray[Any]:
    places = (y + 0.5).astype(np.intp) * region.shape[2] + (x + 0.5).astype(np.intp)
    return np.asarray(region.reshape(len(region), -1).take(places, axis=1))


def _linear(region: NDArray[Any], y: Floats, x: Floats) -> NDArray[Any]:
    channels, height, width = region.shape
    wide = np.result_type(region, np.float32)
    top, left = np.minimum(y.astype(np.intp), height - 2), np.minimum(x.astype(np.intp), width - 2)
    down, across, places = (y - top).astype(wide), (x - left).astype(wide), top * width + left
    values = np.empty((channels, *y.shape), region.dtype)
    with np.errstate(invalid="ignore", over="ignore"):  # what is not finite spreads to its neighbours
        for channel, pixels in enumerate(region.reshape(channels, -1)):
            a, b, c, d = (pixels[offset:].take(places).astype(wide) for offset in (0, 1, width, width + 1))
            values[channel] = _rounded(_between(_between(a, b, across), _between(c, d, across), down), region.dtype)
    return values


def _between(first: Floats, second: Floats, share: Any) -> Floats:
    """Interpolate in place, in ``second``."""
    second -= first
    second *= share
    second += first
    return second


def _rounded(values: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    return (values if dtype.kind == "f" else np.rint(values, out=values)).astype(dtype, copy=False)
