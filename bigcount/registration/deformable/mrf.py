"""The paper's discrete optimisation: a Markov random field in which every control point picks a displacement.

::

    section i + 1    ·───·───·
                     ┊   ┊   ┊     ┊ Θ_C, the correlation between neighbours
    section i        ·───·───·     ─ Θ_S, the regulariser
                                   · Θ_R, the information shared with the reference

Both kinds of edge cost depend only on the difference of their two labels. That keeps the tables small, and stops
two sections from sliding together toward easier texture.

The solver is Kolmogorov's sequential tree-reweighted message passing (TRW-S). It does not need submodular costs, and
is exact on a chain. It visits the nodes in order, and then in reverse. Nodes whose coordinates have the same sum
share no edge, so each such diagonal is updated at once.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bigcount.registration.deformable.grid import Energy, Fields, Grid, Level, cumulative_flow, trend_of_fields
from bigcount.registration.deformable.similarity import BinnedPair, shifted_products
from bigcount.registration.images import blur, correlation

REACH = 2  #: labels are a square of 5 × 5 displacements
_SWEEPS = 2
_NEIGHBOURS, _STRETCHING = 4.0, 2.0  # the weights at γ = λ = 1
_DOUBTFUL = 0.1  # a correlation
_FORBIDDEN = 1e6


def choose_displacements(energy: Energy, grid: Grid, level: Level, stride: int, fields: Fields) -> Fields:
    """Move the control points by one round of labels, which are ``stride`` of the level's pixels apart."""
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
        allowed = trend_of_fields(cumulative_flow(wanted) + energy.is_unanchored * controls).diff(dim=0)
        pairwise[0, :-1] = _shifted(pairwise[0, :-1], (flow - allowed) / unit)
        flow = allowed if energy.is_unanchored else flow
    for axis in (1, 2):
        strain = (controls - controls.roll(-1, axis + 1)).movedim(1, -1)
        # The squared difference, less the part that no label changes
        pairwise[axis] = 2 * strain @ differences.T + differences.square().sum(1)
    pairwise[1:] *= energy.stiffness * _STRETCHING / grid.spacing**2
    still = torch.full_like(unary[..., 0], len(moves) // 2, dtype=torch.long)
    chosen = minimise(unary, pairwise, _entries(controls), still, _SWEEPS)
    return energy.constrain(grid, Fields(controls + moves[chosen].movedim(-1, 1), flow))


def _reference_costs(energy: Energy, level: Level, stride: int, controls: Tensor) -> Tensor:
    costs = controls.new_zeros(len(controls), *controls.shape[2:], (2 * REACH + 1) ** 2)
    for index, (section, reference) in enumerate(zip(energy.sections, energy.references, strict=True)):
        if reference:
            pair = BinnedPair.of(section, reference, level, controls[index], energy.blur_sigma)
            costs[index] = pair.shifted_costs(_offsets(REACH, stride), level.gather).movedim(0, -1)
    return costs


def _neighbour_costs(energy: Energy, level: Level, stride: int, fields: Fields, costs: Tensor) -> None:
    pool = functools.partial(level.gather, power=2)
    for index, first, second in energy.linked(fields, energy.links, level.detail):
        products = shifted_products(first, second, _offsets(2 * REACH, stride), pool)
        # One stain may be dark where the other is bright. Sections that share nothing are hardly linked.
        trust = (correlation(first, second) / _DOUBTFUL).tanh()
        costs[index] = products.movedim(0, -1) * (-energy.links[index] * _NEIGHBOURS * trust)


def _best_offsets(costs: Tensor) -> Tensor:
    """Return the (links, 2, rows, columns) soft argmin of (links, rows, columns, differences) costs."""
    regional = blur(costs.movedim(-1, 1), 1.0)
    depth = (regional.amax(1, keepdim=True) - regional.amin(1, keepdim=True)).clamp_min(1e-6)
    return ((-20 * regional / depth).softmax(1).movedim(1, -1) @ _square(2 * REACH, costs)).movedim(-1, 1)


def _shifted(costs: Tensor, offsets: Tensor) -> Tensor:
    """Shift the tables of costs, so that a difference of zero costs what ``offsets`` did."""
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


def minimise(unary: Tensor, pairwise: Tensor, entries: Tensor, start: Tensor, sweeps: int) -> Tensor:
    """Return labels from ``solve_trws`` and a pass over alternate layers, never worse than those of ``start``.

    Where edges along the first axis care only for the difference of their labels, many labellings are nearly as
    good, and ``solve_trws`` may piece together parts of several. So every other layer is then solved again while
    the rest are held, which leaves no such choice.
    """
    cost = functools.partial(total_cost, unary, pairwise, entries)
    best = min(start, solve_trws(unary, pairwise, entries, sweeps), key=cost)
    for parity in range(min(len(unary), 2)):
        given = unary.clone()
        given[:-1] += pairwise[0, :-1].gather(-1, entries.T[best[1:]])
        given[1:] += pairwise[0, :-1].gather(-1, entries[best[:-1]])
        trial = best.clone()
        trial[parity::2] = solve_trws(given[parity::2], pairwise[1:, parity::2], entries, sweeps)
        best = min(best, trial, key=cost)
    return best


def solve_trws(unary: Tensor, pairwise: Tensor, entries: Tensor, sweeps: int) -> Tensor:
    """Return a label for each node of a grid: the labelling of least cost that any sweep of TRW-S found.

    Parameters
    ----------
    unary
        (*grid, labels): each node's cost of each label.
    pairwise
        (axes, *grid, costs): the costs on the edge from each node to the next along each axis. Those of the last
        nodes along that axis are ignored. With fewer axes than the grid has, its first ones have no edges.
    entries
        (labels, labels): which of an edge's costs is paid for the labels of its first and its second node.
    """
    *shape, labels = unary.shape
    nodes, device = math.prod(shape), unary.device
    axes = range(len(shape) - len(pairwise), len(shape))
    places = np.indices(shape).reshape(len(shape), nodes)[axes]
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in axes])
    has_next, has_previous = places < np.array(shape)[axes, None] - 1, places > 0
    # Each node's costs are shared evenly among the chains that pass through it.
    chains = torch.tensor(np.maximum(has_next.sum(0), has_previous.sum(0)).clip(1), device=device)[:, None]
    levels = places.sum(0)
    diagonals = np.split(np.argsort(levels, kind="stable"), np.cumsum(np.bincount(levels))[:-1])

    def edges(diagonal: NDArray[Any], exists: NDArray[Any], sign: int) -> list[Tensor]:
        axes, rows = np.nonzero(exists[:, diagonal])
        sources = diagonal[rows]
        targets = sources + sign * strides[axes]
        found = (diagonal, rows, targets, axes * nodes + np.minimum(sources, targets))
        return [torch.tensor(part, device=device) for part in found]

    forward = [edges(diagonal, has_next, 1) for diagonal in diagonals]
    backward = [edges(diagonal, has_previous, -1) for diagonal in reversed(diagonals)]
    costs = pairwise.reshape(len(axes) * nodes, -1)
    beliefs = unary.reshape(nodes, labels).clone()
    onward, back = beliefs.new_zeros(2, len(costs), labels)

    def send(order: list[list[Tensor]], table: Tensor, messages: Tensor, answers: Tensor) -> None:
        for diagonal, rows, targets, edge in order:
            source = (beliefs[diagonal] / chains[diagonal])[rows] - answers[edge]
            message = costs[edge].index_select(1, table).view(-1, labels, labels).add_(source[:, :, None]).amin(1)
            message -= message.amin(1, keepdim=True)
            beliefs.index_put_((targets,), message - messages[edge], accumulate=True)
            messages[edge] = message

    def decode() -> Tensor:
        """Fix the nodes in turn. The message from a fixed node gives way to the edge's true cost."""
        given, chosen = beliefs.clone(), torch.empty(nodes, dtype=torch.long, device=device)
        for diagonal, rows, targets, edge in forward:
            chosen[diagonal] = best = given[diagonal].argmin(1)
            paid = costs[edge[:, None], entries[best[rows]]]
            given.index_put_((targets,), paid - onward[edge], accumulate=True)
        return chosen.view(shape)

    found = []
    for _ in range(sweeps):
        send(forward, entries.flatten(), onward, back)
        send(backward, entries.T.flatten(), back, onward)
        found.append(decode())
    return min(found, key=lambda chosen: total_cost(unary, pairwise, entries, chosen))


def total_cost(unary: Tensor, pairwise: Tensor, entries: Tensor, chosen: Tensor) -> float:
    """Return the sum of the costs of the ``chosen`` labels, on the nodes and on the edges."""
    total = unary.gather(-1, chosen[..., None]).double().sum()
    for axis, costs in enumerate(pairwise, chosen.ndim - len(pairwise)):
        length = chosen.shape[axis] - 1
        entry = entries[chosen.narrow(axis, 0, length), chosen.narrow(axis, 1, length)]
        total += costs.narrow(axis, 0, length).gather(-1, entry[..., None]).double().sum()
    return total.item()
