"""Count one volume. ``count_volume`` names every step, and the functions below it follow in the same order."""

import functools
import logging
import math
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.backend import Device, get_backend
from bigcount.blockwise.checkpoint import Arrays, Checkpoint, map_blocks
from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import is_shared, staged
from bigcount.blockwise.task import library_versions, release, require_same
from bigcount.counting.calibration import Calibration
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.diameter import find_diameter, sampler_for
from bigcount.counting.calibration.verdict import nothing_found
from bigcount.counting.cores import BlockCores, Cores, PartIds, merge_seams
from bigcount.counting.methods import Method
from bigcount.counting.options import Options, log_diameter
from bigcount.counting.plan import Plan, check_chunk_memory, make_plan
from bigcount.counting.sensitivity import sensitivity
from bigcount.errors import BigcountError, FatalError, for_caller
from bigcount.geometry import Box, Lengths, PerAxis, Reader, densities, per_axis
from bigcount.io import output
from bigcount.io.output import Cache, OutputFolder
from bigcount.io.tables import WRITERS, write_sheet
from bigcount.io.volume import Volume
from bigcount.measuring.labels import BlockMaps, LabelGrower, Labelled, Labelling, drop_label_work
from bigcount.measuring.regions import Placed
from bigcount.report.thumbnails import gather_pictures
from bigcount.report.volume import render_report
from bigcount.results.result import Result, Summary, open_labels_array
from bigcount.results.table import Table, make_rows
from bigcount.text import Bar, Progress, show

logger = logging.getLogger("bigcount")


def count_volume(
    runner: Runner, volume: Volume, options: Options, out: OutputFolder | None, shared_diameter: PerAxis | None = None
) -> Result:
    """Count the nuclei in a volume from ``batch.list_volumes``, and write the result to ``out`` if there is one.

    ``shared_diameter`` was estimated for a whole batch, and stands if it fits this volume.
    """
    check_chunk_memory(runner, volume)
    log_volume(runner, volume)
    with ExitStack() as temporary, ExitStack() as stack:
        # Open the folder with the work of earlier runs. That work holds while the stamp of the voxels is the same.
        stamp = volume.stamp()
        folder = _lock_work_folder(runner, out, options, stack, temporary)
        cache = Cache(folder.work, (stamp, _software(runner))) if folder and stamp else Cache()
        readable = _stage_on_first_use(runner, volume, folder, options, stack)

        # Calibrate: how large and how bright the nuclei are, and whether the count is in doubt.
        diameter, calibration = calibrate(runner, volume, readable, options, cache, shared_diameter)

        # Plan the blocks.
        plan, checkpoint = plan_blocks(runner, volume, calibration, options, folder, stamp)
        label_maps = BlockMaps.open(checkpoint, plan.tiling) if checkpoint and options.labels else None

        # Map each block to the parts of cores in it. Blocks run as the merge asks for them.
        tally = Counter[str]()
        blocks = find_in_blocks(runner, readable, plan, checkpoint, label_maps, options.progress, tally)
        stack.callback(blocks.close)

        # Merge the parts across the seams, and keep the cores that are nuclei.
        part_ids = PartIds(plan.tiling.grid) if label_maps else None
        cores = merge_seams(blocks, plan.tiling, part_ids) if calibration.has_nuclei else ()
        table = make_table(cores, plan.method, volume, calibration.diameter_voxels)
        warnings = _log_warnings(volume, table, calibration, options)

        # Measure whole nuclei, and find the region of each.
        labels = regions = None
        if folder and checkpoint and label_maps and part_ids:
            grower = _label_grower(plan.method, label_maps, part_ids, table)
            labels = Labelling(runner, volume, readable, table, grower, folder, options.progress).run(checkpoint.work)
            table = table.with_columns(labels.columns)
        if options.atlas:
            regions = options.atlas.place(runner, volume, table.parts(), progress=options.progress)
            table = table.with_columns(regions.columns)
        if volume.stamp() != stamp:
            raise BigcountError(f"{volume.name} changed while it was counted; once it is complete, count it again.")

        # Write the table, the summary and the report.
        summary = _describe_count(volume, table, options, diameter, calibration, warnings, regions)
        summary |= _describe_run(runner, plan, tally["reused"])
        if out and checkpoint:
            report = make_report(runner, readable, plan, calibration, table, summary, regions, cache, checkpoint)
            write_result(out, table, summary, report, labels, regions)
            _keep_only_this_work(out, checkpoint, plan, labels)
        label_array = _open_labels(labels, out, temporary) if labels else None
    return Result(summary, out.path if out else None, table, regions.rows if regions else None, label_array)


