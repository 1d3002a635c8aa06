"""Label volumes and binary masks, measured and searched slab by slab.

A slab's voxels hold *keys*: the ids of a label volume, or the numbered pieces of a mask, which are joined
across slabs. Nuclei are then known by their index, from 0, whatever their keys.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

from bigcount.errors import BigcountError
from bigcount.geometry import runs_along_x
from bigcount.io.volume import Volume

_SLAB_VOXELS = 2**22
_READ_VOXELS = 2**28  # the most that is read at once, to decode deep chunks only once
_SCATTERED = 0.05  # a label that fills less of its bounding box is no nucleus
_KEY_TYPES = {"b": np.int64, "i": np.int64, "u": np.uint64, "f": np.float64}  # of native byte order, as pandas needs
_SUMMED = {"size": "sum"} | {f"{axis}_{how}": how for how in ("sum", "min", "max") for axis in "zyx"}

Slab = tuple[int, NDArray[Any]]  #: its first plane, and its keys


@dataclass(frozen=True, eq=False)
class Labels:
    """The nuclei of a label volume or a mask, with their sizes and (n, 3) centres in voxels."""

    volume: Volume
    is_mask: bool
    keys: NDArray[Any]  #: sorted
    owners: NDArray[np.intp]  #: the nucleus of each key
    sizes: NDArray[np.int64]  #: of each nucleus, in voxels
    centres: NDArray[np.float64]
    extents: NDArray[np.int64]  #: the shapes of the bounding boxes
    cut: NDArray[np.bool_]  #: whether it touches a face of the volume

    @property
    def whole(self) -> NDArray[np.bool_]:
        """The nuclei that show what is typical: those clear of the faces, if there are any."""
        return self.cut if self.cut.all() else ~self.cut

    def slabs(self) -> Iterator[Slab]:
        """Yield the slabs, which are cut alike in all volumes of one shape."""
        return ((z, keys) for z, keys, _ in _pieces(self.volume)) if self.is_mask else _slabs(self.volume)

    def nuclei(self, keys: NDArray[Any]) -> NDArray[np.intp]:
        """Return the nuclei that keys other than 0 belong to."""
        return self.owners[np.searchsorted(self.keys, keys)]


def measure_labels(volume: Volume) -> Labels:
    """Measure each label or, where the volume has one value besides 0, each connected component."""
    parts = _sum_by_key(_slabs(volume))
    owners = np.arange(len(parts))
    if is_mask := len(parts) == 1:
        links = []

        def linked() -> Iterator[Slab]:
            for z, keys, joined in _pieces(volume):
                links.append(joined)
                yield z, keys

        parts = _sum_by_key(linked())
        above, below = np.searchsorted(parts.index, np.hstack(links))
        graph = sparse.coo_array((np.ones(len(above), bool), (above, below)), (len(parts),) * 2)
        owners = connected_components(graph, directed=False)[1]

    nuclei = parts.groupby(owners).agg(_SUMMED)
    sizes = nuclei["size"].to_numpy()
    sums, first, last = (nuclei.filter(like=how).to_numpy() for how in ("_sum", "_min", "_max"))
    extents = last - first + 1
    if not is_mask and sizes[sizes < _SCATTERED * extents.prod(axis=1)].sum() > sizes.sum() / 2:
        raise _not_labels(volume, "Each value is scattered widely")
    cut = ((first == 0) | (last + 1 == volume.shape)).any(axis=1)
    return Labels(volume, is_mask, parts.index.to_numpy(), owners, sizes, sums / sizes[:, None], extents, cut)


def _slabs(volume: Volume) -> Iterator[Slab]:
    planes, area = volume.shape[0], volume.shape[1] * volume.shape[2]
    depth = max(_SLAB_VOXELS // area, 1)
    step = depth * max(-(-min(volume.chunks[0], _READ_VOXELS // area) // depth), 1)
    for start in range(0, planes, step):
        read = np.asarray(volume.voxels[start : start + step, 0 : volume.shape[1], 0 : volume.shape[2]])
        for z in range(0, len(read), depth):
            keys = read[z : z + depth]
            if keys.dtype.kind == "f" and not (np.isfinite(keys).all() and (keys == keys.round()).all()):
                raise _not_labels(volume, "There are values that are not whole numbers")
            yield start + z, keys


def _pieces(mask: Volume) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
    """Yield each slab with its components numbered, and the (2, n) keys that touch across the seam above it."""
    taken, last_plane = 0, np.zeros(mask.shape[1:], np.int64)
    for z, slab in _slabs(mask):
        # With the plane above included, components meet across the seam by faces, edges and corners.
        keys, count = ndimage.label(np.concatenate([last_plane[None] != 0, slab != 0]), np.ones((3, 3, 3)), np.int64)
        keys[keys > 0] += taken
        goes_on = np.isin(keys[0], keys[1][keys[1] > 0])
        yield z, keys[1:], np.unique([last_plane[goes_on], keys[0][goes_on]], axis=1)
        taken, last_plane = taken + count, keys[-1]


def _sum_by_key(slabs: Iterable[Slab]) -> pd.DataFrame:
    """Return the columns of ``_SUMMED`` for each key, in the order of the keys."""
    parts = []
    for start, keys in slabs:
        # A label is a few runs along x, and sorting those by key takes far less time than sorting its voxels.
        firsts, lengths = runs_along_x(keys)
        kept = (ids := keys.take(firsts)) != 0
        sizes = lengths[kept]
        z, y, x = np.unravel_index(firsts[kept], keys.shape)
        runs = {"size": sizes}
        for axis, low, high in zip("zyx", (z + start, y, x), (z + start, y, x + sizes - 1), strict=True):
            runs |= {f"{axis}_sum": (low + high) * sizes // 2, f"{axis}_min": low, f"{axis}_max": high}
        parts.append(pd.DataFrame(runs).groupby(ids[kept].astype(_KEY_TYPES[keys.dtype.kind])).agg(_SUMMED))
    return pd.concat(parts).groupby(level=0).agg(_SUMMED)


def _not_labels(volume: Volume, cause: str) -> BigcountError:
    return BigcountError(
        f"{cause} in {volume.name}, so it is not a label volume; give one with an id for each nucleus, or a mask."
    )
