"""Training examples: simulated images, prepared as counting prepares real ones, and what the generator should draw."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.backend import get_backend
from bigcount.counting.lighting import Lighting
from bigcount.geometry import Box, as_lengths, as_shape
from bigcount.networks.counting_gan import fold
from bigcount.networks.model import Intensity, ModelConfig
from bigcount.resample import regrid
from bigcount.synthetic.fields import Field, log_uniform
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.placement import place
from bigcount.synthetic.scene import random_specimen
from bigcount.synthetic.shapes import Nuclei, draw
from bigcount.synthetic.stain import Stain, stain

TRIM = 3  #: voxels that are simulated beyond each face, so that a patch ends as a crop of real tissue does
_POOL = 1000  # patches that batches are drawn from; each step replaces the oldest
_UNITS = np.array([127, 32, 127], np.float32)[:, None, None, None]
_ROUND = 2  # length over width, up to which a nucleus has one peak and no ridge


@dataclass(frozen=True, eq=False)
class Patch:
    """An image with its truth, on the model's grid. Its faces are those of a volume."""

    image: Field  #: a typical nucleus lies 1 above its ground; missing voxels are ``-inf``
    #: (3, z, y, x), in units of ``1 / _UNITS``: the distance map, negative outside nuclei; its weight; and the same
    #: map for nuclei as large as they look
    depth: NDArray[np.int8]
    #: (7, z/2, y/2, x/2): the way to the nucleus's centre, the logarithm of its extents, and the weight of both
    votes: Field

    @classmethod
    def of(
        cls,
        image: Field,
        depth: Field,
        owner: NDArray[np.int32],
        centres: NDArray[Any],
        sizes: NDArray[Any],
        glow: float = 0,
    ) -> Patch:
        """``owner`` indexes the (n, 3) ``centres``, in voxels, and the (n, 4) ``sizes``, in the model's diameters.

        Those are the extents along z, y and x, and the width of a ball with the nucleus's least cross-section.
        Each nucleus looks ``glow`` voxels taller at either end than it is.
        """
        visible, owner = _with_glow(depth, owner, glow)
        depths, visibles, owners = (
            fold(torch.tensor(each)[None, ..., None], 2)[0].numpy() for each in (depth, visible, owner)
        )
        owners = np.take_along_axis(owners, (depths + visibles).argmax(axis=-1, keepdims=True), -1)[..., 0]
        votes, weights = np.zeros((7, *owners.shape), np.float32), np.ones_like(depth)
        if len(centres):
            # A small or thin nucleus counts as much as a large one, but has far fewer voxels to learn from.
            emphasis = np.clip(sizes[:, 3] ** -1.5, 0.4, 2.5)
            weights = np.where(depth > 0, emphasis[owner], 1).astype(np.float32)
            votes[:6] = np.c_[centres, np.log(sizes[:, :3])].T[:, owners]
            votes[:3] -= 2 * np.indices(owners.shape) + 0.5
            # A count rests on the votes of cores, and outlines on those of the rest.
            votes[6] = np.where(visibles > 0, depths.clip(0) ** 2 + 0.15, 0).mean(axis=-1) * emphasis[owners]
        maps = np.stack([depth.clip(-1, 1), weights, visible.clip(-1, 1)])
        return cls(image, np.rint(maps * _UNITS).astype(np.int8), votes)

    @classmethod
    def of_drawn(cls, image: Field, nuclei: Nuclei, diameter: float, trim: int = 0, glow: float = 0) -> Patch:
        """Take the truth from drawn nuclei, less ``trim`` voxels at each face."""
        inner, ellipsoids = Box.of(nuclei.depth.shape).grow(-trim).slices, nuclei.ellipsoids
        widths = 2 * np.sqrt(np.sort(ellipsoids.radii)[:, :2].prod(axis=1))
        centres, sizes = ellipsoids.centres - trim, np.c_[ellipsoids.extents, widths] / diameter
        return cls.of(image, _with_ridges(nuclei)[inner], nuclei.owner[inner], centres, sizes, glow)

    def example(self, rng: np.random.Generator, settings: ModelConfig) -> list[Tensor]:
        """Return the generator's input, the three maps of ``depth`` and the votes: turned at random, in any light."""
        # A typical nucleus's contrast comes from a whole volume, of which this may be a dim or a bright part.
        contrast = math.exp(rng.triangular(-1, 0, 1.3) if rng.random() < 0.89 else rng.uniform(1, 2.6))
        if settings.network == "voting":
            backend = get_backend("cpu")
            lighting = Lighting.of(backend, self.image).limited(backend, contrast)
            image = torch.from_numpy(lighting.to_bytes(backend, self.image, contrast))
        else:
            image = Intensity(0, contrast**0.5).apply(torch.tensor(self.image))
        order = [int(axis) for axis in (rng.permutation(3) if rng.random() < 0.08 else [0, *1 + rng.permutation(2)])]
        flips = [axis for axis in range(3) if rng.random() < 0.5]
        voxels = [each.permute(order).flip(flips) for each in (image, *torch.from_numpy(self.depth / _UNITS))]
        votes = torch.from_numpy(self.votes)[[*order, *(3 + axis for axis in order), 6]]
        votes[flips] *= -1
        return [*voxels, votes.movedim(0, -1).permute(*order, 3).flip(flips)]


