"""From serial sections to a folder with their volume, its transforms and a report."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from bigcount.progress import Progress
from bigcount.registration.alignment import Alignment, Settings
from bigcount.registration.content import Content, stated_spacing
from bigcount.registration.estimation.pipeline import estimate
from bigcount.registration.report import render_report
from bigcount.registration.saved import Saved
from bigcount.registration.side_views import side_views
from bigcount.registration.stack import Stack, open_stack
from bigcount.registration.summary import announce_flags, announce_input, summarise, tabulate
from bigcount.registration.warping import forget, require_shared, warp_stack
from bigcount.text import show

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Registration:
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
    method: str = Settings.method,
    gamma: float = Settings.gamma,
    stiffness: float = Settings.stiffness,
    cells: int = Settings.cells,
    size: int = Settings.size,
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
        Whether to show progress bars on standard error.

    Raises
    ------
    BigcountError
        If the input, an option or the folder cannot be used.
    """
    settings, cluster = (
        Settings(method, gamma, stiffness, cells, size),
        Cluster(device, workers, scheduler, client, wait),
    )
    given_um = None if spacing is None else per_axis("--spacing", spacing)
    path, stack = local_path(out), open_stack(sections, reference)
    if sum(map(bool, stack.sections)) < 2:
        raise BigcountError("There is only one section; give two or more, each in a file or a plane of its own.")
    content, spacing_um = Content.of(stack.sections), given_um or stated_spacing(stack.sections)
    folder = OutputFolder(path, REGISTRATION)
    folder.check(*stack.paths)
    announce_input(stack, content, spacing_um)

    with folder.locked() as output, cluster.start() as runner:
        require_shared(runner, output.work)
        alignment = estimate(runner, stack, settings, device=device, work=output.work, progress=progress)
        saved = _to_save(stack, alignment, spacing_um)
        announce_flags(rows := tabulate(stack, saved))
        logger.info("Volume    %s voxels (z, y, x)", show((len(rows), *map(int, alignment.shape))))
        warped = warp_stack(runner, stack.sections, saved, content, output.work, progress)
        views = side_views(runner, stack.sections, alignment, warped.pyramid, content)
        inputs = {"input": _name(sections), "reference": _name(reference)}
        summary = summarise(inputs, settings, device, saved, content, warped)

        drafts = {name: output.work / f"{name}.partial" for name in (TRANSFORMS, SECTIONS, REPORT, SUMMARY)}
        drafts[TRANSFORMS].write_bytes(saved.to_bytes())
        write_sheet(drafts[SECTIONS], rows)
        drafts[REPORT].write_text(render_report(summary, rows, views), encoding="utf-8")
        drafts[SUMMARY].write_text(summary_text(summary))
        output.write(drafts | {VOLUME: warped.pyramid.folder})
        forget(output.work)
    return Registration(path, path / VOLUME, alignment, pd.DataFrame(rows, dtype=object).infer_objects(), summary)


def _to_save(stack: Stack, alignment: Alignment, spacing_um: tuple[float | None, ...]) -> Saved:
    depth, *sides = spacing_um
    volume_um = (depth, *(side and float(side * alignment.pixel) for side in sides))
    names = [section.name if section else None for section in stack.sections]
    return Saved(alignment, names, [section.shape if section else None for section in stack.sections], volume_um)


def _name(given: Any) -> str | None:
    return without_credentials(os.fspath(given)) if isinstance(given, str | os.PathLike) else None
