"""Count one volume. ``count_volume`` names every step, from top to bottom."""

import contextlib
import functools
import logging
import math
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bigcount.backend import Device, get_backend
from bigcount.blockwise.checkpoint import Arrays, Checkpoint, map_blocks
from bigcount.blockwise.resources import library_versions, require_same
from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import is_shared, staged
from bigcount.blockwise.task import release
from bigcount.counting.calibration import Calibration
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.diameter import find_diameter, sampler_for
from bigcount.counting.calibration.verdict import nothing_found
from bigcount.counting.components import BlockCores, Cores
from bigcount.counting.merge import PartIds, merge_seams
from bigcount.counting.methods.base import Method
from bigcount.counting.options import Options, log_diameter
from bigcount.counting.plan import Plan, check_chunk_memory, make_plan
from bigcount.counting.sensitivity import sensitivity
from bigcount.errors import BigcountError, FatalError, for_caller
from bigcount.geometry import Box, Lengths, PerAxis, Reader, densities, per_axis
from bigcount.io.output import (
    FORMAT_VERSION,
    LABELS,
    REGIONS,
    REPORT,
    SUMMARY,
    TABLES,
    Cache,
    OutputFolder,
    summary_text,
)
from bigcount.io.tables import WRITERS, write_sheet
from bigcount.io.volume import Volume
from bigcount.measuring.growth import BlockMaps, LabelGrower
from bigcount.measuring.labels import Labelled, Labelling, drop_label_work
from bigcount.measuring.regions import Placed
from bigcount.progress import Bar, Progress
from bigcount.report.thumbnails import gather_pictures
from bigcount.report.volume import render_report
from bigcount.resample import Resampling
from bigcount.results.result import Result, Summary, open_labels_array
from bigcount.results.table import Table, make_rows
from bigcount.text import show

logger = logging.getLogger("bigcount")


def count_volume(
    runner: Runner, volume: Volume, options: Options, out: OutputFolder | None, shared_diameter: PerAxis | None = None
) -> Result:
    """Count the nuclei in a volume that ``options.apply`` has passed, and write the result to ``out`` if there is one.

    ``shared_diameter`` was estimated for a whole batch, and stands if it fits this volume.
    """
    check_chunk_memory(runner, volume)
    log_volume(runner, volume)
    with contextlib.ExitStack() as temporary, contextlib.ExitStack() as stack:
        # Open. The stamp changes with the voxels. What a rerun finds saved, it neither reads nor decodes again.
        stamp, setting = volume.stamp(), (release(), runner.device, runner.resources.versions)
        folder = _work_folder(runner, out, options, stack, temporary)
        cache = Cache(folder.work, (stamp, setting)) if folder and stamp else Cache()
        readable = functools.cache(lambda: stack.enter_context(_readable(runner, volume, folder, options.progress)))

        # Calibrate: how large and how bright the nuclei are, and whether the count is in doubt.
        sampler = functools.cache(lambda: _sampler(runner, readable(), options))
        diameter = choose_diameter(volume, options, sampler, cache, shared_diameter)
        voxels = None if diameter is None else log_diameter(volume, diameter, is_estimated=options.estimates_diameter)
        method = options.method.stand_in(volume.shape, voxels, options)
        make_plan(runner, volume, method, voxels, options)  # what cannot fit is refused before the survey
        calibration = calibrate(runner, readable, options, voxels, sampler, cache)

        # Plan the blocks.
        method = options.method.fit(volume.shape, calibration, options) if calibration.has_nuclei else method
        work = repr((setting, method, calibration.has_nuclei, voxels, options.labels))
        checkpoint = Checkpoint(folder.work, work, stamp) if folder else None
        plan = make_plan(runner, volume, method, voxels, options, checkpoint.block_shape() if checkpoint else None)
        maps = BlockMaps.open(checkpoint, plan.tiling) if checkpoint and options.labels else None

        # Map the blocks to the parts of cores in them, and merge those across the seams as they arrive.
        part_ids, reused = PartIds(plan.tiling.grid) if maps else None, Counter[bool]()
        blocks = stack.enter_context(
            contextlib.closing(map_method(runner, readable, plan, checkpoint, maps, options, reused))
        )
        cores = method.accept(merge_seams(blocks, plan.tiling, part_ids)) if calibration.has_nuclei else iter(())
        table = make_table(cores, method.grid, volume, voxels)
        warnings = _warnings(volume, table, calibration, options)

        # Measure: whole nuclei and their properties, and each one's region.
        labels = regions = None
        if folder and maps and part_ids:
            maps.number(part_ids.ids(table.names()), part_ids.firsts)
            grower = LabelGrower(maps, method.grid, method.growth) if len(table) else None
            labels = Labelling(runner, volume, readable, table, grower, folder, options.progress).run(work)
            table = table.with_columns(labels.columns)
        if options.atlas:
            regions = options.atlas.place(runner, volume, table.parts(), progress=options.progress)
            table = table.with_columns(regions.columns)
        if volume.stamp() != stamp:
            raise BigcountError(f"{volume.name} changed while it was counted; once it is complete, count it again.")
        summary = summarise(volume, table, options, diameter, calibration)
        summary |= {"warnings": warnings, "regions": regions and regions.summary} | _describe_run(
            runner, plan, reused[True]
        )

        # Write the table, the summary and the report.
        if out and checkpoint:
            pictures, curve = cache.get_or_compute(
                "report",
                (work, volume.spacing_um),
                lambda: (
                    gather_pictures(runner, readable(), table.parts, summary, method.INFO),
                    sensitivity(runner, readable(), method, calibration, table.parts),
                ),
            )
            report = render_report(summary, method.INFO, pictures, curve, regions.rows if regions else None)
            out.write(_result_files(table, summary, report, options, labels, regions))
            out.cache.set("stamp", stamp)  # for an audit
            checkpoint.drop_others(plan.tiling.block)
            labels.commit() if labels else drop_label_work(out)
        array = open_labels_array(out.path / LABELS if out else labels.store) if labels else None
        if array is not None:
            weakref.finalize(array, temporary.pop_all().close)
    return Result(summary, out.path if out else None, table, regions.rows if regions else None, array)


