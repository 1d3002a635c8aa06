"""Cut the stack from the side: as the sections were given, and as the volume holds them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from scipy import ndimage

from bigcount.blockwise.run import Runner
from bigcount.io.ome_zarr import Pyramid
from bigcount.registration.alignment import Alignment
from bigcount.registration.content import Content
from bigcount.registration.section import Section, Size

_MOST_PIXELS = 1100
_PERCENTILES = (0.2, 99.8)
_NOTHING = 128


@dataclass(frozen=True)
class SideView:
    along: str  #: the axis that runs across the picture, while z runs down
    at: int  #: where it cuts the other axis, in the volume's pixels
    before: NDArray[np.uint8]  #: (z, pixels, 3)
    after: NDArray[np.uint8]


def side_views(
    runner: Runner, sections: Sequence[Section | None], alignment: Alignment, pyramid: Pyramid, content: Content
) -> list[SideView]:
    """Cut along x and along y, where a section from the middle shows the most."""
    small = (index for index, layout in enumerate(pyramid.levels) if max(layout.shape[1:]) <= _MOST_PIXELS)
    level = next(small, len(pyramid.levels) - 1)
    factor = pyramid.levels[level].factors[1]
    read = functools.partial(_read_plane, pyramid, level)
    flags = [placement.flag for placement in alignment.placements]
    middle = min(range(len(flags)), key=lambda z: (flags[z] is not None, abs(z - len(flags) // 2)))
    cuts = _busiest(read(middle).mean(axis=0))
    cut = functools.partial(_cut, read, content, factor * alignment.pixel, cuts)
    lines = {z: found for (z, _), found in runner.each(cut, enumerate(sections))}
    pairs = [np.stack([lines[z][axis] for z in range(len(sections))], axis=1) for axis in range(2)]
    least, most = np.nanpercentile(np.concatenate([pair[1] for pair in pairs], axis=1), _PERCENTILES)
    shown = [np.nan_to_num((pair - least) / (most - least or 1) * 255, nan=_NOTHING).clip(0, 255) for pair in pairs]
    return [
        SideView(along, at * factor, *np.broadcast_to(pair, (*pair.shape[:3], 3)).astype(np.uint8))
        for along, at, pair in zip("xy", cuts, shown, strict=True)
    ]


def _read_plane(pyramid: Pyramid, level: int, z: int) -> NDArray[np.float32]:
    pixels = np.asarray(zarr.open_array(pyramid.folder / str(level), mode="r")[..., z, :, :])
    with np.errstate(over="ignore"):
        finite = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    return finite.reshape(-1, *pixels.shape[-2:])


def _busiest(image: NDArray[np.float32]) -> Size:
    """Return a row and a column through the tissue, with a liking for the middle."""
    contrast, found = np.abs(image - np.median(image[[0, -1]])), []
    for profile in (contrast.mean(axis=1), contrast.mean(axis=0)):
        smooth = ndimage.gaussian_filter1d(profile, len(profile) / 20)
        found.append(int(np.argmax(smooth * np.hanning(len(profile) + 2)[1:-1] ** 0.25)))
    return found[0], found[1]


def _cut(
    read: Callable[[int], NDArray[np.float32]],
    content: Content,
    scale: float,
    cuts: Size,
    piece: tuple[int, Section | None],
) -> list[NDArray[Any]]:
    """Return a plane's row and its column, each as (before and after, pixels, colour)."""
    z, section = piece
    after = read(z)
    before = np.full_like(after, np.nan)
    if section:
        _lay_centred(section, scale, before)
    lines = [np.stack([image.take(at, axis) for image in (before, after)]) for axis, at in enumerate(cuts, 1)]
    return [(line[:, :3] if content.is_colour else line.mean(axis=1, keepdims=True)).swapaxes(1, 2) for line in lines]


def _lay_centred(section: Section, scale: float, canvas: NDArray[np.float32]) -> None:
    """Draw a section with ``scale`` of its pixels to one. It may be far larger than the canvas."""
    sides = [max(round(side / scale), 1) for side in section.shape]
    reduced = section.reduced((min(sides[0], 2 * _MOST_PIXELS), min(sides[1], 2 * _MOST_PIXELS)))[: len(canvas)]
    spans = []
    for axis, side in enumerate(sides, 1):
        shared = min(side, room := canvas.shape[axis])
        spans.append(slice((room - shared) // 2, (room + shared) // 2))
        reduced = reduced.take((np.arange(shared) + (side - shared) // 2) * reduced.shape[axis] // side, axis)
    canvas[:, *spans] = reduced
