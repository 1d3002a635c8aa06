"""Join the parts of cores across the faces, edges and corners of blocks."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bigcount.counting.components import BlockCores, Cores, voxel_keys
from bigcount.geometry import Shape

_LATER_NEIGHBOURS = [step for step in itertools.product((-1, 0, 1), repeat=3) if step > (0, 0, 0)]


def merge_cores(blocks: Sequence[BlockCores], shape: Shape) -> Cores:
    """Return the whole cores of a volume of ``shape``, in no particular order."""
    firsts = np.cumsum([0, *(len(block.cores.peaks) for block in blocks)])
    keys = np.concatenate([block.seam_voxels for block in blocks])
    parts = np.concatenate([block.seam_cores + first for block, first in zip(blocks, firsts, strict=False)])
    order = keys.argsort()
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
    np.add.at(whole.sums, core_of_part, np.concatenate([block.cores.sums for block in blocks]))
    np.maximum.at(whole.peaks, core_of_part, np.concatenate([block.cores.peaks for block in blocks]))
    return whole
