"""The main job, from one volume to a result."""

import contextlib
import functools
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zarr

from bigcount.blockwise.resume import Saved
from bigcount.blockwise.tiling import Tiling
from bigcount.converting.scratch import is_shared
from bigcount.counting import methods
from bigcount.counting.labels.grow import Grower
from bigcount.counting.labels.maps import Maps
from bigcount.counting.labels.pipeline import Labelled, Labelling, drop_label_work
from bigcount.counting.lineage import Lineage
from bigcount.counting.options import Options
from bigcount.counting.plan import Measures
from bigcount.counting.sensitivity import sensitivity
from bigcount.counting.steps import Steps
from bigcount.counting.summary import describe_count
from bigcount.counting.table import Table
from bigcount.counting.verdict import nothing_found
from bigcount.counting.workforce import Workforce, input_block
from bigcount.errors import BigcountError, FatalError
from bigcount.geometry import Lengths, PerAxis, show
from bigcount.io.results import LABELS, REGIONS, REPORT, SUMMARY, TABLES, claim, summary_text
from bigcount.io.tables import WRITERS, write_sheet
from bigcount.io.volume import Volume
from bigcount.report.pictures import gather
from bigcount.report.single import render_report

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Result:
    count: int
    summary: dict[str, Any] = field(repr=False)  #: the content of ``summary.json``
    _table: Table = field(repr=False)
    _regions: list[dict[str, Any]] | None = field(repr=False)
    _labels: "zarr.Array[Any] | None" = field(repr=False)

    @functools.cached_property
    def nuclei(self) -> "pd.DataFrame":
        """The content of ``nuclei.csv``. It is made on first use, since it takes several times the result's memory."""
        import pandas as pd

        return pd.concat(map(pd.DataFrame, self._table.parts()), ignore_index=True)

    @property
    def regions(self) -> "pd.DataFrame | None":
        """The content of ``regions.csv``, or None if no regions were given."""
        import pandas as pd

        return None if self._regions is None else pd.DataFrame(self._regions)

    @property
    def labels(self) -> "da.Array | None":
        """The label volume, read lazily; or None if it was not asked for."""
        import dask.array as da

        return None if self._labels is None else da.from_array(self._labels, self._labels.shards, name=False)


def count_volume(
    force: Workforce, volume: Volume, options: Options, out: Path | None, estimate: PerAxis | None = None
) -> Result:
    """``estimate`` is a diameter that was estimated for several volumes together."""
    spacing_um = options.check(force.admit(volume))
    announce(volume, spacing_um, force)
    with contextlib.ExitStack() as temporary:
        folder = out
        if options.labels and not out:  # labels need a disk
            folder = Path(tempfile.mkdtemp(prefix="bigcount-"))
            temporary.callback(shutil.rmtree, folder)
        with contextlib.ExitStack() as stack:
            steps = Steps(
                force, volume, options, stack.enter_context(claim(folder)) if folder else None, volume.stamp(), stack
            )
            found = _find(steps, spacing_um, estimate)
            if out:
                _publish(steps, found)
        labels = None
        if found.labelled:
            labels = zarr.open_array((out / LABELS if out else found.labelled.store).absolute() / "0", mode="r")
            weakref.finalize(labels, temporary.pop_all().close)
    return Result(len(found.table), found.summary, found.table, found.regions, labels)


@dataclass(frozen=True, eq=False)
class _Found:
    table: Table
    summary: dict[str, Any]
    regions: list[dict[str, Any]] | None
    labelled: Labelled | None
    measures: Measures
    saved: Saved | None
    tiling: Tiling


