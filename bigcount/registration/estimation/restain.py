"""Compare a section with its reference to a fraction of a pixel, by first giving it the reference's look.

A photograph of the block blurs the tissue's own tones. To blur the section and only then compare tones would shift
every edge toward one of its sides. So a few functions of the section's grey values are blurred, and the reference
is fitted as their sum. The fit varies slowly over the image, because stain and light are uneven.

What is left is taken as Gaussian noise. Then the information that the two share is minus the logarithm of its
variance, and Gauss-Newton steps apply.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.estimation.filters import Pool, blur, blur_within, outer, slope
from bigcount.registration.estimation.grid import Level
from bigcount.registration.estimation.picture import View

_DENOISE = 0.5  # σ in a level's pixels, as are the next
_BLURS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.5, 8.0, 11.0)
_WINDOWS = 36  # σs of the fit's window along the frame
_BORROWED = 0.05  # what each window takes from the whole image, which decides where it shows little itself
_OUTLYING = 2.0  # times the median misfit, at which a place has half its weight


@dataclass(frozen=True)
class Restained:
    residual: Tensor  #: the reference less the fit
    slopes: Tensor  #: of the fit, as the section moves
    weights: Tensor  #: low in tears, and wherever else the fit fails
    sigma: float  #: of the blur, in the level's pixels

    @classmethod
    def of(cls, section: View, reference: View, level: Level, controls: Tensor, softness: float) -> Restained:
        """``softness`` is how much more blurred the reference is, as a σ in the frame's units."""
        sigma = round(math.hypot(softness / level.step, _DENOISE), 2)
        tones, photograph, present = _blurred(section, reference, level, controls, sigma, sigma)
        window, weights = max(max(photograph.shape) / _WINDOWS, 2 * sigma, 2), present
        for _ in range(2):
            gains, residual = _fit(tones, photograph, weights, window)
            misfit = blur_within(residual.square(), present, 2 * sigma)
            usual = misfit[present > 0.5][::7].median().nan_to_num()
            weights = present / (1 + misfit / (_OUTLYING * usual + 1e-9))
        slopes = (gains[:, None] * slope(tones)).sum(0) / level.step
        return cls(residual, slopes, weights, sigma)

    def pull(self, pool: Pool) -> tuple[Tensor, Tensor]:
        """Return the cost's gradient (2) and curvature (3), pooled; and the part of the residual that moves it."""
        # An error that is alike over many pixels is one error, so the noise is measured at the features' own size.
        sigma = max(round(self.sigma, 1), 1.0)
        weighted, busy = self.residual * self.weights, self.slopes.square().sum(0) * self.weights
        errors, weights = blur(torch.stack([weighted, self.weights]), sigma)
        noise = 4 * math.pi * sigma**2 * (errors.square() * busy).sum() / (busy * weights).sum().clamp_min(1e-9)
        pulls = torch.cat([pool(self.slopes * -weighted), pool(outer(self.slopes) * self.weights)])
        return pulls / (noise + 1e-6), errors * self.slopes


def find_softness(pairs: list[tuple[View, View, Tensor]], level: Level) -> float:
    """Return the blur under which sections, with their control points, fit their references best."""

    def misfit(sigma: float) -> float:
        total = 0.0
        for pair in pairs:
            tones, photograph, present = _blurred(*pair[:2], level, pair[2], math.hypot(sigma, _DENOISE), 4.0)
            residual = _fit(tones, photograph, present, max(photograph.shape) / 16)[1]
            total += (blur_within(residual.square(), present, 4.0).add(1e-9).log() * present).sum().item()
        return total

    # The misfit has one minimum, so the search stops as soon as it rises.
    best = misfit(_BLURS[0])
    for sigma, wider in itertools.pairwise(_BLURS):
        if (trial := misfit(wider)) >= best:
            return sigma * level.step
        best = trial
    return _BLURS[-1] * level.step


def _blurred(
    section: View, reference: View, level: Level, controls: Tensor, sigma: float, margin: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the section's tones, the reference, and weights that fade to 0 near the edges of either."""
    tones, inside = section.tones(level.positions(controls), level.step)
    photograph, covered = reference.grey(level.pixels, level.step)
    present = (5 * blur(inside, margin) - 4).clamp_(0, 1) * covered
    return blur_within(tones, inside, sigma), blur(photograph, _DENOISE), present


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