def log_volume(runner: Runner, volume: Volume) -> None:
    """Log what was read from the input, and where it will be counted."""
    channel, spacing_um = f", channel {volume.channel}" if volume.channel else "", volume.spacing_um
    logger.info("Volume    %s voxels (z, y, x) of %s%s", show(volume.shape), volume.dtype.name, channel)
    logger.info("Spacing   %s", f"{show(spacing_um)} µm" if spacing_um else "unknown: lengths are voxels")
    logger.info("Device    %s, %d tasks at a time", runner.device, runner.slots)


def _lock_work_folder(
    runner: Runner, out: OutputFolder | None, options: Options, stack: ExitStack, temporary: ExitStack
) -> OutputFolder | None:
    """Lock the output folder. Without one, labels need a temporary one, which lasts as long as ``temporary``."""
    if options.labels and not out:
        out = OutputFolder(Path(tempfile.mkdtemp(prefix="bigcount-")))
        temporary.callback(shutil.rmtree, out.path)
    folder = out and stack.enter_context(out.locked())
    if folder and options.labels and not is_shared(runner, folder.work.absolute()):
        raise FatalError(
            f"Workers write the labels, but not all can reach {folder.path}; choose a shared disk with -o."
        )
    return folder


def _software(runner: Runner) -> object:
    """Return what decides a result apart from the voxels and the options: the code, the device and the libraries."""
    return release(), runner.device, runner.resources.versions


def _stage_on_first_use(
    runner: Runner, volume: Volume, folder: OutputFolder | None, options: Options, stack: ExitStack
) -> Callable[[], Volume]:
    """Return a function that gives the volume, or a decoded copy where reading it in boxes would be slow.

    A rerun that finds everything saved never calls it, and so decodes nothing.
    """

    @functools.cache
    def readable() -> Volume:
        place = folder.work if folder else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        return stack.enter_context(staged(runner, volume, place, progress=options.progress))

    return readable


def calibrate(
    runner: Runner,
    volume: Volume,
    readable: Callable[[], Volume],
    options: Options,
    cache: Cache,
    shared: PerAxis | None,
) -> tuple[Lengths | None, Calibration]:
    """Return the diameter in the spacing's units, if there is one, and the calibration. Both may be cached."""

    @functools.cache
    def sampler() -> Sampler:
        assert options.calibrating_model
        return sampler_for(runner, readable(), options.calibrating_model)

    diameter = options.diameter
    if options.estimates_diameter:
        diameter = cache.get_or_compute(
            "diameter",
            (options.calibrating_model, volume.spacing_um, shared),
            lambda: find_diameter(sampler(), progress=options.progress, shared=shared),
        )
    voxels = None if diameter is None else log_diameter(volume, diameter, is_estimated=options.estimates_diameter)
    # Refuse what cannot fit in memory before the search for nuclei, which may read the whole volume.
    make_plan(runner, volume, options.method.stand_in(volume.shape, voxels, options), voxels, options)
    values = cache.get_or_compute(
        "calibration",
        (options.method_name, options.threshold, options.model, options.estimates_diameter, volume.spacing_um, voxels),
        lambda: asdict(options.method.calibrate(runner, readable(), options, voxels, sampler)),
    )
    calibration = Calibration.from_json(values)
    if intensity := calibration.intensity:
        logger.info("Levels    background %.5g, nucleus %.5g", intensity.background, intensity.nucleus)
    if calibration.fitted_voxels and calibration.fitted_voxels != voxels:
        logger.info("Fitted    %s voxels, which the nuclei measure", show(calibration.fitted_voxels))
    if calibration.stripes_along:
        logger.info("Stripes   along %s, which are removed", "zyx"[calibration.stripes_along])
    return None if diameter is None else per_axis("--diameter", diameter), calibration


