"""The paper's similarity measures: D₁ between a section and its reference, and D₂ between neighbouring sections.

::

          for the labels of ``mrf``                    for ``gauss_newton``
    D₁    normalised mutual information, BinnedPair    the misfit of an IntensityFit
    D₂    local correlation, shifted_products          correlation_gradient_and_hessian
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.deformable.grid import Level
from bigcount.registration.images import Pool, View, blur, blur_within, gradients, outer

_BINS = 48
_NMI_DENOISE = 0.7  # σ in a level's pixels
_STRAY = 0.02  # the share of pixels in which anything may meet anything, as in a tear

_FIT_DENOISE = 0.5  # σ in a level's pixels, as are the next
_SIGMAS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.5, 8.0, 11.0)
_WINDOWS = 36  # σs of the fit's window along the frame
_BORROWED = 0.05  # what each window takes from the whole image, which decides where it shows little itself
_OUTLYING = 2.0  # times the median misfit, at which a place has half its weight

WINDOW = 6.0  #: σ of the window of a local correlation, in a level's pixels
_SUREST = 0.9  # what neighbours share beyond this is no evidence, since the tissue itself changes between them


@dataclass(frozen=True)
class BinnedPair:
    """A section and its reference on the same pixels, as bins, for their normalised mutual information (NMI).

    NMI belongs to a whole image, but the energy needs a cost at each pixel. That is its first-order change: with the
    joint histogram held fixed, each pair of grey values has a cost. The histogram is made anew for every step.
    """

    section: Tensor
    reference: Tensor
    weights: Tensor  #: 0 where either image ends

    @classmethod
    def of(cls, section: View, reference: View, level: Level, controls: Tensor, blur_sigma: float) -> BinnedPair:
        """Sample and bin both. The reference is more blurred by ``blur_sigma``, in the frame's pixels."""
        sigma = round(math.hypot(blur_sigma / level.step, _NMI_DENOISE), 2)
        *images, weights = _blur_alike(section.grey, reference, level, controls, sigma, sigma, _NMI_DENOISE)
        return cls(_to_bins(images[0], weights), _to_bins(images[1], weights), weights)

    def joint(self) -> Tensor:
        """Return the smoothed joint histogram as probabilities, by the reference's bin and then the section's."""
        cells = (self.reference * _BINS + self.section).flatten()
        counts = torch.bincount(cells[self.weights.flatten() > 0.5], minlength=_BINS**2).float().view(_BINS, _BINS)
        counts = blur(counts, max(1, round((5000 / len(cells)) ** 0.25, 1))) + 1e-6
        counts += _STRAY * torch.outer(counts.sum(1), counts.sum(0)) / counts.sum()
        return counts / counts.sum()

    def nmi(self) -> float:
        """Return the normalised mutual information, from 1 to 2."""
        return _nmi(self.joint()).item()

    def shifted_costs(self, offsets: list[int], pool: Pool) -> Tensor:
        """Pool the cost for each (dy, dx) of ``offsets`` by which the section moves."""
        joint = self.joint()
        # What one more pixel in each bin takes from the NMI, times the pixels and the joint entropy
        costs = joint.sum(0).log() + joint.sum(1, keepdim=True).log() - _nmi(joint) * joint.log()
        costs = functional.pad(costs, [0, 1]).flatten()  # a last bin, for what is not there
        bins, rows = self.section.masked_fill(self.weights == 0, _BINS), self.reference * (_BINS + 1)
        cells = (shifted + rows for shifted in _shifts(bins, offsets, _BINS))
        return torch.cat([pool(costs.index_select(0, each.flatten()).view_as(each) * self.weights) for each in cells])


