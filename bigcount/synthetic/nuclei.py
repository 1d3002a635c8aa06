"""Place ellipsoids in a volume, and draw them as lumpy nuclei that press against each other."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from bigcount.geometry import Shape
from bigcount.synthetic.fields import Field, log_uniform, one_blas_thread, smooth_noise, sometimes

Floats = NDArray[np.float64]
_REACH = 1.25  # in radii: how far a nucleus is felt by its neighbours


@dataclass(frozen=True)
class Packing:
    """How nuclei fill a volume. The defaults are dense tissue."""

    fill: float = 0.3  #: share of the tissue's volume that is nuclei
    separation: float = 1.0  #: least distance between centres, in summed radii
    tissue: float = 1.0  #: share of the volume that is tissue
    size: float = 1.0  #: median size, relative to the stated diameter
    size_spread: float = 0.08  #: log-normal σ of size between nuclei
    elongation: float = 0.1  #: log-normal σ between a nucleus's axes
    shrunken: float = 0.0  #: share of nuclei that are much smaller, as after division
    wobble: float = 0.04  #: σ, in diameters, of the smooth warp that makes ellipsoids lumpy
    bending: float = 0.0  #: σ of the curvature that makes them beans
    flattening: float = 1.0  #: extent in z, relative to the stated diameter
    aligned: bool = False  #: whether neighbours point the same way, as in an epithelium
    rows: bool = False  #: whether nuclei stand on a lattice
    second_fill: float = 0.0  #: share of the volume that a second population tries to take
    second_width: float = 1.0  #: of its nuclei, relative to the stated diameter
    second_aspect: float = 1.0  #: their length over their width; below 1 they are discs

    @classmethod
    def random(cls, rng: np.random.Generator) -> Packing:
        """Draw a packing from the range that the shipped counter is trained on."""
        crowded = rng.random() < 0.6
        packing = cls(
            fill=rng.uniform(0.2, 0.75) if crowded else sometimes(rng, 0.93, 0.01, 0.25),
            separation=rng.uniform(0.8, 1.1) if crowded else rng.uniform(0.9, 1.35),
            tissue=rng.uniform(0.15, 0.85) if rng.random() < 0.6 else 1.0,
            size=math.exp(rng.triangular(-0.45, 0, 0.5)),
            size_spread=rng.uniform(0.02, 0.2),
            elongation=rng.triangular(0.03, 0.08, 0.42),
            shrunken=sometimes(rng, 0.3, 0.03, 0.2),
            wobble=rng.triangular(0, 0.02, 0.11),
            bending=sometimes(rng, 0.3, 0.15, 0.5),
            flattening=math.exp(rng.triangular(-0.55, 0, 0.6)),
            aligned=rng.random() < 0.25,
            rows=rng.random() < 0.08,
        )
        kind = rng.random()
        if kind < 0.14:  # two sizes
            small = log_uniform(rng, 0.47, 1.05)
            large = min(small * rng.uniform(1.6, 3.6), rng.uniform(1.9, 2.4))
            packing = replace(packing, second_fill=log_uniform(rng, 0.05, 0.4), second_width=large, shrunken=0)
            fill = min(packing.fill, log_uniform(rng, 0.05, 0.8) * small**2)
            return replace(packing, size=small, fill=fill, flattening=packing.flattening**0.5, rows=False)
        if kind < 0.4:  # spindles, as in muscle and vessels, or the flat nuclei of a lining
            width, aspect = rng.uniform(0.5, 1), rng.uniform(2.5, 5.5)
            if rng.random() < 0.2:
                width, aspect = rng.uniform(1, 1.7), rng.uniform(0.3, 0.55)
            packing = replace(packing, fill=packing.fill * rng.random(), flattening=packing.flattening**0.5)
            return replace(packing, second_fill=log_uniform(rng, 0.08, 0.6), second_width=width, second_aspect=aspect)
        return packing


@dataclass(frozen=True)
class Ellipsoids:
    """Placed nuclei, in voxels. Nucleus ``i`` is the points ``p`` with ``|frames[i] @ (p - centres[i])| <= 1``."""

    centres: Floats  #: (n, 3)
    frames: Floats  #: (n, 3, 3)

    def __getitem__(self, keep: NDArray[np.bool_ | np.intp]) -> Ellipsoids:
        return Ellipsoids(self.centres[keep], self.frames[keep])

    @property
    def extents(self) -> Floats:
        """The sides of each ellipsoid's bounding box, (n, 3)."""
        return np.asarray(2 * np.linalg.norm(np.linalg.inv(self.frames), axis=2))

    @property
    def radii(self) -> Floats:
        """The half lengths of each ellipsoid's own axes, (n, 3)."""
        return np.asarray(1 / np.linalg.norm(self.frames, axis=2))

    def inside(self, shape: Shape, margin: float = 0) -> NDArray[np.bool_]:
        """Mark the ellipsoids that are centred at least ``margin`` voxels within a volume."""
        return np.asarray(np.minimum(self.centres, np.array(shape) - 1 - self.centres).min(axis=1) >= margin)


