"""The steps of a count that read the volume. Each takes what it can from an earlier run."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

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
from bigcount.counting.components import BlockCores
from bigcount.counting.diameter import find_diameter
from bigcount.counting.labels.maps import Maps
from bigcount.counting.lineage import Lineage
from bigcount.counting.merge import merge_cores
from bigcount.counting.options import Options, show_diameter
from bigcount.counting.plan import Finder, Measures, Plan
from bigcount.counting.table import to_rows
from bigcount.counting.workforce import Workforce, library_versions, require_same
from bigcount.geometry import Box, Lengths, PerAxis
from bigcount.io.results import Output
from bigcount.io.volume import Volume

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Steps:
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

    def diameter(self, spacing_um: Lengths | None, shared: PerAxis | None) -> tuple[Lengths | None, Lengths | None]:
        """Return the diameter in the spacing's units and in voxels. A batch's ``shared`` one stands if it fits."""
        options, runner = self.options, self.force.runner
        diameter = options.diameter
        if options.estimates_diameter:
            model = options.calibrating_weights
            diameter = self.remember(
                "diameter",
                (model, spacing_um, shared),
                lambda: find_diameter(
                    runner, self.readable, model, spacing_um, progress=options.progress, shared=shared
                ),
            )
        if diameter is None:
            return None, None
        return show_diameter(self.volume, spacing_um, diameter, estimated=options.estimates_diameter)

    def measure(self, diameter_voxels: Lengths | None) -> Measures:
        options = self.options
        measures = Measures.from_dict(
            self.remember(
                "measures",
                (
                    options.method,
                    options.threshold,
                    options.model_summary,
                    options.diameter,
                    options.spacing,
                    diameter_voxels,
                ),
                lambda: asdict(methods.measure(self.force.runner, self.readable, options, diameter_voxels)),
            )
        )
        if intensity := measures.intensity:
            logger.info("Levels    background %.5g, nucleus %.5g", intensity.background, intensity.nucleus)
        return measures

    def find_rows(
        self, plan: Plan, tiling: Tiling, saved: Saved | None, maps: Maps | None, lineage: Lineage | None
    ) -> tuple[list[NDArray[np.void]], int]:
        """Return the rows of the table, and how many blocks were reused. Labels need the last two arguments."""
        if not (finder := plan.finder):
            return [], 0
        work = functools.partial(find_in_block, finder, self.force.device, maps=maps, versions=self.force.versions)
        has_map = (lambda block: maps.path(block).exists()) if maps else None
        blocks = map_blocks(self.force.runner, lambda: self.readable, tiling, work, finder.source, saved, has_map)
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

        rows = to_rows(finder.accept(merge_cores(arrivals(), tiling, lineage)), plan.scale)
        if reused:
            logger.info("Reused    %d of %d blocks from an earlier run", reused, tiling.block_count)
        return rows, reused

    def remember(self, topic: str, key: object, find: Callable[[], Any]) -> Any:
        if not (self.output and self.stamp):
            return find()
        return self.output.remember(topic, repr((self.stamp, self.setting, key)), find)


def find_in_block(
    finder: Finder,
    device: Device,
    block: Box,
    read: Reader,
    maps: Maps | None = None,
    versions: dict[str, str] | None = None,
) -> Arrays:
    if versions:  # this worker may have joined late
        require_same(versions, library_versions())
    backend = get_backend(device)
    try:
        with backend.own_queue():
            found = finder.find(backend, block, read, mapped=maps is not None)
    except torch.OutOfMemoryError as error:
        raise MemoryError from error
    if maps:
        maps.save(block, found.map)
    return found.to_arrays()
