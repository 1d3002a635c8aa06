"""Refine the labels' result by Gauss-Newton steps, in which all control points of all sections move at once.

Each term gives its derivatives, a gradient (y, x) and a Hessian (yy, yx, xx), on a few points for each cell of the
grid. A step solves the resulting linear system by conjugate gradients.
"""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from bigcount.registration.deformable.grid import Energy, Fields, Grid, Level
from bigcount.registration.deformable.similarity import WINDOW, IntensityFit, Texture, correlation_gradient_and_hessian
from bigcount.registration.images import View, blur, correlation

_POINTS_A_CELL = 3
_ITERATIONS = 40
# The weights at γ = λ = 1, for lengths in sides of the frame
_NEIGHBOURS, _STRETCHING, _BENDING, _DAMPING = 0.2, 2000.0, 200.0, 1e5
_ENOUGH, _COARSE = 0.4, 12.0  # a correlation; and the weight of coarser pixels, of which there are fewer
_FLOW_SECTIONS = 3.0  # σ along the stack


def refine(energy: Energy, grid: Grid, steps: list[float], reference_step: float, fields: Fields) -> Fields:
    """Take one Gauss-Newton step. Neighbours are compared at each pixel size in ``steps``."""
    controls = fields.controls
    points = grid.at(grid.spacing / _POINTS_A_CELL)
    alone = _reference_derivatives(energy, grid.at(reference_step), points, controls)
    between = torch.zeros_like(alone[1:])
    for step in steps:
        shared = _add_neighbour_derivatives(energy, energy.links, grid.at(step), points, fields, between)
    # Fine detail places sections best. Where they share little of it, as distant ones do, coarser features decide.
    lacking = [gamma * _COARSE * max(1 - rho / _ENOUGH, 0) for gamma, rho in zip(energy.links, shared, strict=True)]
    for factor in (2, 4) if any(lacking) else ():
        _add_neighbour_derivatives(energy, lacking, grid.at(factor * steps[-1]), points, fields, between)
    if any(energy.references) and len(between) > 1:
        between[:, :2] -= _times(between[:, 2:], _steady_flow(between))

    side = max(grid.extent)
    cells = side / grid.spacing
    stretching = _STRETCHING * energy.stiffness / side**2
    bending = _BENDING * energy.stiffness * (cells / side) ** 2
    damping = _DAMPING / (cells * side) ** 2
    free = controls.new_ones(len(controls), 1, 1, 1)
    free[0] = not energy.holds_first

    def regulariser(field: Tensor) -> Tensor:
        return _roughness(field, lambda slopes: stretching * slopes + bending * _roughness(slopes, torch.positive))

    def curvature(move: Tensor) -> Tensor:
        moved = points.displacement(move)
        forces = _spread(_times(alone[:, 2:], moved), _times(between[:, 2:], moved[:-1] - moved[1:]), -1)
        return free * (points.gather(forces) + regulariser(move) + damping * move)

    gradient = points.gather(_spread(alone[:, :2].clone(), between[:, :2], -1)) + regulariser(controls)
    diagonal = points.gather(_spread(alone[:, 2::2].clone(), between[:, 2::2], 1), 2)
    move = _conjugate_gradients(curvature, -free * gradient, diagonal + 4 * stretching + 20 * bending + damping)
    return energy.constrain(grid, Fields(controls + move, fields.flow))


def _reference_derivatives(energy: Energy, level: Level, points: Level, controls: Tensor) -> Tensor:
    pool = level.pooling(points)
    derivatives = controls.new_zeros(len(controls), 5, *points.pixels.shape[1:])
    before, alike = None, []
    for index, (section, reference) in enumerate(zip(energy.sections, energy.references, strict=True)):
        if reference:
            fit = IntensityFit.of(section, reference, level, controls[index], energy.blur_sigma)
            derivatives[index], errors = fit.gradient_and_hessian(pool)
            if before is not None and energy.links[index - 1]:
                alike.append(correlation(errors, before).item())
            before = errors
    # Linked sections pool their references' evidence. But an error that recurs in each of them is one error.
    recurring = min(max(statistics.median(alike or [0]), 0), 0.9)
    return derivatives * ((1 - recurring) / (1 + recurring))


def _add_neighbour_derivatives(
    energy: Energy, links: list[float], level: Level, points: Level, fields: Fields, derivatives: Tensor
) -> list[float]:
    """Add the neighbours' term to ``derivatives``, and return each section's correlation with the next."""
    pool = level.pooling(points)
    window = round(max(WINDOW * level.step / points.step, 2), 1)

    def texture(section: View, controls: Tensor) -> Texture:
        return Texture.of(section, level.positions(controls), level.step, pool)

    shared = [0.0] * len(links)
    for index, first, second in energy.linked(fields, links, texture):
        derivatives[index] += links[index] * _NEIGHBOURS * correlation_gradient_and_hessian(first, second, pool, window)
        shared[index] = correlation(first.values, second.values).abs().item()
    return shared


def _steady_flow(derivatives: Tensor) -> Tensor:
    """Return the offset that persists from section to section. It is an oblique structure's, and no distortion."""
    along = blur(derivatives.flatten(1), _FLOW_SECTIONS, across=0).view_as(derivatives)
    y, x, yy, yx, xx = blur(along, 1.0).unbind(1)
    doubt = 0.015 * (yy + xx).mean() + 1e-9
    yy, xx = yy + doubt, xx + doubt
    return torch.stack([xx * y - yx * x, yy * x - yx * y], 1) / (yy * xx - yx**2)[:, None]


def _times(curvatures: Tensor, moves: Tensor) -> Tensor:
    return (curvatures[:, :2] * moves[:, :1]).addcmul_(curvatures[:, 1:], moves[:, 1:])


def _spread(alone: Tensor, between: Tensor, sign: int) -> Tensor:
    """Add what acts between two sections to the first, and with ``sign`` to the second."""
    alone[:-1] += between
    alone[1:].add_(between, alpha=sign)
    return alone


def _roughness(field: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the gradient of a cost on the differences in the plane, whose own gradient ``weigh`` gives."""
    total = torch.zeros_like(field)
    for axis in (-2, -1):
        weighed, length = weigh(field.diff(dim=axis)), field.shape[axis] - 1
        total.narrow(axis, 0, length).sub_(weighed)
        total.narrow(axis, 1, length).add_(weighed)
    return total


def _conjugate_gradients(times: Callable[[Tensor], Tensor], goal: Tensor, diagonal: Tensor) -> Tensor:
    solution, residual = torch.zeros_like(goal), goal.clone()
    direction = residual / diagonal
    size = (residual * direction).sum()
    for _ in range(_ITERATIONS):
        response = times(direction)
        length = size / (direction * response).sum().clamp_min(1e-20)
        solution += length * direction
        residual -= length * response
        scaled, before = residual / diagonal, size
        size = (residual * scaled).sum()
        direction = scaled + size / before.clamp_min(1e-20) * direction
    return solution