@dataclass(frozen=True)
class Nuclei:
    """Nuclei drawn on a voxel grid, with their distance map.

    ``depth`` is the distance to a nucleus's surface in units of that nucleus's own radii: 1 at the centre,
    0 on the surface and negative outside. Unlike a Euclidean distance it has a single peak in an elongated
    nucleus, and one threshold serves all sizes.
    """

    ellipsoids: Ellipsoids
    owner: NDArray[np.int32]  #: the index of the nearest nucleus, where ``depth`` is above -0.25
    depth: Field
    offset: Field  #: (3, z, y, x), the position within the owner, whose surface is the unit sphere

    def labels(self) -> NDArray[np.int32]:
        """Return a label image, with the nuclei numbered from 1 in the order of the ellipsoids."""
        return np.where(self.depth > 0, self.owner + 1, 0)


def place(rng: np.random.Generator, shape: Shape, diameter: float, packing: Packing) -> Ellipsoids:
    """Scatter ellipsoids over a volume and a little beyond its faces, so that none lies deep in another."""
    first = _first_population(rng, shape, diameter, packing)
    if not packing.second_fill:
        return first
    second = _second_population(rng, shape, diameter, packing)
    both = Ellipsoids(np.concatenate([second.centres, first.centres]), np.concatenate([second.frames, first.frames]))
    return _make_room(both, len(second.centres), packing.separation)


def place_up_to(rng: np.random.Generator, shape: Shape, diameter: float, packing: Packing, number: int) -> Ellipsoids:
    """Centre ``number`` nuclei in a volume, or as many as fit: in clumps as crowded as ``packing``, or more so."""
    fill = max(packing.fill, number * math.pi / 6 * diameter**3 / math.prod(shape))
    while True:
        ellipsoids = place(rng, shape, diameter, replace(packing, fill=min(fill, 1)))
        ellipsoids = ellipsoids[_tissue(rng, shape, diameter, ellipsoids.centres)[1].argsort()]
        so_far = ellipsoids.inside(shape).cumsum()
        if number in so_far or fill >= 1:
            return ellipsoids[so_far <= number]
        fill *= 1.15


@one_blas_thread()
def draw(rng: np.random.Generator, shape: Shape, diameter: float, ellipsoids: Ellipsoids, packing: Packing) -> Nuclei:
    """Rasterise ellipsoids of about ``diameter`` voxels, with the wobble and bending of ``packing``."""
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


def _first_population(rng: np.random.Generator, shape: Shape, diameter: float, packing: Packing) -> Ellipsoids:
    radius = diameter / 2 * packing.size
    centres = _starting_points(rng, shape, radius, packing)
    if packing.tissue < 1:
        tissue, levels = _tissue(rng, shape, diameter, centres)
        centres = centres[levels <= np.quantile(tissue[::4, ::4, ::4], packing.tissue)]
    if not len(centres):
        return Ellipsoids(centres, np.empty((0, 3, 3)))
    frames = _frames(rng, len(centres), radius, packing)

    for _ in range(4 if packing.rows else 14):
        pairs, directions, distances, contact = _neighbours(centres, frames, radius * packing.separation)
        push = 0.45 * np.maximum(contact * packing.separation - distances, 0)[:, None] * directions
        np.add.at(centres, pairs[:, 0], -push)
        np.add.at(centres, pairs[:, 1], push)
    pairs, _, distances, contact = _neighbours(centres, frames, radius * packing.separation)
    keep = np.ones(len(centres), bool)
    keep[pairs[distances < contact * packing.separation * 0.88, 1]] = False
    return Ellipsoids(centres[keep], frames[keep])


def _second_population(rng: np.random.Generator, shape: Shape, diameter: float, packing: Packing) -> Ellipsoids:
    radii = diameter / 2 * packing.second_width * np.array([packing.second_aspect, 1, 1])
    extent = np.array(shape) + radii.max()
    count = rng.poisson(extent.prod() * packing.second_fill / (4 / 3 * math.pi * radii.prod())) + 1
    turns = Rotation.from_quat(rng.normal(size=(count, 4)))
    if packing.aligned:
        turns = Rotation.from_rotvec(rng.normal(0, 0.15, (count, 3))) * turns[0]
    radii = radii * np.exp(rng.normal(0, 0.06, (count, 3)) + rng.normal(0, packing.size_spread / 2, (count, 1)))
    frames = turns.as_matrix() / radii[:, :, None] / (packing.flattening, 1, 1)
    return Ellipsoids(rng.random((count, 3)) * extent - (extent - shape) / 2, frames)