def plan_blocks(
    runner: Runner,
    volume: Volume,
    calibration: Calibration,
    options: Options,
    out: OutputFolder | None,
    stamp: str | None,
) -> tuple[Plan, Checkpoint | None]:
    """Fit the method to the volume, and return its plan with the checkpoint of its blocks, if there is a folder."""
    voxels = calibration.diameter_voxels
    if calibration.has_nuclei:
        method = options.method.fit(volume.shape, calibration, options)
    else:  # no block will run, but the summary still describes them
        method = options.method.stand_in(volume.shape, voxels, options)
    work = repr((_software(runner), method, calibration.has_nuclei, voxels, options.labels))
    checkpoint = Checkpoint(out.work, work, stamp) if out else None
    earlier_block = checkpoint.block_shape() if checkpoint else None
    return make_plan(runner, volume, method, voxels, options, earlier_block), checkpoint


def find_in_blocks(
    runner: Runner,
    readable: Callable[[], Volume],
    plan: Plan,
    checkpoint: Checkpoint | None,
    label_maps: BlockMaps | None,
    progress: Progress,
    tally: Counter[str],
) -> Generator[tuple[Box, BlockCores], None, None]:
    """Yield each block with the parts of cores in it, in any order. Saved blocks add to ``tally["reused"]``."""
    tiling, method = plan.tiling, plan.method
    work = functools.partial(
        find_in_block, method, runner.device, label_maps=label_maps, versions=runner.resources.versions
    )
    has_map = (lambda block: label_maps.path(block).exists()) if label_maps else None
    with (
        closing(map_blocks(runner, readable, tiling, work, method.source, checkpoint, has_map)) as blocks,
        Bar(progress, "Counting", tiling.block_count, unit=" blocks") as bar,
    ):
        for box, arrays, is_reused in blocks:
            tally["reused"] += is_reused
            bar.advance(is_reused=is_reused)
            yield box, BlockCores.from_arrays(arrays)
    if tally["reused"]:
        logger.info("Reused    %d of %d blocks from an earlier run", tally["reused"], tiling.block_count)


def find_in_block(
    method: Method,
    device: Device,
    block: Box,
    read: Reader,
    label_maps: BlockMaps | None = None,
    versions: dict[str, str] | None = None,
) -> Arrays:
    """Do one block's work, on a worker: find its cores, and keep its map if labels are wanted."""
    if versions:  # this worker may have joined late
        require_same(versions, library_versions())
    backend = get_backend(device)
    with backend.own_queue():
        found = method.find(backend, block, read, mapped=label_maps is not None)
    if label_maps:
        label_maps.save(block, found.map)
    return found.to_arrays()


def make_table(cores: Iterable[Cores], method: Method, volume: Volume, diameter_voxels: Lengths | None) -> Table:
    """Collect the whole cores that a method takes for nuclei, as rows in the volume's voxels."""
    grid, voxels = method.grid, np.prod(method.grid.step)
    rows = [make_rows(grid.to_input(c.centres), c.peaks, c.sizes * voxels, c.names) for c in method.accept(cores)]
    table = Table(rows, volume.shape, volume.spacing_um, diameter_voxels, volume.origin)
    if method.same_centre:
        table.drop_repeats(method.same_centre)
    return table


def _log_warnings(volume: Volume, table: Table, calibration: Calibration, options: Options) -> list[str]:
    """Log and return the reasons why the count may be wrong."""
    warnings = list(calibration.warnings)
    if not len(table):
        warnings.append(nothing_found(options.method.INFO, has_threshold=options.threshold is not None))
    for warning in warnings:
        logger.warning("%s: %s", volume.name, for_caller(warning))
    return warnings


def _label_grower(method: Method, label_maps: BlockMaps, part_ids: PartIds, table: Table) -> LabelGrower | None:
    """Give the cores in the blocks' maps their ids in the table, and return what grows them, unless there are none."""
    label_maps.number(part_ids.ids(table.names()), part_ids.firsts)
    return LabelGrower(label_maps, method.grid, method.growth) if len(table) else None


