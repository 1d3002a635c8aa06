"""One round of the paper's discrete optimisation: every control point of every section picks a displacement.

::

    section i + 1    ·───·───·
                     ┊   ┊   ┊     ┊ Θ_C, the correlation between neighbours
    section i        ·───·───·     ─ Θ_S, the regulariser
                                   · Θ_R, the information shared with the reference

Both kinds of edge cost depend only on the difference of their two labels. That keeps the tables small, and stops
two sections from sliding together toward easier texture.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.estimation import correlation, mrf
from bigcount.registration.estimation.energy import Energy, Fields, steady, summed
from bigcount.registration.estimation.filters import blur
from bigcount.registration.estimation.grid import Grid, Level
from bigcount.registration.estimation.information import Pair

REACH = 2  #: labels are a square of 5 × 5 displacements
_SWEEPS = 2
_NEIGHBOURS, _STRETCHING = 4.0, 2.0  # the weights at γ = λ = 1
_DOUBTFUL = 0.1  # a correlation
_FORBIDDEN = 1e6


def improve(energy: Energy, grid: Grid, level: Level, stride: int, fields: Fields) -> Fields:
    """Try displacements that are ``stride`` of the level's pixels apart."""
    controls, flow = fields
    moves, differences = (_square(reach, controls) * (stride * level.step) for reach in (REACH, 2 * REACH))
    area = (level.step / grid.spacing) ** 2  # costs are for a cell of the grid, whatever its pixels
    unary = _reference_costs(energy, level, stride, controls) * area
    unary += 1e-4 * (moves / grid.spacing).square().sum(1)  # where nothing shows, stay
    if energy.holds_first:
        unary[0] = _FORBIDDEN * moves.any(1)
    pairwise = controls.new_zeros(3, len(controls), *grid.shape, len(differences))
    _neighbour_costs(energy, level, stride, fields, pairwise[0])
    pairwise[0] *= area
    if len(controls) > 2 and any(energy.links):
        unit = stride * level.step
        wanted = flow - unit * _best_offsets(pairwise[0, :-1])
        # An offset that persists is an oblique structure's. Labels cannot reach far enough to stand that upright,
        # so they would align a few sections, tear one link apart, and begin again.
        allowed = steady(summed(wanted) + energy.floats * controls).diff(dim=0)
        pairwise[0, :-1] = _shifted(pairwise[0, :-1], (flow - allowed) / unit)
        flow = allowed if energy.floats else flow
    for axis in (1, 2):
        strain = (controls - controls.roll(-1, axis + 1)).movedim(1, -1)
        # The squared difference, less the part that no label changes
        pairwise[axis] = 2 * strain @ differences.T + differences.square().sum(1)
    pairwise[1:] *= energy.stiffness * _STRETCHING / grid.spacing**2
    still = torch.full_like(unary[..., 0], len(moves) // 2, dtype=torch.long)
    chosen = mrf.minimise(unary, pairwise, _entries(controls), still, _SWEEPS)
    return energy.settle(grid, Fields(controls + moves[chosen].movedim(-1, 1), flow))


def _reference_costs(energy: Energy, level: Level, stride: int, controls: Tensor) -> Tensor:
    costs = controls.new_zeros(len(controls), *controls.shape[2:], (2 * REACH + 1) ** 2)
    for index, (section, reference) in enumerate(zip(energy.sections, energy.references, strict=True)):
        if reference:
            pair = Pair.of(section, reference, level, controls[index], energy.softness)
            costs[index] = pair.shifted_costs(_offsets(REACH, stride), level.gather).movedim(0, -1)
    return costs


def _neighbour_costs(energy: Energy, level: Level, stride: int, fields: Fields, costs: Tensor) -> None:
    pool = functools.partial(level.gather, power=2)
    for index, first, second in energy.linked(fields, energy.links, level.detail):
        products = correlation.shifted_products(first, second, _offsets(2 * REACH, stride), pool)
        # One stain may be dark where the other is bright. Sections that share nothing are hardly linked.
        trust = (correlation.overall(first, second) / _DOUBTFUL).tanh()
        costs[index] = products.movedim(0, -1) * (-energy.links[index] * _NEIGHBOURS * trust)


def _best_offsets(costs: Tensor) -> Tensor:
    """From (links, rows, columns, differences) tables, return the (links, 2, rows, columns) of about least cost."""
    regional = blur(costs.movedim(-1, 1), 1.0)
    depth = (regional.amax(1, keepdim=True) - regional.amin(1, keepdim=True)).clamp_min(1e-6)
    return ((-20 * regional / depth).softmax(1).movedim(1, -1) @ _square(2 * REACH, costs)).movedim(-1, 1)


def _shifted(costs: Tensor, offsets: Tensor) -> Tensor:
    """Return tables in which no difference costs what ``offsets`` did."""
    side, reach = 4 * REACH + 1, 2 * REACH
    places = (_square(reach, costs) + offsets.movedim(1, -1).reshape(-1, 1, 2)).flip(-1)[:, None] / reach
    moved = functional.grid_sample(costs.reshape(-1, 1, side, side), places, padding_mode="border", align_corners=True)
    return moved.view_as(costs)


def _offsets(reach: int, stride: int) -> list[int]:
    return [stride * offset for offset in range(-reach, reach + 1)]


def _square(reach: int, like: Tensor) -> Tensor:
    return torch.cartesian_prod(*[like.new_tensor(_offsets(reach, 1))] * 2)


def _entries(like: Tensor) -> Tensor:
    """Return, for each two labels, which of the differences is the first less the second."""
    labels = _square(REACH, like)
    dy, dx = (labels[:, None] - labels + 2 * REACH).long().unbind(-1)
    return dy * (4 * REACH + 1) + dx
