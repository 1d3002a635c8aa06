"""Grow cores to whole nuclei, and write ``labels.ome.zarr`` with the sums from which each nucleus is measured.

A map's lowest byte tells how far within a nucleus a voxel lies, and the bits above it may hold the voxel's vote.
A core's voxels hold ``FIRST_CORE`` plus its row in the block's cores instead.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numcodecs  # type: ignore[import-untyped,unused-ignore]
import numpy as np
import safetensors
import safetensors.numpy
import zarr
from numpy.typing import NDArray

from bigcount.backend import Array, Backend, Device, get_backend
from bigcount.blockwise.checkpoint import Arrays, Checkpoint, Work, map_blocks
from bigcount.blockwise.pyramid import FrameGroup, write_coarser_levels, write_onward
from bigcount.blockwise.run import Runner
from bigcount.blockwise.staging import shared_disk_errors, staged
from bigcount.blockwise.tiling import Tiling
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Reader, as_lengths, as_shape
from bigcount.io.ome_zarr import Placement, Pyramid, create_levels, multiscales, plan_levels, write_group
from bigcount.io.output import LABELS, OutputFolder, digest_of, discard, replacing
from bigcount.io.tables import Columns
from bigcount.io.volume import Volume
from bigcount.measuring.properties import Sums, measure, sum_block, sums_dtype
from bigcount.resample import Resampling, read_resampled
from bigcount.results.table import Table
from bigcount.text import Progress, tracked

_PART_SIDE = 160  # on the model's grid: the most that one distance transform takes, without its halo
_DIAGONAL_FALL = 21  # of 255: about what a typical nucleus's map falls over the extra length of a diagonal step
_MAP_CELL = (64, 64, 64)  # compressed apart, so that a halo costs little to read
_CODEC = numcodecs.Zstd(level=1, checksum=True)
FIRST_CORE = 2**23  #: in a map, the value of the first core
LONGEST_VOTE = 15  #: voxels along each axis, in five bits with their sign
_VOTE_SHIFTS = (8, 13, 18)
_PREFIX = "labels-"


@dataclass(frozen=True)
class LabelGrowth:
    """How cores become whole nuclei."""

    level: float  #: of the map, above which the foreground lies
    reach: float  #: from a core, in voxels of the method's grid
    is_widened: bool = False  #: whether the map is first carried one voxel outward
    follows_votes: bool = False  #: whether the reach is from the centre that a voxel votes for, and not from the voxel


@dataclass(frozen=True)
class LabelGrower:
    """Grows labels in parts that follow from the volume alone, so that not even a tie depends on the blocks."""

    maps: BlockMaps
    grid: Resampling
    growth: LabelGrowth

    def labels(self, backend: Backend, box: Box) -> NDArray[np.uint32]:
        """Return the (z, y, x) ids in a box of the input's grid, with 0 for background."""
        labels = np.zeros(box.shape, np.uint32)
        parts = np.ceil(np.divide(box.shape, self.grid.step) / _PART_SIDE)
        for part in box.split(as_shape(np.ceil(box.shape / parts))):
            if (grown := self._grow(backend, part)) is not None:
                labels[part.within(box)] = backend.to_host(grown)
        return labels

    def _grow(self, backend: Backend, part: Box) -> Array | None:
        xp, back = backend.xp, Resampling(self.grid.model_shape, self.grid.input_shape)
        reach = math.ceil(self.growth.reach) + LONGEST_VOTE * self.growth.follows_votes
        source = back.source(part).grow(reach).intersect(Box.of(back.input_shape))
        voxels, seeds = self.maps.load(source)
        if not seeds.any():
            return None
        voxels, seeds = xp.asarray(voxels), xp.asarray(seeds)
        depth = _widen(backend, voxels.astype(np.uint8)) if self.growth.is_widened else voxels.astype(np.uint8)
        # The outline is drawn on the input's grid, where it can be smooth. Only the owner comes from the model's.
        inside = read_resampled(backend, lambda box: depth[box.within(source)], back, part) > self.growth.level
        z, y, x = (xp.asarray((back.nearest(axis, part) - source.start[axis]).astype(np.int32)) for axis in range(3))
        flat = ((z[:, None, None] * source.shape[1] + y[:, None]) * source.shape[2] + x)[inside]
        if self.growth.follows_votes:
            places, votes = xp.unravel_index(flat, source.shape), unpack_votes(voxels.ravel()[flat])
            z, y, x = ((places[axis] + votes[axis]).clip(0, size - 1) for axis, size in enumerate(source.shape))
            flat = (z * source.shape[1] + y) * source.shape[2] + x
        labels = xp.zeros(part.shape, np.uint32)
        labels[inside] = backend.nearest(seeds, flat, self.growth.reach) if self.growth.reach else seeds.ravel()[flat]
        if min(self.grid.step) >= 1:
            return labels
        # Where the input is the coarser grid, a small nucleus could fall between its planes. Its core cannot.
        cores = xp.nonzero(seeds)
        places = [xp.asarray(self.grid.nearest(axis, source) - part.start[axis])[cores[axis]] for axis in range(3)]
        z, y, x = ((along >= 0) & (along < size) for along, size in zip(places, part.shape, strict=True))
        of_cores = xp.zeros_like(labels)
        xp.maximum.at(of_cores, tuple(along[z & y & x] for along in places), seeds[cores][z & y & x])
        return xp.where(of_cores > 0, of_cores, labels)