def _describe_count(
    volume: Volume,
    table: Table,
    options: Options,
    diameter: Lengths | None,
    calibration: Calibration,
    warnings: list[str],
    regions: Placed | None,
) -> Summary:
    """Return the part of ``summary.json`` that tells what was counted, and how."""
    return {
        "format_version": output.FORMAT_VERSION,
        **densities(len(table), math.prod(volume.shape), volume.spacing_um),
        "unbiased": table.unbiased(),
        "input": volume.source,
        "input_path": volume.path and str(volume.path),
        "axes": volume.stated_axes,
        "well": volume.well,
        "scene": volume.scene,
        "timepoint": volume.timepoint,
        "channel": volume.channel,
        "level": volume.level,
        "shape": list(volume.levels[volume.level]),
        "box": [list(span) for span in Box.of(volume.shape).shift(volume.origin).spans],
        "dtype": volume.dtype.name,
        "spacing_um": volume.spacing_um and list(volume.spacing_um),
        "diameter": diameter and list(diameter),
        "diameter_voxels": calibration.diameter_voxels and list(calibration.diameter_voxels),
        "diameter_fitted_voxels": calibration.fitted_voxels and list(calibration.fitted_voxels),
        "diameter_estimated": options.estimates_diameter,
        "method": options.method_name,
        "threshold": calibration.threshold,
        "model": options.model and {"path": options.model_path, "sha256": options.model.sha256},
        "intensity": calibration.intensity and asdict(calibration.intensity),
        "contrast": calibration.contrast if calibration.intensity else None,
        "stripes_along": "zyx"[calibration.stripes_along] if calibration.stripes_along else None,
        "warnings": warnings,
        "table": output.TABLES[options.table],
        "labels": options.labels,
        "regions": regions and regions.summary,
    }


def _describe_run(runner: Runner, plan: Plan, reused: int) -> Summary:
    """Return the part of ``summary.json`` that tells where the count ran, and in which blocks."""
    blocks = {"blocks": plan.tiling.block_count, "blocks_reused": reused, "block": list(plan.input_block)}
    return {"device": runner.device, **blocks, "versions": runner.resources.versions}


def make_report(
    runner: Runner,
    readable: Callable[[], Volume],
    plan: Plan,
    calibration: Calibration,
    table: Table,
    summary: Summary,
    regions: Placed | None,
    cache: Cache,
    checkpoint: Checkpoint,
) -> str:
    """Return the report's HTML. Its pictures and its curve of thresholds read the volume, and so are cached."""
    pictures, curve = cache.get_or_compute(
        "report",
        (checkpoint.work, table.spacing_um),
        lambda: (
            gather_pictures(runner, readable(), table.parts, summary, plan.method.INFO),
            sensitivity(runner, readable(), plan.method, calibration, table.parts),
        ),
    )
    return render_report(summary, plan.method.INFO, pictures, curve, regions.rows if regions else None)


def write_result(
    out: OutputFolder, table: Table, summary: Summary, report: str, labels: Labelled | None, regions: Placed | None
) -> None:
    """Replace the results in the output folder."""
    write_table = WRITERS[Path(summary["table"]).suffix.lstrip(".")]
    files: dict[str, Callable[[Path], object] | Path] = {
        summary["table"]: lambda path: write_table(path, table.parts()),
        output.SUMMARY: lambda path: path.write_text(output.summary_text(summary)),
        output.REPORT: lambda path: path.write_text(report, "utf-8", "replace"),
    }
    if regions:
        files[output.REGIONS] = lambda path: write_sheet(path, regions.rows)
    if labels:
        files[output.LABELS] = labels.store
    out.write(files)


def _keep_only_this_work(out: OutputFolder, checkpoint: Checkpoint, plan: Plan, labels: Labelled | None) -> None:
    """Record what the written results came from, for a rerun or an audit, and drop the work of other runs."""
    out.cache.set("stamp", checkpoint.stamp)
    checkpoint.drop_others(plan.tiling.block)
    if labels:
        labels.commit()
    else:
        drop_label_work(out)


def _open_labels(labels: Labelled, out: OutputFolder | None, temporary: ExitStack) -> Any:
    """Open the label volume as a zarr array. A temporary folder then lasts as long as that array."""
    array = open_labels_array(out.path / output.LABELS if out else labels.store)
    weakref.finalize(array, temporary.pop_all().close)
    return array
