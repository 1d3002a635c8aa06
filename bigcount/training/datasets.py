"""What the networks learn from, all on the model's grid.

The counter learns from ``Batches`` of simulated patches, or from the ``Cubes`` of stored pairs, as in the paper. The
SpCycleGAN learns from the real subvolumes that ``pick_subvolumes`` finds.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import cKDTree
from torch import Tensor
from torch.utils.data import Dataset

from bigcount.backend import get_backend
from bigcount.blockwise.cluster import Cluster
from bigcount.counting.calibration.contrast import sample_nuclei
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.diameter import find_diameter, sampler_for
from bigcount.counting.lighting import Lighting, Stripes
from bigcount.counting.options import log_diameter
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, Reader, Shape, as_lengths, as_shape
from bigcount.io.sources import open_volume
from bigcount.io.volume import Volume
from bigcount.networks.counting_gan import fold
from bigcount.networks.model import Intensity, Model, ModelConfig
from bigcount.resample import Resampling, read_resampled, regrid
from bigcount.synthetic.fields import Field, blur, log_uniform
from bigcount.synthetic.nuclei import Floats, Nuclei, draw, place
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.scene import random_specimen
from bigcount.synthetic.stain import Stain, stain
from bigcount.text import Progress, show
from bigcount.training.recipe import Recipe
from bigcount.training.synthesise import Pair

TRIM = 3  #: voxels that are simulated beyond each face, so that a patch ends as a crop of real tissue does
_POOL = 1000  # patches that batches are drawn from; each step replaces the oldest
_UNITS = np.array([127, 32, 127], np.float32)[:, None, None, None]
_ROUND = 2  # length over width, up to which a nucleus has one peak and no ridge
_MOST_SUBVOLUMES = 16
_DEPTH = 48  # of a subvolume, in model voxels
_LEAST_EXTENT = (1, 2.7, 2.7)  # diameters
_FEWEST_NUCLEI = 20
logger = logging.getLogger("bigcount")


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
        cls, image: Field, depth: Field, owner: NDArray[np.int32], centres: Floats, sizes: Floats, glow: float = 0
    ) -> Patch:
        """Make the training targets from a (z, y, x) distance map and the nucleus that owns each voxel.

        ``owner`` indexes the (n, 3) ``centres``, in voxels, and the (n, 4) ``sizes``, in the model's diameters: the
        extents along z, y and x, and the width of a ball with the nucleus's least cross-section. Each nucleus looks
        ``glow`` voxels taller at either end than it is.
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
    def from_nuclei(cls, image: Field, nuclei: Nuclei, diameter: float, trim: int = 0, glow: float = 0) -> Patch:
        """Make the training targets from simulated nuclei, less ``trim`` voxels at each face."""
        inner, ellipsoids = Box.of(nuclei.depth.shape).grow(-trim).slices, nuclei.ellipsoids
        widths = 2 * np.sqrt(np.sort(ellipsoids.radii)[:, :2].prod(axis=1))
        centres, sizes = ellipsoids.centres - trim, np.c_[ellipsoids.extents, widths] / diameter
        return cls.of(image, _with_ridges(nuclei)[inner], nuclei.owner[inner], centres, sizes, glow)

    def example(self, rng: np.random.Generator, settings: ModelConfig) -> list[Tensor]:
        """Return the generator's input, the three ``depth`` maps and the votes, randomly turned and brightened."""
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


class Cubes(Dataset[list[Tensor]]):
    """An endless series of batches that meets each cube once an epoch, in an order that follows from the seed."""

    def __init__(self, pairs: Iterable[Pair], diameter: float, settings: ModelConfig, recipe: Recipe) -> None:
        self.settings, self.recipe = settings, recipe
        self.cubes = [cube for pair in pairs for cube in _cut_cubes(pair, diameter, settings.diameter, recipe)]
        if not self.cubes:
            raise BigcountError(
                "No nuclei stand out in these pairs; look at the SpCycleGAN's samples, and train it longer."
            )

    def __getitem__(self, index: int) -> list[Tensor]:
        rng, chosen = np.random.default_rng([self.recipe.seed, index, 1]), []
        for position in range(index * self.recipe.batch, (index + 1) * self.recipe.batch):
            epoch, place = divmod(position, len(self.cubes))
            cube = self.cubes[np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.cubes))[place]]
            chosen.append(cube.example(rng, self.settings))
        return stack(chosen)


