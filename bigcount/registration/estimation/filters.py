"""Linear filters on the last two axes of a tensor. They are matrix products, which are quick on any device."""

import functools

import torch
from torch import Tensor


def blur(images: Tensor, sigma: float) -> Tensor:
    """Take Gaussian means of the pixels that there are, so that the edges do not darken."""
    rows, columns = (_gaussian(length, sigma, images.device) for length in images.shape[-2:])
    return rows @ images @ columns.T if sigma else images


def blur_within(images: Tensor, weights: Tensor, sigma: float) -> Tensor:
    return blur(images * weights, sigma) / blur(weights, sigma).clamp_min(1e-6)


def slope(image: Tensor) -> Tensor:
    """Return the (2, y, x) central differences, which are 0 along the edges."""
    slopes = image.new_zeros(2, *image.shape)
    torch.sub(image[2:], image[:-2], out=slopes[0, 1:-1])
    torch.sub(image[:, 2:], image[:, :-2], out=slopes[1, :, 1:-1])
    return slopes.mul_(0.5)


def outer(slopes: Tensor) -> Tensor:
    """Return the yy, yx and xx products of (2, y, x) vectors."""
    return torch.cat([slopes[0] * slopes, slopes[1:].square()])


@functools.lru_cache(64)
def _gaussian(length: int, sigma: float, device: torch.device) -> Tensor:
    places = torch.arange(length, device=device)
    distances = (places[:, None] - places).abs() / max(sigma, 1e-3)
    weights = torch.exp(-0.5 * distances.clamp_max(5).square()) * (distances < 4)  # tiny floats are slow
    return weights / weights.sum(1, keepdim=True)
