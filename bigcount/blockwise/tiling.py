"""Tiles and blocks.

::

    ┌────┬────┰────┬────┰──┐      A tile is what a network sees at once. All tiles have one shape,
    │    │    ┃    │    ┃  │      which follows from the volume alone, so results cannot depend on blocks.
    ├────┼────╂────┼────╂──┤
    │    │    ┃    │    ┃  │      A block (heavy lines) is one task: a whole number of tiles.
    ┝━━━━┿━━━━╋━━━━┿━━━━╋━━┥      Both are cut off at the volume's far faces.
    └────┴────┸────┴────┸──┘
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bigcount.geometry import Box, Lengths, Shape, as_shape

#: No block is larger, whatever is asked. It keeps 32-bit labels and indices safe.
MAX_BLOCK_VOXELS = 512**3
USUAL_BLOCK_VOXELS = 256**3
_TILE_SIDE = 128


@dataclass(frozen=True)
class Tiling:
    """A volume's shape, and those of its tiles and blocks, each (z, y, x) in voxels."""

    shape: Shape
    tile: Shape
    block: Shape

    def blocks(self) -> Iterator[Box]:
        """Yield the blocks in C order."""
        return Box.of(self.shape).split(self.block)

    @property
    def grid(self) -> Shape:
        """The number of blocks along each axis."""
        return as_shape(-(-size // side) for size, side in zip(self.shape, self.block, strict=True))

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        return math.prod(self.grid)

    def block_at(self, index: int) -> Box:
        """Return the block that ``blocks`` yields at ``index``."""
        start = np.multiply(np.unravel_index(index, self.grid), self.block)
        return Box(as_shape(start), as_shape(np.minimum(start + self.block, self.shape)))

    def largest_block(self) -> Box:
        """Return a block that is not cut off, with as much of the volume around it as any."""
        middle = [(count - 1) // 2 for count in self.grid]
        return self.block_at(int(np.ravel_multi_index(middle, self.grid)))


def choose_tile(shape: Shape, step: Lengths, stride: int) -> Shape:
    """Return the tile that covers ``shape`` most evenly, where one voxel is made from ``step`` input voxels."""
    # Large tiles waste less on halos. Small ones let a small volume use several cores, and limit
    # what one task reads when nuclei are large.
    side = _TILE_SIDE if math.prod(shape) > 4 * _TILE_SIDE**3 else _TILE_SIDE // 2
    longest = np.clip(4 * _TILE_SIDE / np.array(step) // stride * stride, _TILE_SIDE // 4, side)
    return as_shape(np.ceil(shape / np.ceil(shape / longest) / stride) * stride)


def plan_tiling(
    shape: Shape,
    tile: Shape,
    step: Lengths,
    asked: Shape | int,
    slots: int,
    fits: Callable[[Tiling], bool] = lambda _: True,
) -> Tiling:
    """Group tiles into blocks of about the ``asked`` shape in input voxels.

    Where that is a number, they have up to so many voxels of their own grid, fit in memory and keep ``slots`` busy.
    """
    tiles = np.ceil(np.divide(shape, tile))
    if isinstance(asked, tuple):
        group = np.clip(np.rint(np.array(asked, float) / step / tile), 1, tiles)
        while (group * tile).prod() > MAX_BLOCK_VOXELS:
            group[group.argmax()] = np.ceil(group.max() / 2)
    else:
        group = np.ones(3)
        for axis in (2, 1, 0) * 3:
            larger = np.minimum(np.where(np.arange(3) == axis, 2 * group, group), tiles)
            usual = (larger * tile).prod() * max(math.prod(step) / 4, 1) <= asked
            count = np.ceil(tiles / larger).prod()
            # Few blocks keep all slots busy only if they are alike, and share out evenly.
            is_even = not (tiles % larger).any() and not count % slots
            if usual and count >= (2 if is_even else 4) * slots and fits(Tiling(shape, tile, as_shape(larger * tile))):
                group = larger
    return Tiling(shape, tile, as_shape(group * tile))