def _find(steps: Steps, spacing_um: Lengths | None, estimate: PerAxis | None) -> _Found:
    force, volume, options, output = steps.force, steps.volume, steps.options, steps.output
    if output and options.labels and not is_shared(force.runner, output.work.absolute()):
        raise FatalError(
            f"Workers write the labels, but not all can reach {output.path}; choose a shared disk with -o."
        )
    lengths, voxels = steps.diameter(spacing_um, estimate)
    trial = methods.trial_plan(volume.shape, options, voxels)
    force.cut(trial, volume, options.block_shape)  # what cannot fit is refused before the survey
    measures = steps.measure(voxels)
    plan = methods.plan(volume.shape, options, voxels, measures)
    work = repr((steps.setting, plan))
    saved = Saved(output.work, work, steps.stamp) if output else None
    if measures.diameter_voxels and tuple(measures.diameter_voxels) != voxels:
        logger.info("Fitted    %s voxels, which the nuclei measure", show(measures.diameter_voxels))
    if measures.stripes_along:
        logger.info("Stripes   along %s, which are removed", "zyx"[measures.stripes_along])
    tiling = force.cut(
        plan if plan.finder else trial, volume, options.block_shape, saved.block_shape() if saved else None
    )
    maps, lineage = (_open_maps(saved, tiling), Lineage(tiling.grid)) if saved and options.labels else (None, None)
    rows, reused = steps.find_rows(plan, tiling, saved, maps, lineage)
    table = Table(rows, volume.shape, spacing_um, voxels, volume.origin)
    warnings = list(measures.warnings)
    if not len(table):
        warnings.append(nothing_found(options.method, has_threshold=options.threshold is not None))
    for warning in warnings:
        logger.warning("%s: %s", volume.name, warning)

    labelled = None
    if output and maps and lineage:
        maps.number(lineage.ids(table.names()), lineage.firsts)
        grower = Grower(maps, plan.scale, plan.growth) if len(table) else None
        labelled = Labelling(force, volume, lambda: steps.readable, table, grower, output, options.progress).run(work)
        table = replace(table, extras=(labelled.columns,))
    placed = None
    if options.atlas:
        placed = options.atlas.place(force.runner, volume, spacing_um, table.parts(), progress=options.progress)
        table = replace(table, extras=(*table.extras, lambda rows: {"region": placed.column[rows]}))
    if volume.stamp() != steps.stamp:
        raise BigcountError(f"{volume.name} changed while it was counted; once it is complete, count it again.")

    summary = {
        **describe_count(table, volume),
        "diameter": lengths and list(lengths),
        "diameter_voxels": voxels and list(voxels),
        "diameter_fitted_voxels": measures.diameter_voxels and list(measures.diameter_voxels),
        "diameter_estimated": options.estimates_diameter,
        "method": options.method,
        "threshold": measures.threshold,
        "model": options.model_summary,
        "intensity": measures.intensity and asdict(measures.intensity),
        "contrast": measures.contrast if measures.intensity else None,
        "stripes_along": "zyx"[measures.stripes_along] if measures.stripes_along else None,
        "warnings": warnings,
        "table": TABLES[options.table],
        "labels": options.labels,
        "regions": placed and placed.summary,
        "device": force.device,
        "blocks": tiling.block_count,
        "blocks_reused": reused,
        "block": list(input_block(plan, tiling)),
        "versions": force.versions,
    }
    return _Found(table, summary, placed.rows if placed else None, labelled, measures, saved, tiling)


def _publish(steps: Steps, found: _Found) -> None:
    force, options, output, table = steps.force, steps.options, steps.output, found.table
    assert output
    assert found.saved
    pictures, curve = steps.remember(
        "report",
        (found.saved.work, table.spacing_um),
        lambda: (
            gather(force.runner, steps.readable, table.parts, found.summary),
            sensitivity(force, steps.readable, options, table.diameter_voxels, found.measures, table.parts),
        ),
    )
    page = render_report(found.summary, pictures, curve, found.regions)
    files: dict[str, Callable[[Path], object] | Path] = {
        TABLES[options.table]: lambda path: WRITERS[options.table](path, table.parts()),
        SUMMARY: lambda path: path.write_text(summary_text(found.summary)),
        REPORT: lambda path: path.write_text(page, "utf-8", "replace"),
    }
    if rows := found.regions:
        files[REGIONS] = lambda path: write_sheet(path, rows)
    output.write(files | {LABELS: found.labelled.store} if found.labelled else files)
    output.note("stamp", steps.stamp)  # for an audit
    found.saved.drop_others(found.tiling.block)
    found.labelled.commit() if found.labelled else drop_label_work(output)


def _open_maps(saved: Saved, tiling: Tiling) -> Maps:
    folder = saved.files(tiling.block).absolute()
    folder.mkdir(exist_ok=True)
    saved.path(tiling.block).touch()  # by which the folder is found, to be removed
    return Maps(folder, tiling)


def announce(volume: Volume, spacing_um: Lengths | None, force: Workforce) -> None:
    channel = f", channel {volume.channel}" if volume.channel else ""
    logger.info("Volume    %s voxels (z, y, x) of %s%s", show(volume.shape), volume.dtype.name, channel)
    logger.info("Spacing   %s", f"{show(spacing_um)} µm" if spacing_um else "unknown: lengths are voxels")
    logger.info("Device    %s, %d tasks at a time", force.device, force.runner.slots)
