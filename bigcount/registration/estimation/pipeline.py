"""From a stack of sections to their transforms."""

import contextlib
import math
from pathlib import Path

import numpy as np

from bigcount.backend import choose_device
from bigcount.blockwise.checkpoint import Journal
from bigcount.blockwise.run import Runner
from bigcount.errors import BigcountError
from bigcount.progress import Progress
from bigcount.registration.alignment import Alignment, Placement, Settings
from bigcount.registration.estimation.affines import scale_of, shift
from bigcount.registration.estimation.linking import link
from bigcount.registration.estimation.placing import place
from bigcount.registration.estimation.tasks import Tasks
from bigcount.registration.estimation.windows import deform_stack, grid_spacing
from bigcount.registration.spline import control_count
from bigcount.registration.stack import Stack
from bigcount.registration.transform import Transform


def estimate(
    runner: Runner, stack: Stack, settings: Settings, *, device: str, work: Path | None, progress: Progress
) -> Alignment:
    """Pre-align the sections and deform them. Finished tasks are kept in ``work``, and taken from there."""
    if settings.method in ("references", "sequential") and not stack.references:
        raise BigcountError(f"--method {settings.method} needs references; pass --reference, or leave --method out.")
    devices = runner.on_each(lambda _: choose_device(device)).values()
    with contextlib.closing(Journal(work / "estimates.journal")) if work else contextlib.nullcontext() as journal:
        tasks = Tasks(runner, "cpu" if "cpu" in devices else "cuda", journal, progress)
        layout = place(stack, link(tasks, stack))
        deformed = deform_stack(tasks, stack, layout, settings)

    spacing = grid_spacing(layout.shape, settings)
    still = np.zeros((2, *(control_count(side, spacing) for side in layout.shape)), np.float32)
    placements = [Placement(None, "missing")] * len(stack.sections)
    for z, affine in layout.affines.items():
        found = deformed.get(z, {"controls": still, "quality": np.empty(0)})
        transform = Transform((shift(-0.5) @ affine @ shift(0.5))[:2], found["controls"], spacing)
        quality = [None if math.isnan(figure) else figure for figure in found["quality"].tolist()]
        placements[z] = Placement(transform, layout.flags.get(z), *quality)
    pixel = float(np.median([scale_of(layout.affines[z]) for z in deformed])) if stack.references else 1.0
    return Alignment(layout.shape, placements, pixel, layout.magnification)
