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

from bigcount.registration.estimation.filters import Pool, blur, blur_within
from bigcount.registration.estimation.grid import Level
from bigcount.registration.estimation.picture import View

_BINS = 48
_DENOISE = 0.7  # σ in a level's pixels
_STRAY = 0.02  # the share of pixels in which anything may meet anything, as in a tear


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
        sigma = round(math.hypot(softness / level.step, _DENOISE), 2)
        weights = (5 * blur(inside, sigma) - 4).clamp_(0, 1) * covered
        images = blur_within(grey, inside, sigma), blur(photograph, _DENOISE)
        return cls(_to_bins(images[0], weights), _to_bins(images[1], weights), weights)

    def joint(self) -> Tensor:
        """Return the smoothed probabilities, by the reference's bin and then the section's."""
        cells = (self.reference * _BINS + self.section).flatten()
        counts = torch.bincount(cells[self.weights.flatten() > 0.5], minlength=_BINS**2).float().view(_BINS, _BINS)
        counts = blur(counts, max(1, round((5000 / len(cells)) ** 0.25, 1))) + 1e-6
        counts += _STRAY * torch.outer(counts.sum(1), counts.sum(0)) / counts.sum()
        return counts / counts.sum()

    def nmi(self) -> float:
        return _nmi(self.joint()).item()

    def shifted_costs(self, offsets: list[int], pool: Pool) -> Tensor:
        """Pool the cost for each (dy, dx) of ``offsets`` by which the section moves."""
        reach, (height, width) = max(offsets), self.section.shape
        costs = functional.pad(_costs(self.joint()), [0, 1]).flatten()  # a last bin, for what is not there
        bins = functional.pad(self.section.masked_fill(self.weights == 0, _BINS), [reach] * 4, value=_BINS)
        rows = self.reference * (_BINS + 1)
        pooled = []
        for dy in offsets:
            cells = torch.stack([bins[reach + dy :, reach + dx :][:height, :width] for dx in offsets]) + rows
            pooled.append(pool(costs.index_select(0, cells.flatten()).view_as(cells) * self.weights))
        return torch.cat(pooled)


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


def _costs(joint: Tensor) -> Tensor:
    """Return what one more pixel in each bin takes from the NMI, times the pixels and the joint entropy."""
    return joint.sum(0).log() + joint.sum(1, keepdim=True).log() - _nmi(joint) * joint.log()
