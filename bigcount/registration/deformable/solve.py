"""Minimise the energy from coarse to fine, by each of the paper's four methods.

A long stack is deformed in overlapping windows of sections, so that memory does not grow with its length::

    window 0   ████████████████▓▓▒▒░░
    window 1                   ░░▒▒▓▓██████████▓▓▒▒░░          Each fades into the next.
    window 2                                   ░░▒▒▓▓████████████████

The windows follow from the number of sections alone, so the answer does not depend on the workers.
"""

import itertools
import math
import numbers
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bigcount.blockwise.checkpoint import Arrays
from bigcount.errors import BigcountError
from bigcount.registration.affine.stack import Layout
from bigcount.registration.deformable.gauss_newton import refine
from bigcount.registration.deformable.grid import Energy, Fields, Grid
from bigcount.registration.deformable.mrf import choose_displacements
from bigcount.registration.deformable.similarity import BinnedPair, find_blur_sigma
from bigcount.registration.images import ImagePyramid, View, correlation
from bigcount.registration.sections import Section, Stack
from bigcount.registration.tasks import Tasks
from bigcount.registration.transforms import Floats, scale_of, scaling

METHODS = ("simultaneous", "references", "consecutive", "sequential", "affine")
SERIAL = ("consecutive", "sequential")
_SIZES, _CELLS = (64, 2048), (2, 64)

_WINDOW, _OVERLAP = 36, 8
_LEAST_PIXELS_A_CELL = 12
_QUALITY_PIXELS = 256  # along the frame, on which figures and blur are measured
_HALVINGS = 2
_PIXELS_A_CELL = 16
_STRIDES = (2, 1)  # the longest label is a quarter of the grid's spacing, or a third on the smallest images
_STEPS = 6  # of the refinement, the first half without the finest pixels
_COARSEST, _REFERENCE_PIXELS = 200, 400  # along the frame: the fewest for neighbours, and the most for references

#: A section, its affine, its reference if that is to be used, and whether it follows on from the one before
_Member = tuple[Section, Floats, Section | None, bool]


@dataclass(frozen=True)
class RegistrationOptions:
    """The method and the weights of a registration, which are checked when they are given."""

    method: str = "simultaneous"
    gamma: float = 1.0  #: the paper's γ, the neighbours' weight against the references'; 1 is the tuned default
    stiffness: float = 1.0  #: the paper's λ, the weight of the regulariser; 1 is the tuned default
    cells: int = 24  #: of the finest grid of control points, along the volume's longer side
    size: int = 768  #: the most pixels along that side while fields are estimated

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise BigcountError(f"There is no method {self.method!r}; choose one of {', '.join(METHODS)}.")
        for option, weight in (("--gamma", self.gamma), ("--lambda", self.stiffness)):
            if not (isinstance(weight, numbers.Real) and math.isfinite(weight) and 0 <= weight <= 1e6):
                raise BigcountError(f"{option} must be a number from 0 to a million, not {weight}.")
        for option, value, (least, most) in (("--cells", self.cells, _CELLS), ("--size", self.size, _SIZES)):
            if not (isinstance(value, numbers.Integral) and least <= value <= most):
                raise BigcountError(f"{option} must be a whole number from {least} to {most}, not {value}.")


def grid_spacing(shape: tuple[int, int], options: RegistrationOptions) -> float:
    """Return the distance between the finest control points, in the pixels of a volume of ``shape``."""
    return max(max(shape) / options.cells, _LEAST_PIXELS_A_CELL * _finest(shape, options))


def deform_stack(tasks: Tasks, stack: Stack, layout: Layout, options: RegistrationOptions) -> dict[int, Arrays]:
    """Deform the placed sections, and return by plane their ``controls`` and three figures of ``quality``."""
    members: dict[int, _Member] = {}
    for z, section in enumerate(stack.sections):
        if section and (flag := layout.flags.get(z)) not in ("blank", "unrelated"):
            reference = stack.references[z] if stack.references and flag != "reference" else None
            members[z] = section, layout.affines[z], reference, flag != "break"
    is_serial = options.method in SERIAL
    spans = _spans(len(members), 1 if is_serial else _OVERLAP)
    calls = [(list(members.values())[span], layout.shape, layout.magnification, options) for span in spans]
    if is_serial:
        results: list[Arrays] = []
        for call in calls:
            first = results[-1]["controls"][-1] if results else None
            results += tasks.map("Deforming", _deform_window, [(*call, first)])
    else:
        results = tasks.map("Deforming", _deform_window, [(*call, None) for call in calls])
    blended = {name: _blend(spans, [result[name] for result in results]) for name in results[0]}
    return {z: {name: values[i] for name, values in blended.items()} for i, z in enumerate(members)}


def _spans(count: int, overlap: int) -> list[slice]:
    windows = max(math.ceil((count - overlap) / (_WINDOW - overlap)), 1)
    cuts = np.linspace(0, count - overlap, windows + 1).round().astype(int).tolist()
    return [slice(start, stop + overlap) for start, stop in itertools.pairwise(cuts)]


