"""Join the parts of cores across the faces, edges and corners of blocks, while the blocks arrive."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bigcount.blockwise.tiling import Tiling
from bigcount.counting.components import BlockCores, Cores, key_voxels, voxel_keys
from bigcount.geometry import Box, Shape

_LATER_NEIGHBOURS = [step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)]
_BATCH = 2**19  # cores and seam voxels


def merge_cores(blocks: Iterable[tuple[Box, BlockCores]], tiling: Tiling, batch: int = _BATCH) -> Iterator[Cores]:
    """Yield every whole core once, in batches. Blocks may come in any order.

    Only the cores that border on a block still to come are held, so memory follows the front between the finished
    blocks and the rest.
    """
    waiting = np.ones(tiling.grid, bool)
    held: list[BlockCores] = []
    front = arrived = 0
    for box, found in blocks:
        waiting[tuple(np.floor_divide(box.start, tiling.block))] = False
        if len(found.cores.peaks):
            held.append(found)
            arrived += found.size
        # Waiting for more than the front holds keeps the cost of joining it again in proportion.
        if arrived > max(batch, 2 * front):
            whole, rest = _split(_join(held, tiling.shape), waiting, tiling)
            held, front, arrived = [rest], rest.size, 0
            yield whole
    assert not waiting.any(), "a block is missing"
    if held:
        yield _join(held, tiling.shape).cores


def _join(blocks: list[BlockCores], shape: Shape) -> BlockCores:
    firsts = np.cumsum([0, *(len(block.cores.peaks) for block in blocks)])
    keys = np.concatenate([block.seam_voxels for block in blocks])
    parts = np.concatenate([block.seam_cores + first for block, first in zip(blocks, firsts, strict=False)])
    order = keys.argsort(kind="stable")  # each block's keys are sorted already, which this kind makes use of
    keys, parts = keys[order], parts[order]

    links = []
    for step in _LATER_NEIGHBOURS:
        wanted = keys + voxel_keys(step[0], step[1], step[2], shape)
        found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        joined = (keys[found] == wanted) & (parts[found] != parts)
        links.append([parts[joined], parts[found[joined]]])
    here, there = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(here), bool), (here, there)), shape=(firsts[-1], firsts[-1]))
    count, core_of_part = connected_components(graph, directed=False)

    whole = Cores(np.zeros((count, 5), np.int64), np.zeros(count, np.uint8))
    for total, column in zip(whole.sums.T, np.concatenate([block.cores.sums for block in blocks]).T, strict=True):
        np.add.at(total, core_of_part, column)
    np.maximum.at(whole.peaks, core_of_part, np.concatenate([block.cores.peaks for block in blocks]))
    return BlockCores(whole, keys, core_of_part[parts])


def _split(joined: BlockCores, waiting: NDArray[np.bool_], tiling: Tiling) -> tuple[Cores, BlockCores]:
    """Part the whole cores from those that a waiting block may add to."""
    position = key_voxels(joined.seam_voxels, tiling.shape)
    around = [
        (np.maximum(along - 1, 0) // side, np.minimum(along + 1, size - 1) // side)
        for along, side, size in zip(position, tiling.block, tiling.shape, strict=True)
    ]
    exposed = np.any([waiting[corner] for corner in itertools.product(*around)], axis=0)
    front = BlockCores(joined.cores, joined.seam_voxels[exposed], joined.seam_cores[exposed])
    unfinished = front.on_seams()
    return joined.cores.select(~unfinished), front.select(unfinished)
