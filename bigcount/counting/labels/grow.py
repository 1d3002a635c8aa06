"""Give each voxel of the predicted foreground to the core that is nearest to it, or to its vote."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import Array, Backend
from bigcount.counting.labels.maps import LONGEST_VOTE, Maps, unpack_votes
from bigcount.counting.plan import Growth
from bigcount.counting.scale import Scale, read_resampled
from bigcount.geometry import Box, Shape, as_shape

_PART_SIDE = 160  # on the model's grid: the most that one distance transform takes, without its halo
_DIAGONAL_FALL = 21  # of 255: about what a typical nucleus's map falls over the extra length of a diagonal step


@dataclass(frozen=True)
class Grower:
    """Works on parts that follow from the volume alone, so not even a tie between two cores depends on blocks."""

    maps: Maps
    scale: Scale
    growth: Growth

    def labels(self, backend: Backend, box: Box) -> NDArray[np.uint32]:
        """Return a box of the input's grid."""
        labels = np.zeros(box.shape, np.uint32)
        for part in box.split(self._part(box)):
            if (grown := self._grow(backend, part)) is not None:
                labels[part.within(box)] = backend.to_host(grown)
        return labels

    def _part(self, box: Box) -> Shape:
        sides = np.array(box.shape)
        return as_shape(np.ceil(sides / np.ceil(sides / self.scale.step / _PART_SIDE)))

    def _grow(self, backend: Backend, part: Box) -> Array | None:
        xp, back = backend.xp, Scale(self.scale.model_shape, self.scale.input_shape)
        reach = math.ceil(self.growth.reach) + LONGEST_VOTE * self.growth.follows_votes
        seen = back.source(part).grow(reach).intersect(Box.of(back.input_shape))
        body, seeds = self.maps.load(seen)
        if not seeds.any():
            return None
        body, seeds = xp.asarray(body), xp.asarray(seeds)
        depth = _widen(backend, body.astype(np.uint8)) if self.growth.is_widened else body.astype(np.uint8)
        # The outline is drawn on the input's grid, where it can be smooth. Only the owner comes from the model's.
        inside = read_resampled(backend, lambda box: depth[box.within(seen)], back, part) > self.growth.level
        z, y, x = (xp.asarray((back.nearest(axis, part) - seen.start[axis]).astype(np.int32)) for axis in range(3))
        flat = ((z[:, None, None] * seen.shape[1] + y[:, None]) * seen.shape[2] + x)[inside]
        if self.growth.follows_votes:
            ways = zip(xp.unravel_index(flat, seen.shape), unpack_votes(body.ravel()[flat]), seen.shape, strict=True)
            z, y, x = ((along + way).clip(0, size - 1) for along, way, size in ways)
            flat = (z * seen.shape[1] + y) * seen.shape[2] + x
        labels = xp.zeros(part.shape, np.uint32)
        labels[inside] = backend.nearest(seeds, flat, self.growth.reach) if self.growth.reach else seeds.ravel()[flat]
        if min(self.scale.step) >= 1:
            return labels
        # Where the input is the coarser grid, a small nucleus could fall between its planes. Its core cannot.
        cores = xp.nonzero(seeds)
        places = [xp.asarray(self.scale.nearest(axis, seen) - part.start[axis])[cores[axis]] for axis in range(3)]
        z, y, x = ((along >= 0) & (along < size) for along, size in zip(places, part.shape, strict=True))
        sure = xp.zeros_like(labels)
        xp.maximum.at(sure, tuple(along[z & y & x] for along in places), seeds[cores][z & y & x])
        return xp.where(sure > 0, sure, labels)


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
