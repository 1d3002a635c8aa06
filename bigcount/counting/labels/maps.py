"""What a count keeps of each block, so that labels need no second run of the generator.

A map's lowest byte tells how far within a nucleus a voxel lies, and the bits above it may hold the voxel's vote.
A core's voxels hold ``FIRST_CORE`` plus its row in the block's cores instead.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs  # type: ignore[import-untyped,unused-ignore]
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from bigcount.backend import Array
from bigcount.blockwise.tiling import Tiling
from bigcount.converting.scratch import seeing
from bigcount.counting.components import FIRST_CORE
from bigcount.errors import BigcountError
from bigcount.geometry import Box
from bigcount.io.atomic import replacing

_CELL = (64, 64, 64)  # compressed apart, so that a halo costs little to read
_CODEC = numcodecs.Zstd(level=1, checksum=True)
LONGEST_VOTE = 15  #: voxels along each axis, in five bits with their sign
_VOTE_SHIFTS = (8, 13, 18)


def pack_votes(ways: list[Array]) -> Array:
    """Return a map's bits for votes along z, y and x, in whole voxels."""
    z, y, x = ((way.clip(-LONGEST_VOTE, LONGEST_VOTE) & 31) << s for way, s in zip(ways, _VOTE_SHIFTS, strict=True))
    return z | y | x


def unpack_votes(voxels: Array) -> list[Array]:
    return [((voxels >> shift).astype(np.int32) + 16 & 31) - 16 for shift in _VOTE_SHIFTS]


@dataclass(frozen=True)
class Maps:
    """A file for each block, which workers write and read."""

    folder: Path
    tiling: Tiling

    def path(self, block: Box) -> Path:
        return self.folder / _name(block)

    def save(self, block: Box, voxels: NDArray[Any] | None) -> None:
        cells = {}
        for cell in () if voxels is None else block.split(_CELL):
            if top := (part := voxels[cell.within(block)]).max():  # type: ignore[index]
                narrow = np.ascontiguousarray(part, np.min_scalar_type(top))
                cells[_name(cell)] = np.frombuffer(_CODEC.encode(narrow), np.uint8)
        with seeing(self.folder), replacing(self.path(block)) as partial:
            partial.write_bytes(safetensors.numpy.save(cells))

    def load(self, box: Box) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Return the map, with 255 in cores, and the ids of the cores that are nuclei."""
        body, seeds = np.zeros(box.shape, np.uint32), np.zeros(box.shape, np.uint32)
        with seeing(self.folder):
            ids, firsts = (np.load(self.folder / f"{name}.npy", "r") for name in ("ids", "firsts"))
        for block in box.snap(self.tiling.block).intersect(Box.of(self.tiling.shape)).split(self.tiling.block):
            first = firsts[*np.floor_divide(block.start, self.tiling.block)]
            for cell, voxels in self._cells(block, box.snap(_CELL).intersect(block)).items():
                part = cell.intersect(box)
                held = voxels[part.within(cell)]
                body[part.within(box)] = held
                if held.itemsize > 2:
                    in_core = held >= FIRST_CORE
                    body[part.within(box)][in_core] = 255
                    seeds[part.within(box)][in_core] = ids[first + (held[in_core] - FIRST_CORE)]
        return body, seeds

    def number(self, ids: NDArray[np.uint32], firsts: NDArray[np.int64]) -> None:
        """Give the id of every part of a core, or 0; and for each block, where its parts begin among those."""
        np.save(self.folder / "ids.npy", ids)
        np.save(self.folder / "firsts.npy", firsts)

    def _cells(self, block: Box, wanted: Box) -> dict[Box, NDArray[Any]]:
        try:
            with seeing(self.folder), safetensors.safe_open(self.path(block), "np") as file:
                stored = set(file.keys())
                cells = [cell for cell in wanted.split(_CELL) if _name(cell) in stored]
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
