"""The paper's energy over a run of sections, as both optimisers see it.

::

    E = Σ reference(i)  +  γ Σ neighbours(i, i + 1)  +  λ Σ regulariser(i)
"""

from dataclasses import dataclass

from torch import Tensor

from bigcount.registration.estimation import trend
from bigcount.registration.estimation.grid import Grid
from bigcount.registration.estimation.picture import View


@dataclass(frozen=True)
class Energy:
    sections: list[View]
    references: list[View | None]
    links: list[float]  #: γ between each section and the next, or 0
    stiffness: float  #: λ
    finest: float  #: the smallest pixel worth sampling
    softness: float = 0.0  #: how much more blurred the references are than the sections, as a σ
    holds_first: bool = False  #: the first section is in place, and does not move

    def settle(self, grid: Grid, controls: Tensor) -> Tensor:
        """Return the nearest allowed deformations."""
        if not (self.holds_first or any(self.references)):
            # Neighbours alone would pull a curved object straight. But what changes steadily through the stack is
            # the object's own shape, since each section is distorted on its own.
            steady = trend.of(controls.flatten(1).cpu().numpy())
            controls = controls - controls.new_tensor(steady).view_as(controls)
        return grid.unfolded(controls)