def _to_bins(grey: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum().clamp_min(1e-6)
    centred = grey - (grey * weights).sum() / total
    spread = ((centred.square() * weights).sum() / total).sqrt().clamp_min(1e-6)
    low, high = (bound.clamp(-4 * spread, 4 * spread) for bound in (centred * (weights > 0.5)).aminmax())
    return ((centred - low) * ((_BINS - 5) / (high - low).clamp_min(1e-6)) + 2).clamp_(0, _BINS - 1).round_().int()


def _nmi(joint: Tensor) -> Tensor:
    first, second, both = (torch.special.entr(p).sum() for p in (joint.sum(0), joint.sum(1), joint))
    nmi: Tensor = (first + second) / both
    return nmi


@dataclass(frozen=True)
class IntensityFit:
    """A fit of a section to its reference's blur and tones, which compares them to a fraction of a pixel.

    A photograph of the block blurs the tissue's own tones. To blur the section and only then compare tones would shift
    every edge toward one of its sides. So a few functions of the section's grey values are blurred, and the reference
    is fitted as their sum. The fit varies slowly over the image, because stain and light are uneven.

    What is left is taken as Gaussian noise. Then the information that the two share is minus the logarithm of its
    variance, and Gauss-Newton steps apply.
    """

    residual: Tensor  #: the reference less the fit
    slopes: Tensor  #: of the fit, as the section moves
    weights: Tensor  #: low in tears, and wherever else the fit fails
    sigma: float  #: of the blur, in the level's pixels

    @classmethod
    def of(cls, section: View, reference: View, level: Level, controls: Tensor, blur_sigma: float) -> IntensityFit:
        """Fit a deformed section to its reference, which is more blurred by ``blur_sigma``, in the frame's pixels."""
        sigma = round(math.hypot(blur_sigma / level.step, _FIT_DENOISE), 2)
        tones, photograph, present = _blur_alike(section.tones, reference, level, controls, sigma, sigma)
        window, weights = max(max(photograph.shape) / _WINDOWS, 2 * sigma, 2), present
        for _ in range(2):
            gains, residual = _fit(tones, photograph, weights, window)
            misfit = blur_within(residual.square(), present, 2 * sigma)
            usual = misfit[present > 0.5][::7].median().nan_to_num()
            weights = present / (1 + misfit / (_OUTLYING * usual + 1e-9))
        slopes = (gains[:, None] * gradients(tones)).sum(0) / level.step
        return cls(residual, slopes, weights, sigma)

    def gradient_and_hessian(self, pool: Pool) -> tuple[Tensor, Tensor]:
        """Return the cost's pooled gradient (2) and Hessian (3), and the part of the residual that moves it."""
        # An error that is alike over many pixels is one error, so the noise is measured at the features' own size.
        sigma = max(round(self.sigma, 1), 1.0)
        weighted, busy = self.residual * self.weights, self.slopes.square().sum(0) * self.weights
        errors, weights = blur(torch.stack([weighted, self.weights]), sigma)
        noise = 4 * math.pi * sigma**2 * (errors.square() * busy).sum() / (busy * weights).sum().clamp_min(1e-9)
        derivatives = torch.cat([pool(self.slopes * -weighted), pool(outer(self.slopes) * self.weights)])
        return derivatives / (noise + 1e-6), errors * self.slopes


def find_blur_sigma(pairs: list[tuple[View, View, Tensor]], level: Level) -> float:
    """Return the blur, in the frame's pixels, under which deformed sections fit their references best."""

    def misfit(sigma: float) -> float:
        total = 0.0
        for section, reference, controls in pairs:
            both = math.hypot(sigma, _FIT_DENOISE)
            tones, photograph, present = _blur_alike(section.tones, reference, level, controls, both, 4.0)
            residual = _fit(tones, photograph, present, max(photograph.shape) / 16)[1]
            total += (blur_within(residual.square(), present, 4.0).add(1e-9).log() * present).sum().item()
        return total

    # The misfit has one minimum, so the search stops as soon as it rises.
    best = misfit(_SIGMAS[0])
    for sigma, wider in itertools.pairwise(_SIGMAS):
        if (trial := misfit(wider)) >= best:
            return sigma * level.step
        best = trial
    return _SIGMAS[-1] * level.step


def _fit(tones: Tensor, target: Tensor, weights: Tensor, window: float) -> tuple[Tensor, Tensor]:
    """Fit ``target`` by least squares in Gaussian windows. Return each tone's gain and the residual, as images."""
    (count, height, width), cell = tones.shape, max(math.floor(window / 1.5), 1)
    terms = torch.cat([tones, target[None], torch.ones_like(target)[None]]) * weights.sqrt()
    terms = functional.pad(terms, [0, -width % cell, 0, -height % cell])
    cells = terms.unfold(1, cell, cell).unfold(2, cell, cell).flatten(3).movedim(0, 2)
    sums = blur((cells @ cells.mT).permute(2, 3, 0, 1), round(window / cell, 2)).permute(2, 3, 0, 1).double()
    means = sums[..., -1, :-1] / sums[..., -1, -1:].clamp_min(1e-6)
    moments = sums[..., :-1, :-1] - means[..., None] * sums[..., -1:, :-1]
    whole = moments.mean((0, 1))
    moments += _BORROWED * whole + (1e-3 * whole[0, 0] + 1e-6 * cell**2) * torch.eye(count + 1, device=tones.device)
    gains = torch.linalg.solve(moments[..., :count, :count], moments[..., :count, count])
    offsets = means[..., count:] - (gains * means[..., :count]).sum(-1, keepdim=True)
    fit = torch.cat([gains, offsets], -1).float().movedim(-1, 0).contiguous()
    fit = functional.interpolate(fit[None], scale_factor=cell, mode="bilinear")[0, :, :height, :width]
    return fit[:count], target - fit[count] - (fit[:count] * tones).sum(0)


@dataclass(frozen=True)
class Texture:
    """A section's locally normalised detail in a frame, with its gradients."""

    values: Tensor
    slopes: Tensor  #: for each unit of the frame's length
    energy: Tensor  #: pooled: the squares of the values, then the slopes' three products

    @classmethod
    def of(cls, view: View, positions: Tensor, step: float, pool: Pool) -> Texture:
        """Sample a section at (2, y, x) positions that are ``step`` apart."""
        values, inside = view.detail(positions, step)
        slopes = gradients(values).mul_(inside / step)
        values.mul_(inside)
        return cls(values, slopes, torch.cat([pool(values.square()[None]), pool(outer(slopes))]))


def correlation_gradient_and_hessian(first: Texture, second: Texture, pool: Pool, window: float) -> Tensor:
    """Return the cost's pooled gradient (2) and Hessian (3) as ``first`` moves against ``second``.

    The cost of a local correlation ρ is ½ log(1 - ρ²), which is the information that the two share. So tears, folds
    and scales that they do not share have no say, and a stain may be dark where the other is bright.
    """
    product = pool((first.values * second.values)[None])
    twist = pool((first.values * second.slopes).addcmul_(second.values, first.slopes, value=-1))
    shared, one, other = blur(torch.cat([product, first.energy[:1], second.energy[:1]]), window)
    rho = shared / (one * other).sqrt().clamp_min(1e-6)
    weight = 0.5 * rho / (1 - rho.square().clamp_max(_SUREST**2))
    # The true curvature falls with ρ, but a step must not grow without bound.
    bends = weight * rho.sign() * rho.abs().clamp_min(0.4) * (first.energy[1:] + second.energy[1:])
    return torch.cat([weight * twist, bends])


def shifted_products(first: Tensor, second: Tensor, offsets: list[int], pool: Pool) -> Tensor:
    """Pool the product of two images for each (dy, dx) of ``offsets`` by which ``first`` moves against ``second``."""
    return torch.cat([pool(shifted.mul_(second)) for shifted in _shifts(first, offsets, 0)])


def _shifts(image: Tensor, offsets: list[int], fill: int) -> Iterator[Tensor]:
    """Yield, for each dy of ``offsets``, (dx, y, x) copies of an image read that far off, with ``fill`` beyond it."""
    reach, (height, width) = max(offsets), image.shape
    padded = functional.pad(image, [reach] * 4, value=fill)
    for dy in offsets:
        yield torch.stack([padded[reach + dy :, reach + dx :][:height, :width] for dx in offsets])


def _blur_alike(
    sample: Callable[[Tensor, float], tuple[Tensor, Tensor]],
    reference: View,
    level: Level,
    controls: Tensor,
    sigma: float,
    margin: float,
    denoise: float = _FIT_DENOISE,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a deformed section blurred by ``sigma``, its reference, and weights that fade near the edges of either."""
    section, inside = sample(level.positions(controls), level.step)
    photograph, covered = reference.grey(level.pixels, level.step)
    present = (5 * blur(inside, margin) - 4).clamp_(0, 1) * covered
    return blur_within(section, inside, sigma), blur(photograph, denoise), present
