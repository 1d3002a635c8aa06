"""Images as the estimation sees them: tensors at reduced sizes, sampled through transforms, and their filters.

Here, and in ``affine`` and ``deformable``, positions are (y, x) in pixels from an image's top left *corner*, so that
they scale with it. An affine is a 3 × 3 matrix that takes positions in the frame being filled to the image being
sampled. Filters act on the last two axes. Blurs are matrix products, which are quick on any device.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.sections import Section
from bigcount.registration.transforms import Floats, scale_of

_NOISE_SIGMA, _MEAN_SIGMA, _VARIANCE_SIGMA = 0.7, 3.0, 7.0  # in a level's pixels
_SMALL = 1 / 40  # a radius, in sides of the image
_FLAT = 0.15  # of an image's typical detail. Less is not amplified.
_THUMBNAIL = 96  # pixels along the longer side, on which the tissue is found
_BAND = 40  # rows of a blur's matrix that are applied at once

#: Sums (channels, y, x) images onto a coarser grid.
Pool = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Frame:
    """A grid of square pixels of side ``step`` that covers ``extent``."""

    extent: tuple[float, float]
    step: float

    def axes(self) -> list[Floats]:
        """Return the pixels' centres along y and along x."""
        return [(np.arange(max(math.ceil(side / self.step - 0.01), 1)) + 0.5) * self.step for side in self.extent]

    def positions(self, device: torch.device) -> Tensor:
        """Return the (2, y, x) centres of the pixels."""
        axes = [torch.tensor(axis, dtype=torch.float32, device=device) for axis in self.axes()]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))


