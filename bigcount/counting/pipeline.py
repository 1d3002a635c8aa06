"""The main job, from one volume to a result."""

import contextlib
import functools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from bigcount.backend import Device, get_backend
from bigcount.blockwise.resume import Arrays, Saved, map_blocks
from bigcount.blockwise.run import Reader
from bigcount.blockwise.task import release
from bigcount.blockwise.tiling import Tiling
from bigcount.converting.staging import staged
from bigcount.counting import methods
from bigcount.counting.calibrate import find_diameter, show_diameter
from bigcount.counting.components import BlockCores
from bigcount.counting.merge import merge_cores
from bigcount.counting.options import Options
from bigcount.counting.plan import Finder, Measures, Plan
from bigcount.counting.table import Table, to_rows
from bigcount.counting.workforce import Workforce, input_block
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, show
from bigcount.io.results import FORMAT_VERSION, SUMMARY, TABLES, Output, claim, summary_text
from bigcount.io.tables import WRITERS
from bigcount.io.volume import Volume

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Result:
    count: int
    summary: dict[str, Any] = field(repr=False)  #: the content of ``summary.json``
    _table: Table = field(repr=False)

    @functools.cached_property
    def nuclei(self) -> "pd.DataFrame":
        """The content of ``nuclei.csv``. It is made on first use, since it takes five times the result's memory."""
        import pandas as pd

        return pd.concat(map(pd.DataFrame, self._table.parts()), ignore_index=True)


def count_volume(
    force: Workforce, volume: Volume, options: Options, out: Path | None, estimate: PerAxis | None = None
) -> Result:
    """``estimate`` is a diameter that was estimated for several volumes together."""
    spacing_um = options.check(force.admit(volume))
    announce(volume, spacing_um, force)
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(claim(out)) if out else None
        run = _Run(force, volume, options, output, volume.stamp(), stack)
        lengths, voxels = run.diameter(spacing_um, estimate)
        trial = methods.trial_plan(volume.shape, options, voxels)
        force.cut(trial, volume, options.block_shape)  # what cannot fit is refused before the survey
        measures = run.measure(voxels)
        plan = methods.plan(volume.shape, options, voxels, measures)
        if not plan.finder:
            hint = "check --diameter and --channel" + ", or pass --threshold" * (options.method != "gan")
            logger.warning("Nothing of this size stands out from the noise in %s; %s.", volume.name, hint)

        saved = Saved(output.work, repr((run.setting, plan.finder)), run.stamp) if output else None
        tiling = force.cut(trial, volume, options.block_shape, saved.block_shape() if saved else None)
        rows, reused = run.find_rows(plan, tiling, saved)
        if volume.stamp() != run.stamp:
            raise BigcountError(f"{volume.name} changed while it was counted; once it is complete, count it again.")

        table = Table(rows, volume.shape, spacing_um, voxels, volume.origin)
        summary = {
            **_describe(len(table), volume, spacing_um),
            "diameter": lengths and list(lengths),
            "diameter_voxels": voxels and list(voxels),
            "diameter_estimated": options.estimates_diameter,
            "method": options.method,
            "threshold": measures.threshold,
            "model": options.model_summary,
            "intensity": measures.intensity and asdict(measures.intensity),
            "table": TABLES[options.table],
            "device": force.device,
            "blocks": tiling.block_count,
            "blocks_reused": reused,
            "block": list(input_block(plan, tiling)),
            "versions": force.versions,
        }
        if output and saved:
            output.write(
                {
                    TABLES[options.table]: lambda path: WRITERS[options.table](path, table.parts()),
                    SUMMARY: lambda path: path.write_text(summary_text(summary)),
                }
            )
            saved.drop_others(tiling.block)
    return Result(len(table), summary, table)


