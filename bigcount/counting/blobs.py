"""Blobs of about a nucleus's size: what the survey takes for nuclei before the model has run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

Floats = NDArray[np.float64]

_REACH = 1.25  # diameters around a blob that are its surroundings
_LEAST_DROP = 0.15  # of its contrast, in every direction


@dataclass(frozen=True)
class Blobs:
    heights: Floats  #: the level at each blob's top
    contrasts: Floats  #: by how much it stands out at the scale of a nucleus
    floors: Floats  #: the level around it
    places: Floats  #: (n, 3)

    def __len__(self) -> int:
        return len(self.heights)

    @classmethod
    def join(cls, parts: Iterable[Blobs]) -> Blobs:
        parts = [NO_BLOBS, *parts]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def raised(self) -> Blobs:
        """Leave out those that are no higher than their surroundings, such as bumps on a ramp."""
        keep = self.heights - self.floors > self.contrasts / 2
        return Blobs(*(getattr(self, field.name)[keep] for field in fields(self)))

    def typical(self, values: Floats, share: float = 0.5) -> float:
        """Return a quantile of one value a blob, which neither many faint bumps nor a few bright grains decide.

        Blobs are weighted by contrast, and the strongest few weigh no more than the next one.
        """
        few = min(max(12, len(self) // 20), len(self) // 2)
        weights = np.minimum(self.contrasts, np.sort(self.contrasts)[-1 - few])
        return weighted_quantile(values, share, weights)

    def place_at(self, share: float) -> Floats:
        """Return where the blob at a quantile of contrast lies."""
        return np.asarray(self.places[self.contrasts == self.typical(self.contrasts, share)][0])


NO_BLOBS = Blobs(np.empty(0), np.empty(0), np.empty(0), np.empty((0, 3)))


def weighted_quantile(values: ArrayLike, share: float, weights: ArrayLike) -> float:
    return float(np.quantile(np.asarray(values), share, weights=np.asarray(weights), method="inverted_cdf"))


def find_blobs(level: Floats, contrast: Floats, least: Floats, across: Floats) -> Blobs:
    """Find the peaks of ``contrast`` above ``least``, but not those on edges, sheets or plateaus.

    ``level`` is the smoothed image, NaN where it is missing, and a nucleus is ``across`` voxels wide.
    """
    places = np.argwhere((contrast == ndimage.maximum_filter(contrast, 3)) & (contrast > least))
    heights, contrasts = level[*places.T], contrast[*places.T]
    reach = np.ceil(_REACH * across).astype(int)
    padded = np.pad(level, reach[:, None], constant_values=np.nan)
    keep, lows = np.ones(len(places), bool), []
    for axis, sign in itertools.product(range(3), (-1, 1)):
        steps = sign * np.arange(reach[axis] + 1)[:, None] * np.eye(3, dtype=int)[axis]
        ray = padded[*np.moveaxis(places[:, None] + reach + steps, -1, 0)]
        lows.append(np.nanmin(ray, axis=1))
        keep &= (heights - lows[-1] > _LEAST_DROP * contrasts) | np.isnan(ray).any(axis=1)
    floors = np.sort(lows, axis=0)[3]  # in a corner, three of the six rays may end in a margin
    return Blobs(heights[keep], contrasts[keep], floors[keep], places[keep].astype(float))