def stack(examples: list[list[Tensor]]) -> list[Tensor]:
    """Join examples into a batch."""
    return [torch.stack(parts) for parts in zip(*examples, strict=True)]


def random_patch(rng: np.random.Generator, side: int, diameter: float) -> Patch:
    """Simulate a cube of ``side`` voxels, of a random specimen under a random microscope."""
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
    return Patch.from_nuclei(image / np.float32(contrast), nuclei, diameter, TRIM, optics.glow(diameter))


@functools.lru_cache(2 * _POOL)
def _pooled(seed: int, number: int, side: int, diameter: float) -> Patch:
    return random_patch(np.random.default_rng([seed, number]), side, diameter)


def _cut_cubes(pair: Pair, diameter: float, model_diameter: float, recipe: Recipe) -> Iterator[Patch]:
    scale = Resampling.fit(as_shape(pair.image.shape), (diameter,) * 3, model_diameter)
    whole, ids = Box.of(scale.model_shape), np.arange(pair.labels.max() + 1)
    if min(whole.shape) < recipe.side:
        least = math.ceil(recipe.side * diameter / model_diameter)
        raise BigcountError(f"The pairs are smaller than a patch; synthesise volumes with sides of {least} or more.")
    ground, nucleus = np.quantile(pair.image[pair.labels == 0], 0.2), np.median(pair.image[pair.labels > 0])
    if nucleus <= np.median(pair.image[pair.labels == 0]):
        return
    image = regrid(((pair.image - ground) / (nucleus - ground)).astype(np.float32), whole.shape)
    is_raw = recipe.content == "squared"
    tops = pair.distance.max() if is_raw else ndimage.maximum(pair.distance, pair.labels, ids)[pair.labels]
    depth = regrid((pair.distance / np.maximum(tops, 1)).astype(np.float32), whole.shape)
    owner = pair.labels[np.ix_(*(scale.nearest(axis, whole) for axis in range(3)))]
    depth[owner == 0] = -1

    centres, sizes = np.zeros((len(ids), 3)), np.ones((len(ids), 3))
    for label, places in ndimage.value_indices(owner, ignore_value=0).items():
        centres[label], sizes[label] = np.mean(places, axis=1), (np.ptp(places, axis=1) + 1) / model_diameter
    sizes = np.c_[sizes, sizes.min(axis=1)]
    for box in whole.split((recipe.side,) * 3):
        if min(box.shape) == recipe.side:
            yield Patch.of(image[box.slices].copy(), depth[box.slices], owner[box.slices], centres - box.start, sizes)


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


@dataclass(frozen=True)
class Specimen:
    """What synthetic masks must have in common with a real volume, on the counter's grid."""

    diameter: float
    step: Lengths  #: voxels of this grid in one of the microscope's, at least 1
    blur_z: float  #: σ, in diameters, by which its images are smoother along z than in the plane
    fill: float  #: share of the tissue that is nuclei
    nuclei_per_voxel: float  #: in the subvolumes, tissue or not

    def __post_init__(self) -> None:
        sizes = 2 <= self.diameter <= 64 and min(self.step) >= 1 and 0 <= self.blur_z <= 1
        if not (sizes and 0 < self.fill < 1 and self.nuclei_per_voxel > 0):
            raise ValueError("specimen out of range")


@dataclass(frozen=True)
class Subvolume:
    """A box of a real volume or of a sketch, with the positions of its nuclei."""

    slices: Tensor  #: (z, channels, y, x)
    centres: Floats  #: (n, 3): about where its nuclei are


@dataclass(frozen=True)
class Sample:
    """The real subvolumes that a SpCycleGAN learns from, and what was measured on them."""

    subvolumes: list[Subvolume]
    specimen: Specimen


