"""The paper's D₂: local normalised cross-correlation between neighbouring sections."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from bigcount.registration.estimation.filters import Pool, blur, outer, slope
from bigcount.registration.estimation.picture import View

WINDOW = 6.0  #: σ of the window of a local correlation, in a level's pixels
_SUREST = 0.9  # what neighbours share beyond this is no evidence, since the tissue itself changes between them


@dataclass(frozen=True)
class Texture:
    """A section's detail in a frame."""

    values: Tensor
    slopes: Tensor  #: for each unit of the frame's length
    energy: Tensor  #: pooled: the squares of the values, then the slopes' three products

    @classmethod
    def of(cls, view: View, positions: Tensor, step: float, pool: Pool) -> Texture:
        values, inside = view.detail(positions, step)
        slopes = slope(values).mul_(inside / step)
        values.mul_(inside)
        return cls(values, slopes, torch.cat([pool(values.square()[None]), pool(outer(slopes))]))


def pull(first: Texture, second: Texture, pool: Pool, window: float) -> Tensor:
    """Return the cost's gradient (2) and curvature (3) as ``first`` moves against ``second``, pooled.

    The cost of a local correlation ρ is ½ log(1 - ρ²), which is the information that the two share. So tears, folds and
    scales that they do not share have no say, and a stain may be dark where the other is bright.
    """
    product = pool((first.values * second.values)[None])
    twist = pool((first.values * second.slopes).addcmul_(second.values, first.slopes, value=-1))
    shared, one, other = blur(torch.cat([product, first.energy[:1], second.energy[:1]]), window)
    rho = shared / (one * other).sqrt().clamp_min(1e-6)
    weight = 0.5 * rho / (1 - rho.square().clamp_max(_SUREST**2))
    # The true curvature falls with ρ, but a step must not grow without bound.
    bends = weight * rho.sign() * rho.abs().clamp_min(0.4) * (first.energy[1:] + second.energy[1:])
    return torch.cat([weight * twist, bends])


def overall(first: Tensor, second: Tensor) -> Tensor:
    """Return the correlation of two whole images of detail."""
    return (first * second).sum() / (first.square().sum() * second.square().sum()).sqrt().clamp_min(1e-6)


def shifted_products(first: Tensor, second: Tensor, offsets: list[int], pool: Pool) -> Tensor:
    """Pool the product of the two for each (dy, dx) of ``offsets`` by which ``first`` moves against ``second``."""
    reach, (height, width) = max(offsets), first.shape
    padded = torch.nn.functional.pad(first, [reach] * 4)
    rows = (padded[reach + dy : reach + dy + height] for dy in offsets)
    return torch.cat(
        [pool(torch.stack([row[:, reach + dx :][:, :width] for dx in offsets]).mul_(second)) for row in rows]
    )
