"""Write ``labels.ome.zarr`` from the maps that a count kept, and take the sums that ``properties`` needs."""

import contextlib
import functools
import hashlib
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import zarr

from bigcount.backend import Device, get_backend
from bigcount.blockwise.checkpoint import Arrays, Checkpoint, Work, map_blocks
from bigcount.blockwise.pyramid import FrameGroup, write_coarser_levels, write_onward
from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import shared_disk_errors, staged
from bigcount.blockwise.tiling import Tiling
from bigcount.geometry import Box, Reader, as_lengths
from bigcount.io.ome_zarr import Placement, Pyramid, create_levels, multiscales, plan_levels, write_group
from bigcount.io.output import LABELS, OutputFolder, digest_of, discard, replacing
from bigcount.io.tables import Columns
from bigcount.io.volume import Volume
from bigcount.measuring.growth import LabelGrower
from bigcount.measuring.properties import Sums, measure, sum_block, sums_dtype
from bigcount.progress import Progress, tracked
from bigcount.results.table import Table

_PREFIX = "labels-"


@dataclass(frozen=True, eq=False)
class Labelled:
    """A finished label volume, and the measurements of its nuclei."""

    store: Path  #: among the work files, or where an earlier run left it
    columns: Callable[[slice], Columns]  #: for some rows of the table
    commit: Callable[[], None]  #: to call once the store is among the results


@dataclass(frozen=True, eq=False)
class Labelling:
    """The step that labels and measures the whole nuclei of a table."""

    runner: Runner
    volume: Volume
    readable: Callable[[], Volume]
    table: Table
    grower: LabelGrower | None  #: None where there are no nuclei
    output: OutputFolder
    progress: Progress

    def run(self, work: str) -> Labelled:
        """Write the labels or reuse an earlier run's. ``work`` says all that decides them, apart from the voxels."""
        channels = self.volume.all_channels()
        stamps = [channel.stamp() or uuid.uuid4() for channel in channels]
        key = hashlib.sha256(repr((work, stamps, self.table.spacing_um)).encode()).hexdigest()[:32]
        folder = self.output.work / f"{_PREFIX}{key}"
        drop_label_work(self.output, keep=folder)
        store, sums = self.output.path / LABELS, self._earlier_sums(folder)
        if sums is None:
            self.output.cache.set("labels", None)
            store = folder / LABELS
            if not store.exists():
                discard(folder)  # its blocks would claim shards that are gone
            folder.mkdir(exist_ok=True)
            # On disk, since it takes six times the memory of the rows.
            sums = np.lib.format.open_memmap(folder / "sums.npy", "w+", sums_dtype(len(channels)), (len(self.table),))
            self._write(store, channels, sums)
            sums.flush()

        def commit() -> None:
            self.output.cache.set("labels", self._receipt(folder, sums))
            for journal in folder.glob("*.blocks"):
                journal.unlink()

        names = [channel.channel for channel in channels]
        return Labelled(store, lambda rows: measure(np.asarray(sums[rows]), self.table.spacing_um, names), commit)

    def _earlier_sums(self, folder: Path) -> Sums | None:
        with contextlib.suppress(EOFError, OSError, ValueError):
            sums: Sums = np.load(folder / "sums.npy", "r")
            if self.output.cache.get("labels") == self._receipt(folder, sums):
                return sums
        return None

    def _receipt(self, folder: Path, sums: Sums) -> list[object]:
        return [folder.name, zlib.crc32(sums.data), digest_of(self.output.path / LABELS)]

    def _write(self, store: Path, channels: list[Volume], sums: Sums) -> None:
        volume, spacing_um = self.volume, self.table.spacing_um
        voxel = spacing_um or tuple(1 / across for across in self.table.diameter_voxels or (1, 1, 1))
        levels = plan_levels(volume.shape, as_lengths(voxel))
        pyramid = Pyramid(store.absolute(), np.dtype(np.uint32), levels, is_labels=True)
        if not store.exists():
            with replacing(store) as partial:
                create_levels(replace(pyramid, folder=partial))
        if self.grower:
            tiling, own = Tiling(volume.shape, levels[0].shard, levels[0].shard), volume.channel_index
            grow = functools.partial(_grow_block, self.grower, pyramid, self.runner.device, own)
            self._add(sums, self.readable, tiling, grow, store.parent, "Labelling")
            for index, channel in enumerate(channels):
                if index != own:
                    with staged(self.runner, channel, store.parent, progress=self.progress) as readable:
                        work = functools.partial(_measure_block, pyramid, index)
                        self._add(sums, lambda: readable, tiling, work, store.parent, f"Channel {index}")
            write_coarser_levels(self.runner, [(pyramid, FrameGroup(((0, 0),), volume))])
        placement = Placement(spacing_um or (1.0, 1.0, 1.0), (bool(spacing_um),) * 3, volume.origin)
        write_group(store, multiscales(pyramid, placement, "nuclei", "nearest") | {"image-label": {}})

    def _add(self, sums: Sums, volume: Callable[[], Volume], tiling: Tiling, work: Work, at: Path, step: str) -> None:
        """Run ``work`` on every block, with a checkpoint in the folder ``at``, and add what it returns to ``sums``."""
        checkpoint = Checkpoint(at, step, at.name)
        with contextlib.closing(map_blocks(self.runner, volume, tiling, work, lambda box: box, checkpoint)) as done:
            for arrays in _in_order(tiling, tracked(done, self.progress, step, tiling.block_count, " blocks")):
                rows = arrays.pop("ids") - 1
                for name, values in arrays.items():
                    sums[name][rows] += values


def drop_label_work(output: OutputFolder, keep: Path | None = None) -> None:
    """Remove the work files of all labellings but ``keep``."""
    for folder in set(output.work.glob(f"{_PREFIX}*")) - {keep}:
        discard(folder)


def _in_order(tiling: Tiling, done: Iterable[tuple[Box, Arrays, bool]]) -> Iterator[Arrays]:
    """Yield the blocks' results in the tiling's order, since the last bits of a sum of floats depend on it."""
    early, blocks = {}, tiling.blocks()
    due = next(blocks)
    for box, arrays, _ in done:
        early[box] = arrays
        while due in early:
            yield early.pop(due)
            due = next(blocks, due)


def _grow_block(grower: LabelGrower, pyramid: Pyramid, device: Device, channel: int, box: Box, read: Reader) -> Arrays:
    labels = grower.labels(get_backend(device), box)
    with shared_disk_errors(pyramid.folder):
        write_onward(pyramid, 0, (), box, labels)
    return sum_block(labels, read(box) if labels.any() else labels, channel, box, pyramid.levels[0].shape)


def _measure_block(pyramid: Pyramid, channel: int, box: Box, read: Reader) -> Arrays:
    with shared_disk_errors(pyramid.folder):
        labels = np.asarray(zarr.open_array(pyramid.folder / "0", mode="r")[box.slices])
    return sum_block(labels, read(box) if labels.any() else labels, channel, box, None)
