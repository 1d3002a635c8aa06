"""The grid of control points that deforms a section, and the energy that its fields minimise.

That is ``E = Σ reference(i) + γ Σ neighbours(i, i + 1) + λ Σ regulariser(i)``, over the sections ``i``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from bigcount.registration.affine.stack import find_trend
from bigcount.registration.images import Frame, Pool, View
from bigcount.registration.transforms import STEEPEST, Floats, basis, control_count

Sample = TypeVar("Sample")


@dataclass(frozen=True)
class Grid:
    """Control points ``spacing`` apart over a frame. Their values are (..., 2, rows, columns) displacements."""

    extent: tuple[float, float]
    spacing: float
    device: torch.device

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of control points."""
        rows, columns = (control_count(side, self.spacing) for side in self.extent)
        return rows, columns

    def halved(self) -> Grid:
        """Return the grid of half the spacing."""
        return Grid(self.extent, self.spacing / 2, self.device)

    def subdivide_controls(self, controls: Tensor) -> Tensor:
        """Return the same deformation on the ``halved`` grid."""
        for axis, count in zip((-2, -1), self.halved().shape, strict=True):
            old = controls.movedim(axis, -1)
            between = (old[..., :-1] + old[..., 1:]) / 2
            at = (old[..., :-1] + 6 * old[..., 1:] + old.roll(-2, -1)[..., :-1]) / 8  # the last is cut off
            controls = torch.stack([between, at], -1).flatten(-2)[..., :count].movedim(-1, axis)
        return controls

    def unfolded(self, controls: Tensor) -> Tensor:
        """Flatten the deformation wherever it is steeper than a transform may be, and leave the rest as it is."""
        limit = STEEPEST * self.spacing
        if max(controls.diff(dim=axis).abs().max() for axis in (-2, -1)) <= limit:
            return controls
        # The mean of the highest gentle field below the control points, and of the lowest above them
        bounds = torch.stack([controls, -controls])
        for _ in "yx":
            ramp = limit * torch.arange(bounds.shape[-1], device=self.device)
            before = (bounds - ramp).cummin(-1).values + ramp
            after = (bounds + ramp).flip(-1).cummin(-1).values.flip(-1) - ramp
            bounds = torch.minimum(before, after).mT
        return (bounds[0] - bounds[1]) / 2

    def at(self, step: float) -> Level:
        """Return this grid together with pixels of side ``step``."""
        return _level(self, step)


class Level:
    """A grid, and the pixels of one size over its frame."""

    def __init__(self, grid: Grid, step: float) -> None:
        self.step = step
        frame = Frame(grid.extent, step)
        self.pixels, self._axes = frame.positions(grid.device), frame.axes()
        #: For each axis, (pixels, control points): the paper's η
        self.weights = [
            self.pixels.new_tensor(basis(axis, grid.spacing, count))
            for axis, count in zip(self._axes, grid.shape, strict=True)
        ]

    def displacement(self, controls: Tensor) -> Tensor:
        """Return the (..., 2, y, x) displacement of each pixel."""
        return self.weights[0] @ controls @ self.weights[1].T

    def positions(self, controls: Tensor) -> Tensor:
        """Return the (..., 2, y, x) position of each pixel once it is displaced."""
        return self.displacement(controls).add_(self.pixels)

    def detail(self, section: View, controls: Tensor) -> Tensor:
        """Return a deformed section's detail, which is 0 beyond its edges."""
        return torch.mul(*section.detail(self.positions(controls), self.step))

    def gather(self, images: Tensor, power: int = 1) -> Tensor:
        """Sum images over each control point, weighted by a power of η."""
        rows, columns = self.weights if power == 1 else (weights**power for weights in self.weights)
        return rows.T @ images @ columns

    def pooling(self, coarse: Level) -> Pool:
        """Return a function that shares each pixel among the nearest of ``coarse``, and so keeps the sum."""
        shares = (_shares(mine, theirs) for mine, theirs in zip(self._axes, coarse._axes, strict=True))
        rows, columns = map(self.pixels.new_tensor, shares)
        return lambda images: rows @ (images @ columns.T)


_level = functools.lru_cache(12)(Level)


def _shares(fine: Floats, coarse: Floats) -> Floats:
    return np.array([np.interp(fine, coarse, one) for one in np.eye(len(coarse))])


class Fields(NamedTuple):
    """The unknowns, as displacements of the control points."""

    controls: Tensor  #: (sections, 2, rows, columns)
    flow: Tensor  #: (sections - 1, 2, rows, columns): how far the tissue itself moves from one section to the next


@dataclass(frozen=True)
class Energy:
    """The images and the weights that define the energy of a run of sections."""

    sections: list[View]
    references: list[View | None]
    links: list[float]  #: γ between each section and the next, or 0
    stiffness: float  #: λ
    finest: float  #: the smallest pixel worth sampling
    blur_sigma: float = 0.0  #: how much more blurred the references are than the sections, as a σ
    holds_first: bool = False  #: the first section is in place, and does not move

    @property
    def is_unanchored(self) -> bool:
        """Whether nothing holds the sections but each other."""
        return not (self.holds_first or any(self.references))

    def constrain(self, grid: Grid, fields: Fields) -> Fields:
        """Return the nearest deformations that neither fold nor straighten the object."""
        if self.is_unanchored:
            # Neighbours alone would pull a curved object straight. But what changes steadily through the stack is
            # the object's own shape, since each section is distorted on its own.
            straightened = fields.controls + cumulative_flow(fields.flow)
            shape = trend_of_fields(straightened)
            fields = Fields(straightened - shape, shape.diff(dim=0))
        return Fields(grid.unfolded(fields.controls), fields.flow)

    def linked(
        self, fields: Fields, links: list[float], sample: Callable[[View, Tensor], Sample]
    ) -> Iterator[tuple[int, Sample, Sample]]:
        """Yield the index of each pair of neighbours whose link has weight, and both as ``sample`` gives them."""
        kept = None
        for index, (weight, flows) in enumerate(zip(links, fields.flow.flatten(1).any(1).tolist(), strict=True)):
            first, kept = kept, None
            if weight:
                first = sample(self.sections[index], fields.controls[index]) if first is None else first
                second = sample(self.sections[index + 1], fields.controls[index + 1] + fields.flow[index])
                kept = None if flows else second
                yield index, first, second


def cumulative_flow(flow: Tensor) -> Tensor:
    """Return, for each section, the sum of the flow from the first section to it."""
    return torch.cat([flow.new_zeros(1, *flow.shape[1:]), flow.cumsum(0)])


def trend_of_fields(fields: Tensor) -> Tensor:
    """Return the part of (sections, ...) displacements that changes steadily through the stack."""
    return fields.new_tensor(find_trend(fields.flatten(1).cpu().numpy())).view_as(fields)