def _make_room(ellipsoids: Ellipsoids, leading: int, separation: float) -> Ellipsoids:
    """Let each of the ``leading`` ellipsoids in turn remove the later ones that it overlaps."""
    axes = np.linalg.inv(ellipsoids.frames)
    spreads = axes @ axes.swapaxes(1, 2)
    keep = np.ones(len(axes), bool)
    # Perram and Wertheim's contact function: the factor by which two ellipsoids must grow to touch, squared.
    shares = np.array([0.25, 0.5, 0.75])[:, None, None, None]
    reach = np.linalg.norm(axes, axis=1).max(axis=1) * separation
    for index in range(leading):
        if keep[index]:
            offsets = ellipsoids.centres - ellipsoids.centres[index]
            near = np.flatnonzero(keep & (np.linalg.norm(offsets, axis=1) < reach + reach[index]))
            near = near[near > index]
            mixed = spreads[index] / shares + spreads[near] / (1 - shares)
            contact = (offsets[near, None] @ np.linalg.solve(mixed, offsets[None, near, :, None])).max(axis=0)
            keep[near[contact.ravel() < (0.95 * separation) ** 2]] = False
    return ellipsoids[keep]


def _tissue(rng: np.random.Generator, shape: Shape, diameter: float, centres: Floats) -> tuple[Field, Field]:
    """Return a smooth field whose low places are tissue, and its levels at ``centres``."""
    field = smooth_noise(rng, shape, diameter * rng.uniform(0.8, 2.5))
    return field, field[*np.clip(centres.astype(int), 0, np.array(shape) - 1).T]


def _starting_points(rng: np.random.Generator, shape: Shape, radius: float, packing: Packing) -> Floats:
    extent = np.array(shape) + radius
    number = extent.prod() * packing.fill / (4 / 3 * math.pi * radius**3 * packing.flattening)
    if not (packing.rows and number):
        return np.asarray(rng.random((rng.poisson(number), 3)) * extent - radius / 2)
    uneven = np.cbrt(extent.prod() / number) * rng.uniform(0.85, 1.15, 3)
    pitch = np.maximum(uneven, 2 * radius * packing.separation) * (packing.flattening, 1, 1)
    rows = [np.arange(rng.random() * p, e, p) for p, e in zip(pitch, extent, strict=True)]
    points = np.stack(np.meshgrid(*rows), axis=-1).reshape(-1, 3) - radius / 2
    points = points[rng.random(len(points)) >= sometimes(rng, 0.7, 0.05, 0.5)]  # vacancies
    return np.asarray(points + rng.normal(0, radius * rng.uniform(0, 0.25), points.shape))


def _frames(rng: np.random.Generator, count: int, radius: float, packing: Packing) -> Floats:
    stretch = rng.normal(0, packing.elongation, (count, 3))
    turns = Rotation.from_quat(rng.normal(size=(count, 4)))
    if packing.aligned:
        stretch = 0.5 * stretch + rng.normal(0, packing.elongation, 3)
        turns = Rotation.from_rotvec(rng.normal(0, 0.25, (count, 3))) * turns[0]
    stretch = np.clip(stretch - stretch.mean(axis=1, keepdims=True), -0.5, 0.65)
    sizes = np.clip(rng.normal(0, packing.size_spread, (count, 1)), -0.35, 0.4)
    if packing.shrunken:
        sizes = np.where(rng.random((count, 1)) < packing.shrunken, rng.uniform(-0.55, -0.3, (count, 1)), sizes)
    radii = radius * np.exp(stretch + sizes)
    return np.asarray(turns.as_matrix() / radii[:, :, None] / (packing.flattening, 1, 1))


def _neighbours(centres: Floats, frames: Floats, radius: float) -> tuple[NDArray[np.intp], Floats, Floats, Floats]:
    """Return close pairs, the directions and distances between them, and the distances at which they touch."""
    pairs = cKDTree(centres).query_pairs(3.0 * radius, output_type="ndarray")
    offsets = centres[pairs[:, 1]] - centres[pairs[:, 0]]
    distances = np.linalg.norm(offsets, axis=1)
    directions = offsets / distances[:, None]
    radii = 1 / np.linalg.norm(np.einsum("nkij,nj->nki", frames[pairs], directions), axis=2)
    return pairs, directions, distances, radii.sum(axis=1)
