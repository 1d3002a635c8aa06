"""Minimise the energy from coarse to fine, for the paper's four methods."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bigcount.registration.estimation import continuous, discrete
from bigcount.registration.estimation.energy import Energy, Fields
from bigcount.registration.estimation.grid import Grid
from bigcount.registration.estimation.picture import View
from bigcount.registration.estimation.restain import find_softness

_HALVINGS = 2
_PIXELS_A_CELL = 16
_STRIDES = (2, 1)  # the longest label is a quarter of the grid's spacing, or a third on the smallest images
_STEPS = 6  # of the refinement, the first half without the finest pixels
_COARSEST, _REFERENCE_PIXELS = 200, 400  # along the frame: the fewest for neighbours, and the most for references
SERIAL = ("consecutive", "sequential")


def deform(method: str, energy: Energy, grid: Grid, first: Tensor | None) -> Fields:
    """Return each section's deformation. The two serial methods go on from those of the ``first``, if given."""
    controls = torch.zeros(len(energy.sections), 2, *grid.shape, device=grid.device)
    if method == "simultaneous":
        return _minimise(energy, grid)
    if method == "references":
        return _minimise(replace(energy, links=[0.0] * len(energy.links)), grid)
    if method in SERIAL:
        references = energy.references if method == "sequential" else [None] * len(controls)
        if first is not None:
            controls[0] = first
        elif references[0]:
            controls[0] = _minimise(
                replace(energy, sections=energy.sections[:1], references=references[:1], links=[]), grid
            ).controls
        for index, gamma in enumerate(energy.links):
            views = [_bent(energy.sections[index], grid, controls[index]), energy.sections[index + 1]]
            pair = replace(
                energy, sections=views, references=[None, references[index + 1]], links=[gamma], holds_first=True
            )
            controls[index + 1] = _minimise(pair, grid).controls[1]
    return Fields(controls, torch.zeros_like(controls[1:]))


def _bent(view: View, grid: Grid, controls: Tensor) -> View:
    return replace(view, bend=lambda step: grid.at(step).displacement(controls))


def _minimise(energy: Energy, finest: Grid) -> Fields:
    grid = replace(finest, spacing=finest.spacing * 2**_HALVINGS)
    controls = torch.zeros(len(energy.sections), 2, *grid.shape, device=grid.device)
    fields = Fields(controls, controls[1:])
    for halving in range(_HALVINGS + 1):
        if halving:
            grid, fields = grid.halved(), Fields(*map(grid.halve, fields))
        if halving == _HALVINGS:
            energy = _softened(energy, grid, fields.controls)
        level = grid.at(max(grid.spacing / _PIXELS_A_CELL, energy.finest))
        for stride in _STRIDES:
            fields = discrete.improve(energy, grid, level, stride, fields)

    side = max(grid.extent)
    steps = [
        energy.finest * 2**octave for octave in range(max(int(math.log2(side / energy.finest / _COARSEST)), 1) + 1)
    ]
    for number in range(_STEPS):
        if number == 2:  # what is left of the distortions no longer passes for blur
            energy = _softened(energy, grid, fields.controls)
        reference_step = max(energy.finest, min(energy.softness / 2.5, grid.spacing / 4), side / _REFERENCE_PIXELS)
        fields = continuous.improve(energy, grid, steps[number < _STEPS // 2 :], reference_step, fields)
    return fields


def _softened(energy: Energy, grid: Grid, controls: Tensor) -> Energy:
    triples = zip(energy.sections, energy.references, controls, strict=True)
    if not (pairs := [(section, reference, own) for section, reference, own in triples if reference]):
        return energy
    level = grid.at(max(energy.finest, max(grid.extent) / 256))
    return replace(energy, softness=find_softness(pairs[:: len(pairs) // 3 + 1], level))
