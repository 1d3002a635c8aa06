"""Find the cores in a block's thresholded map, and join their parts across the seams between blocks.

Parts that share a vertex are one core. Each face, edge and corner between blocks is a *site*, and its vertices are
compared once, when the last block around it has arrived.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bigcount.backend import Array, Backend
from bigcount.blockwise.tiling import Tiling
from bigcount.geometry import Box, Shape, as_shape
from bigcount.measuring.labels import FIRST_CORE

_CORNERS = np.indices((2, 2, 2)).reshape(3, 8)
_BATCH = 2**19  # cores and vertices


@dataclass(frozen=True)
class Cores:
    """Connected components of a thresholded map, or their parts in one block. Integer sums add up exactly."""

    #: (n, 5 or more): voxels, weight, weight times z, y and x on the method's grid, and times any other values
    sums: NDArray[np.int64]
    peaks: NDArray[np.uint8]  #: (n,): the highest distance
    names: NDArray[np.int64] | None = None  #: (n,): provisional ids from ``PartIds``, where labels need them

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The (n,) numbers of voxels."""
        return self.sums[:, 0]

    @property
    def centres(self) -> NDArray[np.float64]:
        """The (n, 3) weighted centres, in voxels of the method's grid."""
        return np.asarray(self.sums[:, 2:5] / self.sums[:, 1:2])

    @property
    def means(self) -> NDArray[np.float64]:
        """The (n, k) weighted means of the other values, such as size and contrast."""
        return np.asarray(self.sums[:, 5:] / self.sums[:, 1:2])

    def select(self, keep: NDArray[np.bool_]) -> Cores:
        """Return the cores that an (n,) mask marks."""
        return Cores(self.sums[keep], self.peaks[keep], None if self.names is None else self.names[keep])


@dataclass(frozen=True)
class BlockCores:
    """A block's cores, and the points at which they touch other blocks."""

    cores: Cores
    seam_vertices: NDArray[np.int64]  #: (m,): the cores' vertices on another block, by flat index in ``vertex_grid``
    seam_cores: NDArray[np.int32]  #: (m,): the row of ``cores`` that each belongs to
    map: NDArray[np.uint32] | None = None  #: for labels, as ``measuring.labels`` describes it

    @property
    def size(self) -> int:
        """The number of cores and seam vertices, as a measure of memory."""
        return len(self.cores.peaks) + len(self.seam_vertices)

    def on_seams(self) -> NDArray[np.bool_]:
        """Mark the cores that another block may add to."""
        marks = np.zeros(len(self.cores.peaks), bool)
        marks[self.seam_cores] = True
        return marks

    def select(self, keep: NDArray[np.bool_]) -> BlockCores:
        """Keep some cores, among which are all those on seams."""
        rows = (keep.cumsum() - 1).astype(np.int32)
        return BlockCores(self.cores.select(keep), self.seam_vertices, rows[self.seam_cores])

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays that a checkpoint saves, which leave out the map."""
        return {
            "sums": self.cores.sums,
            "peaks": self.cores.peaks,
            "seam_vertices": self.seam_vertices,
            "seam_cores": self.seam_cores,
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> BlockCores:
        """Undo ``to_arrays``."""
        return cls(Cores(arrays["sums"], arrays["peaks"]), arrays["seam_vertices"], arrays["seam_cores"])


_Held = tuple[BlockCores, NDArray[np.intp]]  # with the site of each vertex
NO_BLOCK_CORES = BlockCores(
    Cores(np.empty((0, 5), np.int64), np.empty(0, np.uint8)), np.empty(0, np.int64), np.empty(0, np.int32)
)


def vertex_grid(shape: Shape) -> Shape:
    """Return the shape of the grid of the voxels' corners. Voxels are 26-connected just where they share one."""
    return as_shape(np.add(shape, 1))


def find_cores(
    backend: Backend,
    distance: Array,
    level: int,
    block: Box,
    shape: Shape,
    body: Array | None = None,
    summands: Callable[[list[Array]], list[Array]] = lambda position: [1, *position],
) -> BlockCores:
    """Find the 26-connected components above ``level`` in the ``block`` of a volume of ``shape``.

    Given the ``body`` of the nuclei, also draw the cores on it as a map. ``summands`` gives, for the positions of
    voxels, the integers that their weights are multiplied by in ``Cores.sums``.
    """
    xp = backend.xp
    mask = distance > level
    flat = xp.flatnonzero(mask)
    drawn = None if body is None else backend.to_host(body).astype(np.uint32, order="C")
    if not flat.size:
        return replace(NO_BLOCK_CORES, map=drawn)
    core, count = backend.label(mask, flat)
    if drawn is not None:
        drawn.put(backend.to_host(flat), backend.to_host(core) + FIRST_CORE)
    height = distance.ravel()[flat].astype(np.int32)
    position = [axis + start for axis, start in zip(xp.unravel_index(flat, block.shape), block.start, strict=True)]

    # Weights rise from the threshold, so a voxel that barely passes it barely moves the centre.
    # Their sums stay far below 2⁵³, so bincount's floats are exact in any order.
    weight = (height - level).astype(np.float64)
    sums = [xp.bincount(core, weights=w) for w in (xp.ones_like(weight), *(weight * s for s in summands(position)))]
    peaks = xp.zeros(int(count), np.int32)
    xp.maximum.at(peaks, core, height)
    cores = Cores(backend.to_host(xp.stack(sums, axis=1)).astype(np.int64), backend.to_host(peaks).astype(np.uint8))

    at_seam = _on_seam(position, block, shape, extent=1)
    corners = [backend.to_host(along[at_seam])[:, None] + step for along, step in zip(position, _CORNERS, strict=True)]
    shared = _on_seam(corners, block, shape, extent=0)
    numbers = np.ravel_multi_index([along[shared] for along in corners], vertex_grid(shape))
    vertices, first = np.unique(numbers, return_index=True)
    return BlockCores(cores, vertices, backend.to_host(core[at_seam])[shared.nonzero()[0][first]], drawn)


def _on_seam(position: list[Array], block: Box, shape: Shape, *, extent: int) -> Array:
    """Mark the voxels, of ``extent`` 1, or the vertices, of extent 0, that touch another block."""
    z, y, x = (
        ((along == start) & (start > 0)) | ((along == stop - extent) & (stop < size))
        for along, (start, stop), size in zip(position, block.spans, shape, strict=True)
    )
    return z | y | x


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
                names = part_ids.name(first // 2, len(found.cores.peaks))
                found = replace(found, cores=replace(found.cores, names=names))
            vertices = np.unravel_index(found.seam_vertices, vertex_grid(tiling.shape))
            axes = zip(vertices, box.spans, first, strict=True)
            sites = [at + (vertex > start) + (vertex == stop) for vertex, (start, stop), at in axes]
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