def choose_diameter(
    volume: Volume, options: Options, sampler: Callable[[], Sampler], cache: Cache, shared: PerAxis | None
) -> Lengths | None:
    """Return the given or the estimated diameter in the spacing's units, or None if the method does without."""
    diameter = options.diameter
    if options.estimates_diameter:
        key = options.calibrating_model, volume.spacing_um, shared
        diameter = cache.get_or_compute(
            "diameter", key, lambda: find_diameter(sampler(), progress=options.progress, shared=shared)
        )
    return None if diameter is None else per_axis("--diameter", diameter)


def calibrate(
    runner: Runner,
    volume: Callable[[], Volume],
    options: Options,
    diameter_voxels: Lengths | None,
    sampler: Callable[[], Sampler],
    cache: Cache,
) -> Calibration:
    """Return the method's calibration, from an earlier run or from a sample of the volume, and log it."""
    key = options.method_name, options.threshold, options.model, options.diameter, options.spacing, diameter_voxels
    values = cache.get_or_compute(
        "calibration",
        key,
        lambda: asdict(options.method.calibrate(runner, volume(), options, diameter_voxels, sampler)),
    )
    calibration = Calibration.from_json(values)
    if intensity := calibration.intensity:
        logger.info("Levels    background %.5g, nucleus %.5g", intensity.background, intensity.nucleus)
    if calibration.fitted_voxels and calibration.fitted_voxels != diameter_voxels:
        logger.info("Fitted    %s voxels, which the nuclei measure", show(calibration.fitted_voxels))
    if calibration.stripes_along:
        logger.info("Stripes   along %s, which are removed", "zyx"[calibration.stripes_along])
    return calibration


def map_method(
    runner: Runner,
    volume: Callable[[], Volume],
    plan: Plan,
    checkpoint: Checkpoint | None,
    maps: BlockMaps | None,
    options: Options,
    reused: Counter[bool],
) -> Generator[tuple[Box, BlockCores], None, None]:
    """Yield each block with the parts of cores in it, in any order. ``reused`` tallies which were saved."""
    tiling, method = plan.tiling, plan.method
    work = functools.partial(find_in_block, method, runner.device, maps=maps, versions=runner.resources.versions)
    has_map = (lambda block: maps.path(block).exists()) if maps else None
    with (
        contextlib.closing(map_blocks(runner, volume, tiling, work, method.source, checkpoint, has_map)) as blocks,
        Bar(options.progress, "Counting", tiling.block_count, unit=" blocks") as bar,
    ):
        for box, arrays, is_reused in blocks:
            reused[is_reused] += 1
            bar.advance(is_reused=is_reused)
            yield box, BlockCores.from_arrays(arrays)
    if reused[True]:
        logger.info("Reused    %d of %d blocks from an earlier run", reused[True], tiling.block_count)


