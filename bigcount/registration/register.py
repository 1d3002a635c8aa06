"""From serial sections to a folder with their volume, its transforms and a report."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import WAIT_SECONDS
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis, per_axis
from bigcount.io.output import (
    REGISTRATION,
    REPORT,
    SECTIONS,
    SUMMARY,
    TRANSFORMS,
    VOLUME,
    OutputFolder,
    local_path,
    summary_text,
)
from bigcount.io.remote import without_credentials
from bigcount.io.tables import write_sheet
from bigcount.registration.affine.pairwise import match_stack
from bigcount.registration.affine.stack import place_sections
from bigcount.registration.deformable.solve import RegistrationOptions, deform_stack, grid_spacing
from bigcount.registration.report import announce_flags, announce_input, render_report, side_views, summarise, tabulate
from bigcount.registration.sections import PixelFormat, Stack, open_stack, stated_spacing
from bigcount.registration.tasks import Tasks
from bigcount.registration.transforms import (
    Alignment,
    Placement,
    SavedTransforms,
    Transform,
    control_count,
    scale_of,
    translation,
)
from bigcount.registration.warp import discard_warps, require_shared, warp_stack
from bigcount.text import Progress, show

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Registration:
    """What ``register`` wrote. It can be given wherever the path of its folder can."""

    path: Path  #: the output folder
    volume: Path  #: the OME-Zarr image in it
    alignment: Alignment
    table: pd.DataFrame  #: as ``sections.csv``
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def register(
    sections: Any,
    out: str | os.PathLike[str],
    *,
    reference: Any = None,
    method: str = RegistrationOptions.method,
    gamma: float = RegistrationOptions.gamma,
    stiffness: float = RegistrationOptions.stiffness,
    cells: int = RegistrationOptions.cells,
    size: int = RegistrationOptions.size,
    spacing: PerAxis | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    wait: float = WAIT_SECONDS,
    progress: Progress = False,
) -> Registration:
    """Rebuild a volume from serial sections.

    Parameters
    ----------
    sections
        A folder of PNG, JPEG or TIFF images, one volume that ``count`` reads, an array of (z, y, x) or
        (z, y, x, channel), or a list of paths and arrays in cutting order, with None for a lost section.
    out
        The folder for the results. Calling again with the same folder finishes a run that was stopped.
    reference
        Block-face images, one for each section, in any of the same forms.
    method
        ``"simultaneous"``, ``"references"``, ``"consecutive"``, ``"sequential"`` or ``"affine"``.
    gamma, stiffness
        The paper's γ and λ: the weights of the neighbours and of the regulariser.
    cells, size
        The cells of the finest grid of control points, and the most pixels while fields are estimated, both along
        the volume's longer side.
    spacing
        The distance between planes and the sections' pixel size in µm, (z, y, x). By default, what the files state.
    device
        ``"auto"``, ``"cpu"`` or ``"cuda"``.
    workers, scheduler, client
        The number of threads, or else a dask cluster whose workers all reach the input and ``out``.
    wait
        How many seconds to wait for that cluster.
    progress
        True for bars on standard error, or a function that takes a step's name, the work done and the total.

    Returns
    -------
    Registration
        The paths of the folder and its volume, each plane's transform, the table of planes and the summary.

    Raises
    ------
    BigcountError
        If the input, an option or the folder cannot be used.
    """
    options = RegistrationOptions(method, gamma, stiffness, cells, size)
    cluster = Cluster(device, workers, scheduler, client, wait)
    given_um = None if spacing is None else per_axis("--spacing", spacing)
    path, stack = local_path(out), open_stack(sections, reference)
    if sum(map(bool, stack.sections)) < 2:
        raise BigcountError("There is only one section; give two or more, each in a file or a plane of its own.")
    pixel_format, spacing_um = PixelFormat.of(stack.sections), given_um or stated_spacing(stack.sections)
    folder = OutputFolder(path, REGISTRATION)
    folder.check(*stack.paths)
    announce_input(stack, pixel_format, spacing_um)

    with folder.locked() as output, cluster.start() as runner:
        require_shared(runner, output.work)
        alignment = estimate(Tasks(runner, output.work, progress), stack, options)
        saved = _to_save(stack, alignment, spacing_um)
        announce_flags(rows := tabulate(stack, saved))
        logger.info("Volume    %s voxels (z, y, x)", show((len(rows), *map(int, alignment.shape))))
        warped = warp_stack(runner, stack.sections, saved, pixel_format, output.work, progress)
        views = side_views(runner, stack.sections, alignment, warped.pyramid, pixel_format)
        inputs = {"input": _name(sections), "reference": _name(reference)}
        summary = summarise(inputs, asdict(options), runner.device, saved, pixel_format, warped)
        results: dict[str, Callable[[Path], object] | Path] = {
            VOLUME: warped.pyramid.folder,
            TRANSFORMS: lambda file: file.write_bytes(saved.to_bytes()),
            SECTIONS: lambda file: write_sheet(file, rows),
            REPORT: lambda file: file.write_text(render_report(summary, rows, views), encoding="utf-8"),
            SUMMARY: lambda file: file.write_text(summary_text(summary)),
        }
        output.write(results)
        discard_warps(output.work)
    return Registration(path, path / VOLUME, alignment, pd.DataFrame(rows, dtype=object).infer_objects(), summary)


def estimate(tasks: Tasks, stack: Stack, options: RegistrationOptions) -> Alignment:
    """Find each section's transform: match pairs of images, place each by an affine, and deform them together."""
    if options.method in ("references", "sequential") and not stack.references:
        raise BigcountError(f"The method {options.method!r} needs references; pass --reference, or another --method.")
    matches = match_stack(tasks, stack)
    layout = place_sections(stack, matches)
    deformed = deform_stack(tasks, stack, layout, options)

    spacing = grid_spacing(layout.shape, options)
    still = np.zeros((2, *(control_count(side, spacing) for side in layout.shape)), np.float32)
    placements = [Placement(None, "missing")] * len(stack.sections)
    for z, affine in layout.affines.items():
        found = deformed.get(z, {"controls": still, "quality": np.empty(0)})
        # The estimation measures from an image's corner, and a transform from the centre of its first pixel.
        transform = Transform((translation(-0.5) @ affine @ translation(0.5))[:2], found["controls"], spacing)
        quality = [None if math.isnan(figure) else figure for figure in found["quality"].tolist()]
        placements[z] = Placement(transform, layout.flags.get(z), *quality)
    pixel = float(np.median([scale_of(layout.affines[z]) for z in deformed])) if stack.references else 1.0
    return Alignment(layout.shape, placements, pixel, layout.magnification)


def _to_save(stack: Stack, alignment: Alignment, spacing_um: tuple[float | None, ...]) -> SavedTransforms:
    depth, *sides = spacing_um
    volume_um = (depth, *(side and float(side * alignment.pixel) for side in sides))
    names = [section.name if section else None for section in stack.sections]
    shapes = [section.shape if section else None for section in stack.sections]
    return SavedTransforms(alignment, names, shapes, volume_um)


def _name(given: Any) -> str | None:
    return without_credentials(os.fspath(given)) if isinstance(given, str | os.PathLike) else None