def _widen(backend: Backend, distance: Array) -> Array:
    """Carry the map one voxel outward, so that an outline follows from its slope and not from its uncertain foot."""
    xp = backend.xp
    distance = xp.minimum(distance, 160).astype(np.int16)  # a core stands at 255, which is not its height
    for axis in range(3):
        along = xp.moveaxis(distance, axis, 0)
        lowered = along - _DIAGONAL_FALL
        along[1:] = xp.maximum(along[1:], lowered[:-1])
        along[:-1] = xp.maximum(along[:-1], lowered[1:])
    return distance


def pack_votes(votes: list[Array]) -> Array:
    """Return a map's bits for votes along z, y and x, in whole voxels."""
    z, y, x = ((vote.clip(-LONGEST_VOTE, LONGEST_VOTE) & 31) << s for vote, s in zip(votes, _VOTE_SHIFTS, strict=True))
    return z | y | x


def unpack_votes(voxels: Array) -> list[Array]:
    """Return the votes along z, y and x that a map's voxels hold, in whole voxels."""
    return [((voxels >> shift).astype(np.int32) + 16 & 31) - 16 for shift in _VOTE_SHIFTS]


@dataclass(frozen=True)
class BlockMaps:
    """The maps that labels grow on, in a file for each block, which workers write and read."""

    folder: Path
    tiling: Tiling

    @classmethod
    def open(cls, checkpoint: Checkpoint, tiling: Tiling) -> BlockMaps:
        """Return the maps that go with a checkpoint's blocks."""
        folder = checkpoint.files(tiling.block).absolute()
        folder.mkdir(exist_ok=True)
        checkpoint.path(tiling.block).touch()  # by which the folder is found, to be removed
        return cls(folder, tiling)

    def path(self, block: Box) -> Path:
        """Return the file of a block's map."""
        return self.folder / _name(block)

    def save(self, block: Box, voxels: NDArray[Any] | None) -> None:
        """Write a block's (z, y, x) map. None stands for one that is all 0."""
        cells = {}
        for cell in () if voxels is None else block.split(_MAP_CELL):
            if top := (part := voxels[cell.within(block)]).max():  # type: ignore[index]
                narrow = np.ascontiguousarray(part, np.min_scalar_type(top))
                cells[_name(cell)] = np.frombuffer(_CODEC.encode(narrow), np.uint8)
        with shared_disk_errors(self.folder), replacing(self.path(block)) as partial:
            partial.write_bytes(safetensors.numpy.save(cells))

    def load(self, box: Box) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Return the map, with 255 in cores, and the ids of the cores that are nuclei."""
        voxels, seeds = np.zeros(box.shape, np.uint32), np.zeros(box.shape, np.uint32)
        with shared_disk_errors(self.folder):
            ids, firsts = (np.load(self.folder / f"{name}.npy", "r") for name in ("ids", "firsts"))
        for block in box.snap(self.tiling.block).intersect(Box.of(self.tiling.shape)).split(self.tiling.block):
            first = firsts[*np.floor_divide(block.start, self.tiling.block)]
            for cell, stored in self._cells(block, box.snap(_MAP_CELL).intersect(block)).items():
                part = cell.intersect(box)
                held = stored[part.within(cell)]
                voxels[part.within(box)] = held
                if held.itemsize > 2:
                    in_core = held >= FIRST_CORE
                    voxels[part.within(box)][in_core] = 255
                    seeds[part.within(box)][in_core] = ids[first + (held[in_core] - FIRST_CORE)]
        return voxels, seeds

    def number(self, ids: NDArray[np.uint32], firsts: NDArray[np.int64]) -> None:
        """Store the id of every part of a core, or 0; and for each block, where its parts begin among those."""
        np.save(self.folder / "ids.npy", ids)
        np.save(self.folder / "firsts.npy", firsts)

    def _cells(self, block: Box, wanted: Box) -> dict[Box, NDArray[Any]]:
        try:
            with shared_disk_errors(self.folder), safetensors.safe_open(self.path(block), "np") as file:
                stored = set(file.keys())
                cells = [cell for cell in wanted.split(_MAP_CELL) if _name(cell) in stored]
                data = [_CODEC.decode(file.get_tensor(_name(cell))) for cell in cells]
        except (safetensors.SafetensorError, RuntimeError) as error:
            self.path(block).unlink(missing_ok=True)
            raise BigcountError(f"{self.path(block)} was damaged; run the same command again to redo it.") from error
        return {
            cell: np.frombuffer(raw, f"u{len(raw) // cell.size}").reshape(cell.shape)
            for cell, raw in zip(cells, data, strict=True)
        }


def _name(box: Box) -> str:
    return "-".join(map(str, box.start))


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