class ImagePyramid:
    """A section's grey values, and features made of them, at any reduced size. Each is made when first needed."""

    def __init__(self, section: Section, longest: float, device: torch.device) -> None:
        """Read a section with at most ``longest`` pixels along a side, and scale its values to about 0 to 1."""
        self.extent = np.array(section.shape, float)
        self.device = device
        self._finest = max(self.extent.max() / longest, 1)
        grey = torch.tensor(section.reduced(self._shape(self._finest)).mean(axis=0), device=device)
        some = grey.flatten()[:: grey.numel() // 2**16 + 1]
        low, high = some.quantile(some.new_tensor([0.001, 0.999])).tolist()
        if high == low:
            low, high = grey.min().item(), grey.max().item()
        self._range = high - low
        self._grey = ((grey - low) / (self._range or 1)).clamp_(0, 1)
        self._greys: dict[tuple[int, int], Tensor] = {}
        self._tones: dict[tuple[int, int], Tensor] = {}
        self._details: dict[tuple[int, int], Tensor] = {}

    def grey(self, step: float) -> Tensor:
        """Return the (y, x) grey values, on pixels about ``step`` times as wide as those of the section."""
        if (shape := self._shape(step)) not in self._greys:
            self._greys[shape] = _shrink(self._grey[None], shape)[0]
        return self._greys[shape]

    def tones(self, step: float) -> Tensor:
        """Return (6, y, x) functions of the grey values, from which another stain's look can be mixed.

        Four are polynomials. The others lack all small bright things and all small dark things, since a lumen may
        look like the background in one image and not in another.
        """
        if (shape := self._shape(step)) not in self._tones:
            grey = 2 * self._grey - 1
            tones = [torch.ones_like(grey), grey]
            for _ in range(3):
                tones.append(2 * grey * tones[-1] - tones[-2])
            smooth, reach = blur(grey, 1.0), round(max(grey.shape) * _SMALL)
            tones += [-sign * dilate(-dilate(sign * smooth, reach), reach) for sign in (1, -1)]
            self._tones = {shape: _shrink(torch.stack(tones[1:]), shape)}  # only the last size is kept
        return self._tones[shape]

    def detail(self, step: float) -> Tensor:
        """Return the (y, x) image with local mean 0 and variance 1. Products of two are local correlations."""
        if (shape := self._shape(step)) not in self._details:
            detail = blur(self.grey(step), _NOISE_SIGMA)
            detail = detail - blur(detail, _MEAN_SIGMA)
            energy = blur(detail.square(), _VARIANCE_SIGMA)
            self._details[shape] = detail / (energy + _FLAT**2 * energy.mean() + 1e-9).sqrt()
        return self._details[shape]

    @property
    def contrast(self) -> float:
        """The strength of the image's edges, in the file's units."""
        return float(self._edges.square().mean().sqrt() * self._range)

    @functools.cached_property
    def tissue(self) -> tuple[Floats, float]:
        """The centre and the side of a square that holds most of what the image shows."""
        edges = self._edges
        weights = (edges > 0.5 * edges.square().mean().sqrt() + 1e-6).cpu().numpy()
        if weights.sum() < 4:
            return self.extent / 2, float(self.extent.max())
        places = (np.argwhere(weights) + 0.5) * self.extent / weights.shape
        return places.mean(axis=0), float(4 * np.sqrt(np.linalg.eigvalsh(np.cov(places.T))[-1]))

    def sample(self, image: Tensor, affine: Floats, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Sample one of the levels at ``affine · positions``. Also return 1 where that is inside it, else 0."""
        unit = 2 * affine[:2] / self.extent[:, None] - [0, 0, 1]
        matrix = positions.new_tensor(unit[::-1].copy())  # torch wants x before y
        grid = torch.addmm(matrix[:, 2:], matrix[:, :2], positions.flatten(1)).view_as(positions)
        values = functional.grid_sample(
            image.view(1, -1, *image.shape[-2:]), grid.movedim(0, -1)[None], padding_mode="border", align_corners=False
        )
        return values.view(*image.shape[:-2], *grid.shape[1:]), torch.maximum(*grid.abs_()).lt_(1)

    @functools.cached_property
    def _edges(self) -> Tensor:
        return torch.hypot(*gradients(blur(self.grey(self.extent.max() / _THUMBNAIL), 1.0)))

    def _shape(self, step: float) -> tuple[int, int]:
        height, width = (max(round(side / max(step, self._finest)), 1) for side in self.extent)
        return height, width


@dataclass(frozen=True)
class View:
    """An image as it is seen from a frame, through an affine.

    Each method takes (2, y, x) positions that are ``step`` apart, and returns values and a mask of where it has any.
    """

    pyramid: ImagePyramid
    affine: Floats
    deformation: Callable[[float], Tensor] | None = None  #: what it has already, on pixels of a given size

    def grey(self, positions: Tensor, step: float) -> tuple[Tensor, Tensor]:
        """Sample the grey values."""
        return self._sample(self.pyramid.grey(self._own(step)), positions, step)

    def tones(self, positions: Tensor, step: float) -> tuple[Tensor, Tensor]:
        """Sample the six functions of the grey values."""
        return self._sample(self.pyramid.tones(self._own(step)), positions, step)

    def detail(self, positions: Tensor, step: float) -> tuple[Tensor, Tensor]:
        """Sample the locally normalised image."""
        return self._sample(self.pyramid.detail(self._own(step)), positions, step)

    def _sample(self, image: Tensor, positions: Tensor, step: float) -> tuple[Tensor, Tensor]:
        moved = positions + self.deformation(step) if self.deformation else positions
        return self.pyramid.sample(image, self.affine, moved)

    def _own(self, step: float) -> float:
        # In quarter octaves, so that a slightly different affine finds its level made already
        return step * float(2 ** (round(4 * math.log2(scale_of(self.affine))) / 4))


def _shrink(images: Tensor, shape: tuple[int, int]) -> Tensor:
    if images.shape[1:] == shape:
        return images
    return functional.interpolate(images[None], shape, mode="bilinear", antialias=True)[0]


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
    """Take Gaussian means in which each pixel counts by its weight."""
    return blur(images * weights, sigma) / blur(weights, sigma).clamp_min(1e-6)


def gradients(images: Tensor) -> Tensor:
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


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return the normalised correlation of two whole images whose means are 0."""
    return (first * second).sum() / (first.square().sum() * second.square().sum()).sqrt().clamp_min(1e-6)
