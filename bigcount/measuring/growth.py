"""Grow cores to whole nuclei: each foreground voxel goes to the core that is nearest to it, or to its vote.

A map's lowest byte tells how far within a nucleus a voxel lies, and the bits above it may hold the voxel's vote.
A core's voxels hold ``FIRST_CORE`` plus its row in the block's cores instead.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs  # type: ignore[import-untyped,unused-ignore]
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from bigcount.backend import Array, Backend
from bigcount.blockwise.checkpoint import Checkpoint
from bigcount.blockwise.staging import shared_disk_errors
from bigcount.blockwise.tiling import Tiling
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Shape, as_shape
from bigcount.io.output import replacing
from bigcount.resample import Resampling, read_resampled

_PART_SIDE = 160  # on the model's grid: the most that one distance transform takes, without its halo
_DIAGONAL_FALL = 21  # of 255: about what a typical nucleus's map falls over the extra length of a diagonal step
_MAP_CELL = (64, 64, 64)  # compressed apart, so that a halo costs little to read
_CODEC = numcodecs.Zstd(level=1, checksum=True)
FIRST_CORE = 2**23  #: in a map, the value of the first core
LONGEST_VOTE = 15  #: voxels along each axis, in five bits with their sign
_VOTE_SHIFTS = (8, 13, 18)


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
        for part in box.split(self._part(box)):
            if (grown := self._grow(backend, part)) is not None:
                labels[part.within(box)] = backend.to_host(grown)
        return labels

    def _part(self, box: Box) -> Shape:
        sides = np.array(box.shape)
        return as_shape(np.ceil(sides / np.ceil(sides / self.grid.step / _PART_SIDE)))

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
            votes = zip(
                xp.unravel_index(flat, source.shape), unpack_votes(voxels.ravel()[flat]), source.shape, strict=True
            )
            z, y, x = ((along + vote).clip(0, size - 1) for along, vote, size in votes)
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