def find_in_block(
    method: Method,
    device: Device,
    block: Box,
    read: Reader,
    maps: BlockMaps | None = None,
    versions: dict[str, str] | None = None,
) -> Arrays:
    """Do one block's work, on a worker: find its cores, and keep its map if labels are wanted."""
    if versions:  # this worker may have joined late
        require_same(versions, library_versions())
    backend = get_backend(device)
    with backend.own_queue():
        found = method.find(backend, block, read, mapped=maps is not None)
    if maps:
        maps.save(block, found.map)
    return found.to_arrays()


def make_table(nuclei: Iterable[Cores], grid: Resampling, volume: Volume, diameter_voxels: Lengths | None) -> Table:
    """Collect batches of whole cores on a method's ``grid`` as rows in the volume's voxels."""
    voxels = np.prod(grid.step)
    rows = [make_rows(grid.to_input(each.centres), each.peaks, each.sizes * voxels, each.names) for each in nuclei]
    return Table(rows, volume.shape, volume.spacing_um, diameter_voxels, volume.origin)


def summarise(
    volume: Volume, table: Table, options: Options, diameter: Lengths | None, calibration: Calibration
) -> Summary:
    """Return the part of ``summary.json`` that tells what was counted, and how."""
    return {
        "format_version": FORMAT_VERSION,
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
        "warnings": [],
        "table": TABLES[options.table],
        "labels": options.labels,
    }


def log_volume(runner: Runner, volume: Volume) -> None:
    """Log what was read from the input, and where it will be counted."""
    channel, spacing_um = f", channel {volume.channel}" if volume.channel else "", volume.spacing_um
    logger.info("Volume    %s voxels (z, y, x) of %s%s", show(volume.shape), volume.dtype.name, channel)
    logger.info("Spacing   %s", f"{show(spacing_um)} µm" if spacing_um else "unknown: lengths are voxels")
    logger.info("Device    %s, %d tasks at a time", runner.device, runner.slots)


def _work_folder(
    runner: Runner,
    out: OutputFolder | None,
    options: Options,
    stack: contextlib.ExitStack,
    temporary: contextlib.ExitStack,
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


@contextlib.contextmanager
def _readable(runner: Runner, volume: Volume, folder: OutputFolder | None, progress: Progress) -> Iterator[Volume]:
    """Yield the volume, or a decoded copy of it where reading it in boxes would be slow."""
    with (
        contextlib.nullcontext(folder.work) if folder else tempfile.TemporaryDirectory() as place,
        staged(runner, volume, Path(place), progress=progress) as readable,
    ):
        yield readable


def _sampler(runner: Runner, volume: Volume, options: Options) -> Sampler:
    assert options.calibrating_model
    return sampler_for(runner, volume, options.calibrating_model)


def _warnings(volume: Volume, table: Table, calibration: Calibration, options: Options) -> list[str]:
    warnings = list(calibration.warnings)
    if not len(table):
        warnings.append(nothing_found(options.method.INFO, has_threshold=options.threshold is not None))
    for warning in warnings:
        logger.warning("%s: %s", volume.name, for_caller(warning))
    return warnings


def _describe_run(runner: Runner, plan: Plan, reused: int) -> Summary:
    blocks = {"blocks": plan.tiling.block_count, "blocks_reused": reused, "block": list(plan.input_block)}
    return {"device": runner.device, **blocks, "versions": runner.resources.versions}


def _result_files(
    table: Table, summary: Summary, report: str, options: Options, labels: Labelled | None, regions: Placed | None
) -> dict[str, Callable[[Path], object] | Path]:
    files: dict[str, Callable[[Path], object] | Path] = {
        TABLES[options.table]: lambda path: WRITERS[options.table](path, table.parts()),
        SUMMARY: lambda path: path.write_text(summary_text(summary)),
        REPORT: lambda path: path.write_text(report, "utf-8", "replace"),
    }
    if regions:
        files[REGIONS] = lambda path: write_sheet(path, regions.rows)
    return files | {LABELS: labels.store} if labels else files
