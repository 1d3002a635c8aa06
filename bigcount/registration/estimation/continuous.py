"""Refine the labels' result by Gauss-Newton steps, in which all control points of all sections move at once.

Each term gives its gradient and curvature on a few points for each cell of the grid. The step solves the resulting
linear system by conjugate gradients.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.estimation import correlation, information
from bigcount.registration.estimation.correlation import Texture
from bigcount.registration.estimation.energy import Energy
from bigcount.registration.estimation.filters import blur
from bigcount.registration.estimation.grid import Grid, Level
from bigcount.registration.estimation.information import Pair
from bigcount.registration.estimation.tune import T

_POINTS_A_CELL = 3
_ITERATIONS = 40


def improve(energy: Energy, grid: Grid, steps: list[float], reference_step: float, controls: Tensor) -> Tensor:
    """Take one step. Neighbours are compared at each pixel size in ``steps``, since stains share different scales."""
    points = grid.at(grid.spacing / _POINTS_A_CELL)
    alone = _reference_pulls(energy, grid.at(reference_step), points, controls)
    between = controls.new_zeros(len(controls) - 1, *alone.shape[1:])
    for step in steps:
        _add_neighbour_pulls(energy, grid.at(step), points, controls, between)
    if T.get("flow"):
        steady = blur(between.movedim(0, -1)[..., None, :], T["flow"])[..., 0, :].movedim(-1, 0)
        steady = blur(steady, T.get("fs", 0))
        gy, gx, yy, yx, xx = steady.unbind(1)
        r = T.get("fr", 0.1) * (yy + xx).mean() / 2 + 1e-9
        yy, xx = yy + r, xx + r
        flow = torch.stack([xx * gy - yx * gx, yy * gx - yx * gy], 1) / (yy * xx - yx**2)[:, None]
        between[:, :2] -= _times(between[:, 2:], flow)
    # Lengths count in a share of the frame, so that the weights suit images of any size.
    weight = energy.stiffness / max(grid.extent) ** 2
    cells = max(grid.extent) / grid.spacing
    stretching, bending = weight * T.get("st", 2000), weight * T.get("be", 100) * cells**2
    damping = weight * T.get("da", 1e5) / cells**2
    free = controls.new_ones(len(controls), 1, 1, 1)
    free[0] = not energy.holds_first

    def regulariser(field: Tensor) -> Tensor:
        return stretching * _roughness(field, 1) + bending * _roughness(field, 2) + weight * T.get("th", 0) * cells**4 * _roughness(field, 3)

    def curvature(move: Tensor) -> Tensor:
        moved = points.displacement(move)
        forces = _spread(_times(alone[:, 2:], moved), _times(between[:, 2:], moved[:-1] - moved[1:]))
        return free * (points.gather(forces) + regulariser(move) + damping * move)

    gradient = points.gather(_spread(alone[:, :2].clone(), between[:, :2])) + regulariser(controls)
    own = alone[:, 2::2] + functional.pad(between[:, 2::2], [0] * 7 + [1]) + functional.pad(between[:, 2::2], [0] * 6 + [1, 0])
    diagonal = points.gather(own, 2) + 4 * stretching + 20 * bending + damping + 1e-9 + 112 * weight * T.get("th", 0) * cells**4
    move = _conjugate_gradients(curvature, -free * gradient, diagonal)
    return energy.settle(grid, controls + move)


def _reference_pulls(energy: Energy, level: Level, points: Level, controls: Tensor) -> Tensor:
    pool = level.pooling(points)
    pulls = controls.new_zeros(len(controls), 5, *points.pixels.shape[1:])
    for index, (section, reference) in enumerate(zip(energy.sections, energy.references, strict=True)):
        if reference:
            pulls[index] = information.pull(section, reference, level, controls[index], energy.softness, pool) * T.get("rw", 1.0)
    return pulls


def _add_neighbour_pulls(energy: Energy, level: Level, points: Level, controls: Tensor, pulls: Tensor) -> None:
    pool = level.pooling(points)
    window = round(max(T.get("win", correlation.WINDOW) * level.step / points.step, T.get("wmin", 1)), 1)

    @functools.lru_cache(2)
    def texture(index: int) -> Texture:
        return Texture.of(energy.sections[index], level.positions(controls[index]), level.step, pool)

    for index, gamma in enumerate(energy.links):
        if gamma:
            pulls[index] += gamma * T.get("g", 0.3) * correlation.pull(texture(index), texture(index + 1), pool, window)


def _times(curvatures: Tensor, moves: Tensor) -> Tensor:
    return (curvatures[:, :2] * moves[:, :1]).addcmul_(curvatures[:, 1:], moves[:, 1:])


def _spread(alone: Tensor, between: Tensor) -> Tensor:
    """Add what acts between two sections to the first, and take it from the second."""
    alone[:-1] += between
    alone[1:] -= between
    return alone


def _roughness(field: Tensor, order: int) -> Tensor:
    """Return the gradient of half the summed squares of the differences of an order, in the plane."""
    if not order:
        return field
    total = torch.zeros_like(field)
    for axis in (-2, -1):
        inner, length = _roughness(field.diff(dim=axis), order - 1), field.shape[axis] - 1
        total.narrow(axis, 0, length).sub_(inner)
        total.narrow(axis, 1, length).add_(inner)
    return total


def _conjugate_gradients(times: Callable[[Tensor], Tensor], goal: Tensor, diagonal: Tensor) -> Tensor:
    solution, residual = torch.zeros_like(goal), goal.clone()
    direction = residual / diagonal
    size = (residual * direction).sum()
    for _ in range(T.get("cg", _ITERATIONS)):
        response = times(direction)
        length = size / (direction * response).sum().clamp_min(1e-20)
        solution += length * direction
        residual -= length * response
        scaled, before = residual / diagonal, size
        size = (residual * scaled).sum()
        direction = scaled + size / before.clamp_min(1e-20) * direction
    return solution