def _blend(spans: list[slice], parts: list[Floats]) -> Floats:
    """Fade the windows into each other. A mean of deformations that cannot fold cannot fold either."""
    sums, totals = np.zeros((2, spans[-1].stop, *parts[0].shape[1:]), np.float32)
    for span, part in zip(spans, parts, strict=True):
        inward = np.arange(len(part)) + 0.5
        weights = np.minimum(inward, inward[::-1]).reshape(-1, *[1] * (part.ndim - 1)) ** 2
        sums[span] += weights * part
        totals[span] += weights
    blended: Floats = sums / totals
    return blended


def _finest(shape: tuple[int, int], options: RegistrationOptions) -> float:
    return max(max(shape) / options.size, 1)


def _deform_window(
    device: torch.device,
    members: list[_Member],
    shape: tuple[int, int],
    magnification: float | None,
    options: RegistrationOptions,
    first: Floats | None,
) -> Arrays:
    finest = _finest(shape, options)

    def view(section: Section, affine: Floats) -> View:
        longest = min(max(section.shape) / finest / scale_of(affine), 2 * options.size)
        return View(ImagePyramid(section, longest, device), affine)

    energy = Energy(
        [view(section, affine) for section, affine, _, _ in members],
        [view(reference, scaling(1 / (magnification or 1))) if reference else None for _, _, reference, _ in members],
        [options.gamma * follows for *_, follows in members[1:]],
        options.stiffness,
        finest,
    )
    grid = Grid(shape, grid_spacing(shape, options), device)
    fields = deform(options.method, energy, grid, None if first is None else torch.tensor(first, device=device))
    return {"controls": fields.controls.cpu().numpy(), "quality": _quality(energy, grid, fields)}


def _quality(energy: Energy, grid: Grid, fields: Fields) -> Floats:
    """Return each section's correlation with its neighbours, before and after, and its NMI with its reference."""
    level, controls = grid.at(max(energy.finest, max(grid.extent) / _QUALITY_PIXELS)), fields.controls
    quality = np.full((len(controls), 3), np.nan)
    # Both figures allow for the tissue's own movement, or a curved object would seem poorly aligned.
    for column, moved in enumerate((Fields(0 * controls, fields.flow), fields) if energy.links else ()):
        pairs = energy.linked(moved, [1.0] * len(energy.links), level.detail)
        links = [correlation(first, second).abs().item() for _, first, second in pairs]
        quality[:, column] = np.add([links[0], *links], [*links, links[-1]]) / 2
    for row, section, reference, own in zip(quality, energy.sections, energy.references, controls, strict=True):
        if reference:
            row[2] = BinnedPair.of(section, reference, level, own, 0).nmi()
    return quality


def deform(method: str, energy: Energy, grid: Grid, first: Tensor | None) -> Fields:
    """Return each section's deformation by ``method``. A serial one goes on from ``first``'s controls, if given."""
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
            alone = replace(energy, sections=energy.sections[:1], references=references[:1], links=[])
            controls[0] = _minimise(alone, grid).controls
        for index, gamma in enumerate(energy.links):
            views = [_deformed(energy.sections[index], grid, controls[index]), energy.sections[index + 1]]
            pair = replace(energy, sections=views, references=[None, references[index + 1]], links=[gamma])
            controls[index + 1] = _minimise(replace(pair, holds_first=True), grid).controls[1]
    return Fields(controls, torch.zeros_like(controls[1:]))


def _deformed(view: View, grid: Grid, controls: Tensor) -> View:
    return replace(view, deformation=lambda step: grid.at(step).displacement(controls))


def _minimise(energy: Energy, finest: Grid) -> Fields:
    """Choose labels on three grids, each twice as fine as the last, and then refine on the finest."""
    grid = replace(finest, spacing=finest.spacing * 2**_HALVINGS)
    controls = torch.zeros(len(energy.sections), 2, *grid.shape, device=grid.device)
    fields = Fields(controls, controls[1:])
    for halving in range(_HALVINGS + 1):
        if halving:
            grid, fields = grid.halved(), Fields(*map(grid.subdivide_controls, fields))
        if halving == _HALVINGS:
            energy = _with_blur_sigma(energy, grid, fields.controls)
        level = grid.at(max(grid.spacing / _PIXELS_A_CELL, energy.finest))
        for stride in _STRIDES:
            fields = choose_displacements(energy, grid, level, stride, fields)

    side = max(grid.extent)
    octaves = max(int(math.log2(side / energy.finest / _COARSEST)), 1)
    steps = [energy.finest * 2**octave for octave in range(octaves + 1)]
    for number in range(_STEPS):
        if number == 2:  # what is left of the distortions no longer passes for blur
            energy = _with_blur_sigma(energy, grid, fields.controls)
        reference_step = max(energy.finest, min(energy.blur_sigma / 2.5, grid.spacing / 4), side / _REFERENCE_PIXELS)
        fields = refine(energy, grid, steps[number < _STEPS // 2 :], reference_step, fields)
    return fields


def _with_blur_sigma(energy: Energy, grid: Grid, controls: Tensor) -> Energy:
    triples = zip(energy.sections, energy.references, controls, strict=True)
    if not (pairs := [(section, reference, own) for section, reference, own in triples if reference]):
        return energy
    level = grid.at(max(energy.finest, max(grid.extent) / _QUALITY_PIXELS))
    return replace(energy, blur_sigma=find_blur_sigma(pairs[:: len(pairs) // 3 + 1], level))
