"""Minimise the energy from coarse to fine, for the paper's four methods."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bigcount.registration.estimation import continuous, discrete
from bigcount.registration.estimation.energy import Energy
from bigcount.registration.estimation.grid import Grid
from bigcount.registration.estimation.information import find_softness
from bigcount.registration.estimation.picture import View
from bigcount.registration.estimation.tune import T

_HALVINGS = 2
_PIXELS_A_CELL = 16
_STRIDES = (2, 1)
_LONGEST_LABEL = 0.4  # of the grid's spacing
_COARSEST = 60  # pixels along the frame, in the refinement
_SCHEDULE = (1, 1, 1, 0, 0, 0)  # for each step of the refinement, how many of the finest octaves it leaves out
SERIAL = ("consecutive", "sequential")


def deform(method: str, energy: Energy, grid: Grid, first: Tensor | None) -> Tensor:
    """Return each section's control points. The two serial methods go on from those of the ``first``, if given."""
    controls = torch.zeros(len(energy.sections), 2, *grid.shape, device=grid.device)
    if method == "simultaneous":
        controls = _minimise(energy, grid)
    elif method in ("references", "sequential") and any(energy.references):
        controls = _minimise(replace(energy, links=[0.0] * len(energy.links)), grid)
    if method in SERIAL:
        if first is not None:
            controls[0] = first
        for index, gamma in enumerate(energy.links):
            views = [_bent(energy.sections[each], grid, controls[each]) for each in (index, index + 1)]
            pair = replace(energy, sections=views, references=[None] * 2, links=[gamma], holds_first=True)
            controls[index + 1] = grid.unfolded(controls[index + 1] + _minimise(pair, grid)[1])
    return controls


def _bent(view: View, grid: Grid, controls: Tensor) -> View:
    return replace(view, bend=lambda step: grid.at(step).displacement(controls))


def _minimise(energy: Energy, finest: Grid) -> Tensor:
    grid = replace(finest, spacing=finest.spacing * 2**_HALVINGS)
    controls = torch.zeros(len(energy.sections), 2, *grid.shape, device=grid.device)
    for halving in range(_HALVINGS + 1):
        if halving:
            grid, controls = grid.halved(), grid.halve(controls)
        level = grid.at(max(grid.spacing / T.get("ppc", _PIXELS_A_CELL), energy.finest))
        for stride in T.get("strides", _STRIDES):
            if discrete.REACH * stride * level.step <= _LONGEST_LABEL * grid.spacing:
                controls = discrete.improve(energy, grid, level, stride, controls)
        if halving < _HALVINGS:
            energy = _softened(energy, grid, controls)
    octaves = max(math.floor(math.log2(max(grid.extent) / energy.finest / T.get("coarsest", _COARSEST))), 0)
    steps = [energy.finest * 2**octave for octave in range(octaves + 1)]
    for number, skipped in enumerate(T.get("sched", _SCHEDULE)):
        if number == 2:
            energy = _softened(energy, grid, controls)
        controls = continuous.improve(energy, grid, steps[min(skipped, octaves) :], _reference_step(energy, grid), controls)
    if T.get("v"): print(energy.softness, _reference_step(energy, grid))
    return controls


def _reference_step(energy: Energy, grid: Grid) -> float:
    return max(energy.finest, min(energy.softness / T.get("rs", 1.5), grid.spacing / 4), max(grid.extent) / 400)


def _softened(energy: Energy, grid: Grid, controls: Tensor) -> Energy:
    pairs = [(one, other, own) for one, other, own in zip(energy.sections, energy.references, controls, strict=True) if other]
    if not pairs:
        return energy
    level = grid.at(max(energy.finest, max(grid.extent) / 256))
    return replace(energy, softness=T.get("soft") or find_softness(pairs[:: len(pairs) // 3 + 1], level))
