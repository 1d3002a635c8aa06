"""Draw ellipsoids as wobbly nuclei that press against each other, with their distance map."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Shape
from bigcount.synthetic.blas import one_blas_thread
from bigcount.synthetic.fields import Field, smooth_noise
from bigcount.synthetic.placement import Ellipsoids, Packing

_REACH = 1.25  # in radii: how far a nucleus is felt by its neighbours


@dataclass(frozen=True)
class Nuclei:
    """Drawn nuclei.

    ``depth`` is the distance to a nucleus's surface in units of that nucleus's own radii: 1 at the centre,
    0 on the surface and negative outside. Unlike a Euclidean distance it has a single peak in an elongated
    nucleus, and one threshold serves all sizes.
    """

    ellipsoids: Ellipsoids
    owner: NDArray[np.int32]  #: the index of the nearest nucleus, where ``depth`` is above -0.25
    depth: Field
    offset: Field  #: (3, z, y, x), the position within the owner, whose surface is the unit sphere

    def labels(self) -> NDArray[np.int32]:
        """Number the nuclei from 1, in the order of the ellipsoids."""
        return np.where(self.depth > 0, self.owner + 1, 0)


@one_blas_thread()
def draw(rng: np.random.Generator, shape: Shape, diameter: float, ellipsoids: Ellipsoids, packing: Packing) -> Nuclei:
    wobble = diameter * packing.wobble
    warp = np.stack([wobble * smooth_noise(rng, shape, 0.36 * diameter) for _ in range(3)])
    grid = np.indices(shape, dtype=np.float32) + warp
    owner = np.zeros(shape, np.int32)
    offset = np.zeros((3, *shape), np.float32)
    first, second = np.full((2, *shape), -1, np.float32)

    # Each nucleus is warped about its own centre, so that the centre stays true.
    voxels = np.clip(np.rint(ellipsoids.centres).astype(int), 0, np.array(shape) - 1)
    anchors = (ellipsoids.centres + warp[:, *voxels.T].T).astype(np.float32)
    bends = np.clip(rng.normal(0, packing.bending, len(anchors)), -0.7, 0.7).astype(np.float32)
    longest = np.linalg.norm(ellipsoids.frames, axis=2).argmin(axis=1)
    reach = (_REACH + abs(bends[:, None]) / 2) * ellipsoids.extents / 2 + wobble
    starts = np.maximum(np.ceil(ellipsoids.centres - reach), 0).astype(int).tolist()
    stops = np.maximum(np.ceil(ellipsoids.centres + reach), 0).astype(int).tolist()
    for index, frame in enumerate(ellipsoids.frames.astype(np.float32)):
        box = tuple(map(slice, starts[index], stops[index]))
        points = grid[:, *box] - anchors[index, :, None, None, None]
        local = (frame @ points.reshape(3, -1)).reshape(points.shape)
        if packing.bending:
            local[longest[index] - 1] += bends[index] * local[longest[index]] ** 2
        depth = 1 - np.sqrt((local * local).sum(axis=0))
        wins = depth > first[box]
        np.maximum(second[box], np.minimum(first[box], depth), out=second[box])
        np.maximum(first[box], depth, out=first[box])
        np.copyto(owner[box], index, where=wins)
        np.copyto(offset[:, *box], local, where=wins)

    # Where two nuclei overlap, each ends at the surface on which their depths are equal.
    gap = rng.uniform(0, 0.14)
    return Nuclei(ellipsoids, owner, np.minimum(first, 0.8 * (first - second) - gap), offset)
