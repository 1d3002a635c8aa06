"""The paper's energy over a run of sections, as both optimisers see it.

::

    E = Σ reference(i)  +  γ Σ neighbours(i, i + 1)  +  λ Σ regulariser(i)
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from bigcount.registration.affine.stack import find_trend
from bigcount.registration.deformable.grid import Grid
from bigcount.registration.images import View

Sample = TypeVar("Sample")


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
