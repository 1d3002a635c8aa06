"""Deform a long stack in overlapping windows of sections, so that memory does not grow with its length.

::

    window 0   ████████████████▓▓▒▒░░
    window 1                   ░░▒▒▓▓██████████▓▓▒▒░░          Each fades into the next.
    window 2                                   ░░▒▒▓▓████████████████

The windows follow from the number of sections alone, so the answer does not depend on the workers.
"""

import itertools
import math

import numpy as np
import torch

from bigcount.blockwise.checkpoint import Arrays
from bigcount.registration.alignment import Settings
from bigcount.registration.estimation import correlation
from bigcount.registration.estimation.affines import scale_of, zoom
from bigcount.registration.estimation.deforming import SERIAL, deform
from bigcount.registration.estimation.energy import Energy, Fields
from bigcount.registration.estimation.grid import Grid
from bigcount.registration.estimation.information import Pair
from bigcount.registration.estimation.picture import Picture, View
from bigcount.registration.estimation.placing import Layout
from bigcount.registration.estimation.tasks import Tasks
from bigcount.registration.section import Section
from bigcount.registration.spline import Floats
from bigcount.registration.stack import Stack

_WINDOW, _OVERLAP = 36, 8
_LEAST_PIXELS_A_CELL = 12
_QUALITY_PIXELS = 256  # along the frame

#: A section, its affine, its reference if that is to be used, and whether it follows on from the one before
_Member = tuple[Section, Floats, Section | None, bool]


def grid_spacing(shape: tuple[int, int], settings: Settings) -> float:
    return max(max(shape) / settings.cells, _LEAST_PIXELS_A_CELL * _finest(shape, settings))


def deform_stack(tasks: Tasks, stack: Stack, layout: Layout, settings: Settings) -> dict[int, Arrays]:
    """Return, for each plane that takes part, its ``controls`` and three figures of ``quality``."""
    members: dict[int, _Member] = {}
    for z, section in enumerate(stack.sections):
        if section and (flag := layout.flags.get(z)) not in ("blank", "unrelated"):
            reference = stack.references[z] if stack.references and flag != "reference" else None
            members[z] = section, layout.affines[z], reference, flag != "break"
    is_serial = settings.method in SERIAL
    spans = _spans(len(members), 1 if is_serial else _OVERLAP)
    calls = [(list(members.values())[span], layout.shape, layout.magnification, settings) for span in spans]
    if is_serial:
        results: list[Arrays] = []
        for call in calls:
            results += tasks.map(
                "Deforming", _deform_window, [(*call, results[-1]["controls"][-1] if results else None)]
            )
    else:
        results = tasks.map("Deforming", _deform_window, [(*call, None) for call in calls])
    blended = {name: _blend(spans, [result[name] for result in results]) for name in results[0]}
    return {z: {name: values[i] for name, values in blended.items()} for i, z in enumerate(members)}


def _spans(count: int, overlap: int) -> list[slice]:
    windows = max(math.ceil((count - overlap) / (_WINDOW - overlap)), 1)
    cuts = np.linspace(0, count - overlap, windows + 1).round().astype(int).tolist()
    return [slice(start, stop + overlap) for start, stop in itertools.pairwise(cuts)]


def _blend(spans: list[slice], parts: list[Floats]) -> Floats:
    """A mean of deformations that cannot fold cannot fold either."""
    sums, totals = np.zeros((2, spans[-1].stop, *parts[0].shape[1:]), np.float32)
    for span, part in zip(spans, parts, strict=True):
        inward = np.arange(len(part)) + 0.5
        weights = np.minimum(inward, inward[::-1]).reshape(-1, *[1] * (part.ndim - 1)) ** 2
        sums[span] += weights * part
        totals[span] += weights
    blended: Floats = sums / totals
    return blended


def _finest(shape: tuple[int, int], settings: Settings) -> float:
    return max(max(shape) / settings.size, 1)


def _deform_window(
    device: torch.device,
    members: list[_Member],
    shape: tuple[int, int],
    magnification: float | None,
    settings: Settings,
    first: Floats | None,
) -> Arrays:
    finest = _finest(shape, settings)

    def view(section: Section, affine: Floats) -> View:
        return View(
            Picture(section, min(max(section.shape) / finest / scale_of(affine), 2 * settings.size), device), affine
        )

    energy = Energy(
        [view(section, affine) for section, affine, _, _ in members],
        [view(reference, zoom(1 / (magnification or 1))) if reference else None for _, _, reference, _ in members],
        [settings.gamma * follows for *_, follows in members[1:]],
        settings.stiffness,
        finest,
    )
    grid = Grid(shape, grid_spacing(shape, settings), device)
    fields = deform(settings.method, energy, grid, None if first is None else torch.tensor(first, device=device))
    return {"controls": fields.controls.cpu().numpy(), "quality": _quality(energy, grid, fields)}


def _quality(energy: Energy, grid: Grid, fields: Fields) -> Floats:
    """Return each section's correlation with its neighbours, before and after, and its NMI with its reference."""
    level, controls = grid.at(max(energy.finest, max(grid.extent) / _QUALITY_PIXELS)), fields.controls
    quality = np.full((len(controls), 3), np.nan)
    # Both figures allow for the tissue's own movement, or a curved object would seem poorly aligned.
    for column, moved in enumerate((Fields(0 * controls, fields.flow), fields) if energy.links else ()):
        pairs = energy.linked(moved, [1.0] * len(energy.links), level.detail)
        links = [correlation.overall(first, second).abs().item() for _, first, second in pairs]
        quality[:, column] = np.add([links[0], *links], [*links, links[-1]]) / 2
    for row, section, reference, own in zip(quality, energy.sections, energy.references, controls, strict=True):
        if reference:
            row[2] = Pair.of(section, reference, level, own, 0).nmi()
    return quality
