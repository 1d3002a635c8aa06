"""Join the parts of cores across the faces, edges and corners of blocks, while the blocks arrive.

Parts that share a vertex are one core. Each face, edge and corner between blocks is a *site*, and its vertices are
compared once, when the last block around it has arrived.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bigcount.blockwise.tiling import Tiling
from bigcount.counting.components import BlockCores, Cores, vertex_grid
from bigcount.geometry import Box, Shape

_BATCH = 2**19  # cores and vertices
_Held = tuple[BlockCores, NDArray[np.intp]]  # with the site of each vertex


def merge_seams(
    blocks: Iterable[tuple[Box, BlockCores]], tiling: Tiling, part_ids: PartIds | None = None, batch: int = _BATCH
) -> Iterator[Cores]:
    """Yield every whole core once, in batches. Blocks may come in any order.

    Only the cores that border on a block still to come are held, so memory follows the front between the finished
    blocks and the rest.
    """
    # Along each axis, even places are the planes between blocks, and odd ones the blocks' insides.
    along = [np.r_[1, np.resize([1, 2], 2 * count - 1), 1].astype(np.int8) for count in tiling.grid]
    awaited = functools.reduce(np.multiply.outer, along)
    held: list[_Held] = []
    front = arrived = 0
    for box, found in blocks:
        first = 2 * np.floor_divide(box.start, tiling.block)
        awaited[*(slice(at, at + 3) for at in first)] -= 1
        if found.size:
            if part_ids:
                found = replace(
                    found, cores=replace(found.cores, names=part_ids.name(first // 2, len(found.cores.peaks)))
                )
            vertices = zip(
                np.unravel_index(found.seam_vertices, vertex_grid(tiling.shape)), box.spans, first, strict=True
            )
            sites = [at + (vertex > start) + (vertex == stop) for vertex, (start, stop), at in vertices]
            held.append((found, np.ravel_multi_index(sites, awaited.shape)))
            arrived += found.size
        # Waiting for more than the front holds keeps the cost of carrying it in proportion.
        if arrived > max(batch, front):
            whole, rest = _join(held, awaited, part_ids)
            held, front, arrived = [rest], rest[0].size, 0
            yield whole
    assert not awaited.any(), "a block is missing"
    if held:
        yield _join(held, awaited, part_ids)[0]


def _join(held: list[_Held], awaited: NDArray[np.int8], part_ids: PartIds | None) -> tuple[Cores, _Held]:
    """Return the cores that are whole, and those that an awaited block may add to."""
    blocks, sites = [block for block, _ in held], np.concatenate([sites for _, sites in held])
    firsts = np.cumsum([0, *(len(block.cores.peaks) for block in blocks)])
    vertices = np.concatenate([block.seam_vertices for block in blocks])
    parts = np.concatenate([block.seam_cores + first for block, first in zip(blocks, firsts, strict=False)])
    is_open = awaited.take(sites) > 0

    order = np.flatnonzero(~is_open)
    order = order[vertices[order].argsort()]
    shared = np.flatnonzero(np.diff(vertices[order]) == 0)
    links = (parts[order[shared]], parts[order[shared + 1]])
    graph = sparse.coo_array((np.ones(len(shared), bool), links), shape=(firsts[-1], firsts[-1]))
    count, core_of_part = connected_components(graph, directed=False)

    names = [block.cores.names for block in blocks if block.cores.names is not None]
    joined = part_ids.join(np.concatenate(names), core_of_part, count) if part_ids else None
    sums = np.concatenate([block.cores.sums for block in blocks])
    cores = Cores(np.zeros((count, sums.shape[1]), np.int64), np.zeros(count, np.uint8), joined)
    for total, column in zip(cores.sums.T, sums.T, strict=True):
        np.add.at(total, core_of_part, column)
    np.maximum.at(cores.peaks, core_of_part, np.concatenate([block.cores.peaks for block in blocks]))
    front = BlockCores(cores, vertices[is_open], core_of_part[parts[is_open]])
    unfinished = front.on_seams()
    return cores.select(~unfinished), (front.select(unfinished), sites[is_open])


class PartIds:
    """Tracks which parts became which nucleus, so that the labels can take the ids of the table.

    Parts get provisional ids, or *names*, in the order of their arrival. A joined core takes the least among its parts.
    """

    def __init__(self, grid: Shape) -> None:
        self.firsts = np.zeros(grid, np.int64)  #: the name of each block's first part
        self._named = 0
        self._renamed: list[tuple[NDArray[np.int64], NDArray[np.int64]]] = []

    def name(self, block: Iterable[int], parts: int) -> NDArray[np.int64]:
        """Return new provisional ids for the parts in the block at a (z, y, x) index of the tiling."""
        self.firsts[*block] = self._named
        self._named += parts
        return np.arange(self._named - parts, self._named)

    def join(self, names: NDArray[np.int64], core_of_part: NDArray[np.int32], cores: int) -> NDArray[np.int64]:
        """Return each joined core's provisional id, and remember the ids that it replaces."""
        least = np.full(cores, self._named)
        np.minimum.at(least, core_of_part, names)
        changed = names != least[core_of_part]
        self._renamed.append((names[changed], least[core_of_part[changed]]))
        return least

    def ids(self, names_in_order: Iterable[NDArray[np.int64]]) -> NDArray[np.uint32]:
        """Return the table's id for each provisional id, or 0 for a part of no nucleus."""
        ids, done = np.zeros(self._named, np.uint32), 0
        for names in names_in_order:
            ids[names] = np.arange(done, done := done + len(names)) + 1
        for old, new in reversed(self._renamed):
            ids[old] = ids[new]
        return ids
