"""Filters on the last two axes of a tensor. Blurs are matrix products, which are quick on any device."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

#: Sums (channels, y, x) images onto a coarser grid.
Pool = Callable[[Tensor], Tensor]
_BAND = 40


def blur(images: Tensor, sigma: float, across: float | None = None) -> Tensor:
    """Take Gaussian means of the pixels that there are, so that edges do not darken. ``across`` is a σ for x alone."""
    if across := sigma if across is None else across:
        bands = _gaussian(images.shape[-1], across, images.device)
        images = torch.cat([images[..., reached] @ band.T for reached, band in bands], -1)
    if sigma:
        bands = _gaussian(images.shape[-2], sigma, images.device)
        images = torch.cat([band @ images[..., reached, :] for reached, band in bands], -2)
    return images


def blur_within(images: Tensor, weights: Tensor, sigma: float) -> Tensor:
    return blur(images * weights, sigma) / blur(weights, sigma).clamp_min(1e-6)


def slope(images: Tensor) -> Tensor:
    """Return the (..., 2, y, x) central differences, which are 0 along the edges."""
    slopes = images.new_zeros(*images.shape[:-2], 2, *images.shape[-2:])
    torch.sub(images[..., 2:, :], images[..., :-2, :], out=slopes[..., 0, 1:-1, :])
    torch.sub(images[..., 2:], images[..., :-2], out=slopes[..., 1, :, 1:-1])
    return slopes.mul_(0.5)


def dilate(images: Tensor, reach: int) -> Tensor:
    """Take the greatest value in each square. The span doubles with each step."""
    for axis in (-2, -1):
        done = 0
        while (step := min(done + 1, reach - done, images.shape[axis] - 1)) > 0:
            length, wider = images.shape[axis] - step, images.clone()
            for here, there in ((0, step), (step, 0)):
                wider.narrow(axis, here, length).clamp_min_(images.narrow(axis, there, length))
            images, done = wider, done + step
    return images


def outer(slopes: Tensor) -> Tensor:
    """Return the yy, yx and xx products of (2, y, x) vectors."""
    return torch.cat([slopes[0] * slopes, slopes[1:].square()])


@functools.lru_cache(64)
def _gaussian(length: int, sigma: float, device: torch.device) -> list[tuple[slice, Tensor]]:
    """Cut the blur's matrix into bands of rows, each with only the columns that it reaches."""
    places, reach, bands = torch.arange(length, device=device), math.ceil(4 * sigma), []
    for rows in places.tensor_split(max(length // _BAND, 1)):
        reached = slice(max(int(rows[0]) - reach, 0), int(rows[-1]) + reach + 1)
        distances = (rows[:, None] - places[reached]).abs() / sigma
        weights = torch.exp(-0.5 * distances.clamp_max(5).square()) * (distances < 4)  # tiny floats are slow
        bands.append((reached, weights / weights.sum(1, keepdim=True)))
    return bands
