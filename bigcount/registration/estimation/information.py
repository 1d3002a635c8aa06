"""The paper's D₁: normalised mutual information (NMI) between a section and its reference.

NMI belongs to a whole image, but the energy needs a cost at each pixel. That is its first-order change: with the
joint histogram held fixed, each pair of grey values has a cost. The histogram is made anew for every step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.estimation.correlation import Pool
from bigcount.registration.estimation.filters import blur, blur_within, outer, slope
from bigcount.registration.estimation.grid import Level
from bigcount.registration.estimation.picture import View
from bigcount.registration.estimation.restain import restain
from bigcount.registration.estimation.tune import T

_BINS = 48
_BLURS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.5, 8.0)  # in a level's pixels


@dataclass(frozen=True)
class Pair:
    """A section and its reference on the same pixels. Grey values are in bins."""

    section: Tensor
    reference: Tensor
    weights: Tensor  #: 0 where either image ends

    @classmethod
    def of(cls, section: View, reference: View, level: Level, controls: Tensor, softness: float) -> Pair:
        """``softness`` is how much more blurred the reference is, as a σ in the frame's pixels."""
        grey, inside = section.grey(level.positions(controls), level.step)
        photograph, covered = reference.grey(level.pixels, level.step)
        denoise = T.get("denoise", 0.7)
        sigma = round(((softness / level.step) ** 2 + denoise**2) ** 0.5, 2)
        grey, coverage = blur(torch.stack([grey * inside, inside]), sigma)
        weights = (5 * coverage - 4).clamp_(0, 1) * covered
        grey = grey / coverage.clamp_min(1e-3)
        return cls(_to_bins(grey, weights), _to_bins(blur(photograph, denoise), weights), weights)

    def joint(self) -> Tensor:
        """Return the smoothed probabilities, by the reference's bin and then the section's."""
        cells = (self.reference.round() * _BINS + self.section.round()).long()
        counts = torch.bincount(cells.flatten(), self.weights.flatten(), _BINS**2).float().view(_BINS, _BINS)
        counts = blur(counts, T.get("parzen", 1.0) * max(1, round((5000 / cells.numel()) ** 0.25, 1))) + 1e-6
        counts += T.get("floor", 0.02) * torch.outer(counts.sum(1), counts.sum(0)) / counts.sum()  # anything may meet anything, in a tear
        return counts / counts.sum()

    def nmi(self) -> float:
        return _nmi(self.joint()).item()

    def shifted_costs(self, offsets: list[int], pool: Pool) -> Tensor:
        """Pool the cost for each (dy, dx) of ``offsets`` by which the section moves."""
        reach, (height, width) = max(offsets), self.section.shape
        costs = functional.pad(_costs(self.joint()), [0, 1]).flatten()  # a last bin, for what is not there
        bins = functional.pad(self.section.round().masked_fill_(self.weights == 0, _BINS), [reach] * 4, value=_BINS)
        bins, rows = bins.int(), self.reference.round().int() * (_BINS + 1)
        pooled = []
        for dy in offsets:
            cells = torch.stack([bins[reach + dy :, reach + dx :][:height, :width] for dx in offsets]) + rows
            pooled.append(pool(costs.index_select(0, cells.flatten()).view_as(cells) * self.weights))
        return torch.cat(pooled)



def pull(section: View, reference: View, level: Level, controls: Tensor, softness: float, pool: Pool | None) -> Tensor:
    """Return the cost's gradient (2) and curvature (3) as the section moves, pooled."""
    tones, inside = section.tones(level.positions(controls), level.step)
    photograph, covered = reference.grey(level.pixels, level.step)
    denoise = T.get("denoise", 0.7)
    sigma = round(((softness / level.step) ** 2 + denoise**2) ** 0.5, 2)
    coverage = blur(inside, sigma)
    tones = blur(tones * inside, sigma) / coverage.clamp_min(1e-3)
    present = weights = (T.get("cov", 5) * (coverage - 1) + 1).clamp_(0, 1) * covered
    photograph = blur(photograph, denoise)
    window = max(max(photograph.shape) / T.get("wide", 24), 2 * sigma)
    for _ in range(T.get("irls", 2)):
        fitted, gains = restain(tones, photograph, weights, window)
        residual = photograph - fitted
        misfit = blur_within(residual.square(), present, T.get("mis", 2.0) * sigma)
        usual = misfit[present > 0.5].median() if (present > 0.5).any() else 0
        weights = present / (1 + (misfit / (T.get("out", 3) * usual + 1e-9)) ** T.get("pw", 1))
    if pool is None:
        return -(residual.square() * weights).sum() / weights.sum()
    slopes = sum(gain * slope(tone) for gain, tone in zip(gains, tones)) / level.step
    # Errors that are alike over many pixels count as one
    wide = blur(residual * weights, s := round(T.get("rsig", 1.0) * max(sigma, 1), 1))
    density = wide.square().sum() / weights.sum().clamp_min(1) * 4 * math.pi * s**2 + 1e-9
    if T.get("nmi"):
        centre = blur_within(photograph, weights, round(window, 1))
        a, b = fitted - centre, photograph - centre
        spread = 6 * ((b.square() * weights).sum() / weights.sum()).sqrt() / (_BINS - 1)
        pair = Pair(*((x / spread + (_BINS - 1) / 2).clamp(0, _BINS - 1) for x in (a, b)), weights)
        joint = pair.joint()
        rises = slope(_costs(joint))[1]
        info = (joint * rises.square()).sum()
        residual = -_look_up(rises, pair.reference, pair.section) / info * spread
    return torch.cat([pool(slopes * (-residual * weights)), pool(outer(slopes) * weights)]) / density


def find_softness(pairs: list[tuple[View, View, Tensor]], level: Level) -> float:
    """Return the blur under which sections look most like their references."""

    def likeness(sigma: float) -> float:
        return sum(pull(one, other, level, controls, sigma, None) for one, other, controls in pairs)

    return max((sigma * level.step for sigma in _BLURS), key=likeness)


def _to_bins(grey: Tensor, weights: Tensor) -> Tensor:
    total = weights.sum().clamp_min(1e-6)
    centred = grey - (grey * weights).sum() / total
    spread = ((centred.square() * weights).sum() / total).sqrt().clamp_min(1e-6)
    low, high = (bound.clamp(-4 * spread, 4 * spread) for bound in (centred * (weights > 0.5)).aminmax())
    return ((centred - low) * ((_BINS - 5) / (high - low).clamp_min(1e-6)) + 2).clamp_(0, _BINS - 1)


def _nmi(joint: Tensor) -> Tensor:
    first, second, both = (torch.special.entr(p).sum() for p in (joint.sum(0), joint.sum(1), joint))
    nmi: Tensor = (first + second) / both
    return nmi


def _costs(joint: Tensor) -> Tensor:
    """Return what one more pixel in each bin takes from the NMI, times the pixels and the joint entropy."""
    return joint.sum(0).log() + joint.sum(1, keepdim=True).log() - _nmi(joint) * joint.log()


def _look_up(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    grid = torch.stack([columns, rows], -1) * (2 / (_BINS - 1)) - 1
    return functional.grid_sample(table[None, None], grid[None], padding_mode="border", align_corners=True)[0, 0]