def pick_subvolumes(
    volume: Volume,
    model: Model,
    side: int,
    *,
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    progress: Progress = False,
) -> Sample:
    """Read the boxes of a volume that hold most nuclei, up to ``side`` model voxels wide.

    They are resampled, scaled and freed of stripes as for a count.
    """
    volume = volume.with_spacing(spacing)
    too_empty = f"{volume.name} is too empty to learn from"
    with Cluster("cpu").start() as runner:
        sampler = sampler_for(runner, volume, model)
        lengths = find_diameter(sampler, progress=progress) if diameter is None else diameter
        diameter_voxels = log_diameter(volume, lengths, is_estimated=diameter is None)
        extent = np.divide(volume.shape, diameter_voxels)
        if (extent < _LEAST_EXTENT).any():
            raise BigcountError(
                f"{volume.name} is too small to learn from: it spans {show(extent.round(1))} nuclei and needs "
                f"{show(_LEAST_EXTENT)}; give a larger volume, or check --diameter."
            )
        if not (calibration := sample_nuclei(sampler, diameter_voxels, lambda _: None)):
            raise BigcountError(f"{too_empty}: nothing stands out from its noise; check --channel and --diameter.")
        scale = Resampling.fit(volume.shape, diameter_voxels, model.config.diameter)
        boxes = _fullest_boxes(calibration.found["place"] / scale.step, (_DEPTH, side, side), scale.model_shape)
        stripes = Stripes(volume.shape, sampler.stripes_along)
        pieces = ((box, [stripes.source(scale.source(box))]) for box in boxes)
        images = dict(runner.map(volume, functools.partial(_read, scale, stripes, calibration.trial.blanks), pieces))
        trial = replace(calibration.trial, diameter=as_lengths([model.config.diameter] * 3), blanks=())
        found = (Sampler(runner, open_volume(images[box]), model).run([Box.of(box.shape)], [trial]) for box in boxes)
        centres = {box: each["place"] + box.start for box, (each,) in zip(boxes, found, strict=True)}

    subvolumes = [
        Subvolume(calibration.intensity.apply(torch.tensor(images[box]))[:, None], places - box.start)
        for box, places in centres.items()
        if len(places)
    ]
    # Boxes overlap at the far faces, where a nucleus must not count twice.
    places = np.concatenate(list(centres.values()))
    places = np.delete(places, cKDTree(places).query_pairs(2, output_type="ndarray")[:, 1], axis=0)
    if len(places) < _FEWEST_NUCLEI:
        raise BigcountError(
            f"{too_empty}: its fullest parts hold about {len(places)} nuclei and need {_FEWEST_NUCLEI}; "
            "give a volume with more, or check --channel and --diameter."
        )
    logger.info("Learning  from %d subvolumes with about %d nuclei", len(subvolumes), len(places))
    apart = np.median(cKDTree(places).query(places, 2)[0][:, 1]) / model.config.diameter
    specimen = Specimen(
        diameter=model.config.diameter,
        step=as_lengths(np.maximum(1 / np.array(scale.step), 1)),
        blur_z=_axial_blur([part.slices[:, 0].numpy() for part in subvolumes], model.config.diameter),
        fill=float(np.clip(0.36 / apart**3, 0.005, 0.5)),  # placed nuclei with this fill lie that far apart
        nuclei_per_voxel=sum(len(part.centres) for part in subvolumes) / (len(subvolumes) * boxes[0].size),
    )
    return Sample(subvolumes, specimen)


def _axial_blur(images: list[Field], diameter: float) -> float:
    """Estimate ``Specimen.blur_z`` from the gradients along z and in the plane, taking nuclei for Gaussians."""
    smooth = [blur(image, [0.12 * diameter] * 3) for image in images]
    z, y, x = (np.mean([np.square(np.diff(image, axis=axis)).mean() for image in smooth]) for axis in range(3))
    return float(0.2 * np.sqrt(np.clip((y + x) / (2 * z + 1e-12) - 1, 0, 6)))


def _fullest_boxes(places: Floats, cell: Shape, shape: Shape) -> list[Box]:
    sides = np.minimum(cell, shape)
    starts = Counter(map(as_shape, np.minimum(places // sides * sides, shape - sides)))
    return sorted(Box(start, as_shape(start + sides)) for start, _ in starts.most_common(_MOST_SUBVOLUMES))


def _read(scale: Resampling, stripes: Stripes, blanks: tuple[float, ...], box: Box, read: Reader) -> Field:
    return np.asarray(read_resampled(get_backend("cpu"), stripes.removed(read, blanks), scale, box))