@dataclass(frozen=True)
class _Run:
    """The steps that read the volume. Each takes what it can from an earlier run."""

    force: Workforce
    volume: Volume
    options: Options
    output: Output | None
    stamp: str | None
    stack: contextlib.ExitStack

    @property
    def setting(self) -> object:
        """What decides a block's result, apart from the voxels and the plan."""
        return release(), self.force.device, self.force.versions

    @functools.cached_property
    def readable(self) -> Volume:
        """The volume, or a decoded copy of it. A run that needs no voxels makes none."""
        folder = self.output.work if self.output else Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        return self.stack.enter_context(staged(self.force.runner, self.volume, folder, progress=self.options.progress))

    def diameter(self, spacing_um: Lengths | None, estimate: PerAxis | None) -> tuple[Lengths | None, Lengths | None]:
        options, runner = self.options, self.force.runner
        diameter = options.diameter if options.diameter is not None else estimate
        if diameter is None and options.estimates_diameter:
            diameter = self._remember(
                "diameter",
                (options.weights, spacing_um),
                lambda: find_diameter(runner, self.readable, options.weights, spacing_um, progress=options.progress),
            )
        if diameter is None:
            return None, None
        return show_diameter(self.volume, spacing_um, diameter, estimated=options.estimates_diameter)

    def measure(self, diameter_voxels: Lengths | None) -> Measures:
        options = self.options
        measures = Measures.from_dict(
            self._remember(
                "measures",
                (options.method, options.threshold, options.model_summary, diameter_voxels),
                lambda: asdict(methods.measure(self.force.runner, self.readable, options, diameter_voxels)),
            )
        )
        if intensity := measures.intensity:
            logger.info("Levels    background %.5g, nucleus %.5g", intensity.background, intensity.nucleus)
        return measures

    def find_rows(self, plan: Plan, tiling: Tiling, saved: Saved | None) -> tuple[list[NDArray[np.void]], int]:
        """Return the rows of the table, and how many blocks were reused."""
        if not (finder := plan.finder):
            return [], 0
        work = functools.partial(find_in_block, finder, self.force.device)
        blocks = map_blocks(self.force.runner, lambda: self.readable, tiling, work, finder.source, saved)
        self.stack.callback(blocks.close)
        reused = 0

        def arrivals() -> Iterator[tuple[Box, BlockCores]]:
            nonlocal reused
            # Workers finish in bursts, so the time left comes from the mean rate and not from the latest.
            with tqdm(
                None, "Counting", tiling.block_count, unit=" blocks", smoothing=0, disable=not self.options.progress
            ) as bar:
                for box, arrays, was_saved in blocks:
                    reused += was_saved
                    bar.initial = reused  # which keeps them out of that rate
                    bar.update()
                    yield box, BlockCores.from_arrays(arrays)

        rows = to_rows(finder.accept(merge_cores(arrivals(), tiling)), plan.scale)
        if reused:
            logger.info("Reused    %d of %d blocks from an earlier run", reused, tiling.block_count)
        return rows, reused

    def _remember(self, topic: str, key: object, find: Callable[[], Any]) -> Any:
        if not (self.output and self.stamp):
            return find()
        return self.output.remember(topic, repr((self.stamp, self.setting, key)), find)


def find_in_block(finder: Finder, device: Device, block: Box, read: Reader) -> Arrays:
    try:
        return finder.find(get_backend(device), block, read).to_arrays()
    except torch.OutOfMemoryError as error:
        raise MemoryError from error


def announce(volume: Volume, spacing_um: Lengths | None, force: Workforce) -> None:
    channel = f", channel {volume.channel}" if volume.channel else ""
    logger.info("Volume    %s voxels (z, y, x) of %s%s", show(volume.shape), volume.dtype.name, channel)
    logger.info("Spacing   %s", f"{show(spacing_um)} µm" if spacing_um else "unknown: lengths are voxels")
    logger.info("Device    %s, %d tasks at a time", force.device, force.runner.slots)


def _describe(found: int, volume: Volume, spacing_um: Lengths | None) -> dict[str, Any]:
    voxels = math.prod(volume.shape)
    volume_mm3 = voxels * math.prod(spacing_um) / 1e9 if spacing_um else None
    return {
        "format_version": FORMAT_VERSION,
        "count": found,
        "volume_mm3": volume_mm3,
        "density_per_mm3": found / volume_mm3 if volume_mm3 else None,
        "voxels": voxels,
        "density_per_megavoxel": found / voxels * 1e6,
        "input": volume.source,
        "input_path": volume.path and str(volume.path),
        "axes": volume.stated_axes,
        "well": volume.well,
        "scene": volume.scene,
        "timepoint": volume.timepoint,
        "channel": volume.channel,
        "level": volume.level,
        "shape": list(volume.levels[volume.level]),
        "box": [[start, start + size] for start, size in zip(volume.origin, volume.shape, strict=True)],
        "dtype": volume.dtype.name,
        "spacing_um": spacing_um and list(spacing_um),
    }