def _with_ridges(nuclei: Nuclei) -> Field:
    """Return the distance map to learn. A long nucleus gets a level ridge, so that its core stays in one piece.

    No generator can tell just where along a spindle it looks, so a single peak would become a row of bumps.
    """
    depth, inside = nuclei.depth.copy(), nuclei.depth > 0
    radii = nuclei.ellipsoids.radii
    least = radii.min(axis=1, keepdims=True)
    owner, squares = nuclei.owner[inside], nuclei.offset[:, inside] ** 2
    across = (squares * np.minimum(_ROUND * least / radii, 1).T[:, owner] ** 2).sum(axis=0)
    whole = squares.sum(axis=0)
    # Both are 0 on the surface; their ratio keeps the valleys where nuclei press on each other.
    ridge, peak = np.sqrt(1 - whole + across) - np.sqrt(across), 1 - np.sqrt(whole)
    # A small nucleus may have no voxel at its very centre.
    depth[inside] *= ridge / np.maximum(peak, 1e-6) * (1 + 0.5 / least[owner, 0])
    return depth


def _with_glow(depth: Field, owner: NDArray[np.int32], glow: float) -> tuple[Field, NDArray[np.int32]]:
    """Extend each nucleus by ``glow`` voxels up and down, where no other lies. Return the new depth and owners."""
    visible, owners = depth.copy(), owner.copy()
    for shift in range(1, math.ceil(glow) + 1):
        for to, source in itertools.permutations([slice(shift, None), slice(-shift)]):
            gain = np.maximum(depth[source] - visible[to], 0) * min(glow - shift + 1, 1)
            np.copyto(owners[to], owner[source], where=(gain > 0) & (visible[to] <= 0))
            visible[to] += gain
    return visible, owners


def stack(examples: list[list[Tensor]]) -> list[Tensor]:
    """Join examples into a batch."""
    return [torch.stack(parts) for parts in zip(*examples, strict=True)]


@dataclass(frozen=True)
class Batches(Dataset[list[Tensor]]):
    """An endless series of batches. Each follows from the seed and its index alone, so a run can resume.

    Simulating a patch costs more than learning from it, so each is shown several times, in other ways.
    """

    seed: int
    patches: int
    side: int
    settings: ModelConfig

    def __getitem__(self, index: int) -> list[Tensor]:
        rng = np.random.default_rng([self.seed, index, 1])
        newest = index + 4 * self.patches
        chosen = newest - rng.choice(min(newest, max(_POOL, self.patches)), self.patches, replace=False)
        pooled = (_pooled(self.seed, int(number), self.side, self.settings.diameter) for number in chosen)
        return stack([patch.example(rng, self.settings) for patch in pooled])


@functools.lru_cache(2 * _POOL)
def _pooled(seed: int, number: int, side: int, diameter: float) -> Patch:
    return random_patch(np.random.default_rng([seed, number]), side, diameter)


def random_patch(rng: np.random.Generator, side: int, diameter: float) -> Patch:
    """Simulate a cube of any specimen under any microscope."""
    packing, look, optics = random_specimen(rng, diameter)
    is_empty, is_inverted = rng.random() < 0.05, rng.random() < 0.015
    if is_empty:
        packing = replace(packing, fill=0, second_fill=0)
        if rng.random() < 0.7:  # plain noise, as blotchy as filters or coarse voxels make it
            step = as_lengths(np.maximum(optics.step, rng.uniform(0, 3)))
            look, optics = Stain(), Optics(step=step, denoising=rng.uniform(0, 0.3))
    shape, cube = as_shape([side + 2 * TRIM] * 3), as_shape([side] * 3)
    nuclei = draw(rng, shape, diameter, place(rng, shape, diameter, packing), packing)
    raw = photograph(rng, stain(rng, nuclei, diameter, look), diameter, optics, TRIM).astype(np.float32)
    blank = (raw == 0) & bool(optics.masked or optics.lost_planes)
    if rng.random() < 0.2:  # a background was subtracted
        raw = np.maximum(raw - log_uniform(rng, 0.005, 0.15), 0)
    image, depth = regrid(raw, cube), nuclei.depth[Box.of(shape).grow(-TRIM).slices]
    if is_inverted:  # dark nuclei on a bright ground are none
        image, depth[:] = -image, -1
    cores = image[depth > 0.5]
    contrast = max(float(np.median(cores) - np.quantile(image[::2, ::2, ::2], 0.15)), 0.3) if cores.size > 60 else 1
    if look.autofluorescence > 0.6:
        contrast = min(contrast, 1)
    if is_empty:  # with no nucleus to go by, a calibration amplifies whatever there is
        contrast = max(float(image.std() * log_uniform(rng, 1, 10)), 1e-4)

    missing = blank & (rng.random() < 0.75) & (not is_inverted)
    if rng.random() < 0.01:
        missing |= rng.random(raw.shape) < log_uniform(rng, 0.001, 0.03)
    if rng.random() < 0.04:  # a margin that stitching left
        missing.swapaxes(0, rng.integers(3))[: rng.integers(1, min(raw.shape) // 2 + 2)] = True
    if missing.any():
        image = regrid(np.where(missing, np.nan, raw), cube)
    if optics.masked or missing.mean() > 0.03:
        hidden = regrid((blank | missing).astype(np.float32), cube) > 0.9
        # A lost plane hides no nucleus, but a mask does.
        depth[hidden & (bool(optics.masked) or not optics.lost_planes)] = -1
    return Patch.of_drawn(image / np.float32(contrast), nuclei, diameter, TRIM, optics.glow(diameter))
