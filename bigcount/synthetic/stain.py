"""Where the dye sits: in nuclei, and in things that are no nuclei. A typical nucleus has brightness 1."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bigcount.geometry import Shape, as_shape
from bigcount.synthetic.fields import Field, blur, log_uniform, smooth_noise, sometimes, texture
from bigcount.synthetic.nuclei import Nuclei


@dataclass(frozen=True)
class Stain:
    """The look of a specimen. The defaults are a clean DNA stain."""

    variation: float = 0.2  #: log-normal σ of brightness between nuclei
    packing_gain: float = 0.0  #: brightness falls with this power of a nucleus's size; 3 for equal DNA in each
    speckle: float = 0.15  #: log-normal σ of chromatin texture
    rim: float = 0.0  #: extra brightness of the envelope; negative for nuclei that fade toward it
    nucleoli: float = 0.0  #: how dark nucleoli are, up to 1
    mitotic: float = 0.0  #: share of nuclei that are condensed into a bright plate, or into loose chromosomes
    cytoplasm: float = 0.05  #: brightness around nuclei
    autofluorescence: float = 0.0  #: brightness of tissue, with or without nuclei
    specks: float = 0.0  #: grains of debris in the volume of one nucleus
    ghosts: float = 0.0  #: brightness of unstained cells, which glow faintly
    bodies: float = 0.0  #: brightness of round cells, twice as wide as a nucleus, that are stained throughout
    sheets: float = 0.0  #: brightness of walls and membranes
    fibres: float = 0.0  #: brightness of fibres and vessels
    debris: float = 0.0  #: brightness of grainy heaps, as dead cells leave them
    wedges: float = 0.0  #: brightness of the gaps where three tubules meet
    mottle: float = 0.0  #: σ of smooth, random swells in the background

    @classmethod
    def random(cls, rng: np.random.Generator) -> Stain:
        """Draw a stain from the range that the shipped counter is trained on."""
        if rng.random() < 0.04:
            return cls(variation=rng.uniform(0, 0.2), speckle=0, cytoplasm=0, rim=-sometimes(rng, 0.4, 0.5, 1))
        return cls(
            variation=rng.uniform(0.05, 0.55),
            packing_gain=rng.uniform(0, 2),
            speckle=log_uniform(rng, 0.04, 0.45),
            rim=rng.choice([0, rng.uniform(-0.8, 0), log_uniform(rng, 0.2, 4)], p=[0.45, 0.3, 0.25]),
            nucleoli=sometimes(rng, 0.4, 0.3, 1),
            mitotic=sometimes(rng, 0.55, 0.03, 0.3),
            cytoplasm=sometimes(rng, 0.6, 0.02, 0.4),
            autofluorescence=sometimes(rng, 0.4, 0.03, 0.6) + sometimes(rng, 0.04, 0.6, 5),
            specks=sometimes(rng, 0.5, 0.004, 0.5),
            ghosts=sometimes(rng, 0.3, 0.02, 0.25),
            bodies=sometimes(rng, 0.2, 0.05, 0.5),
            sheets=sometimes(rng, 0.14, 0.2, 5),
            fibres=sometimes(rng, 0.12, 0.3, 4),
            debris=sometimes(rng, 0.25, 0.1, 1.5),
            wedges=sometimes(rng, 0.1, 0.3, 2),
            mottle=sometimes(rng, 0.25, 0.015, 0.14),
        )


def stain(rng: np.random.Generator, nuclei: Nuclei, diameter: float, look: Stain) -> Field:
    """Return the (z, y, x) density of dye in and around nuclei of ``diameter`` voxels."""
    shape = as_shape(nuclei.depth.shape)
    inside = np.clip(nuclei.depth * np.float32(diameter / 2) + 0.5, 0, 1)
    around = np.zeros(shape, np.float32)
    if look.cytoplasm:
        cells = np.minimum(3 * blur(inside, [diameter * rng.uniform(0.15, 0.5)] * 3), 1)
        around += look.cytoplasm * cells * texture(rng, shape, diameter * rng.uniform(0.08, 0.3), 0.35)
    if look.ghosts:
        lumps = smooth_noise(rng, shape, diameter * rng.uniform(0.25, 0.5)) - rng.uniform(0.5, 1.8)
        around += look.ghosts * np.clip(3 * lumps, 0, 1)
    if look.sheets:
        around += look.sheets * _sheet(rng, shape, diameter, rng.uniform(0.04, 0.09))
    if look.fibres:
        width = rng.uniform(0.06, 0.16)
        around += look.fibres * _sheet(rng, shape, diameter, width) * _sheet(rng, shape, diameter, width)
    if look.specks:
        around += log_uniform(rng, 0.4, 3) * _balls(rng, shape, diameter, look.specks, (0.06, 0.17))
    if look.bodies:
        around += look.bodies * _cell_bodies(rng, shape, diameter)
    if look.debris:
        around += look.debris * _debris(rng, shape, diameter)
    if look.wedges:
        around += look.wedges * _wedges(rng, shape, diameter)
    dye: Field = around * (1 - inside) + inside * _chromatin(rng, nuclei, diameter, look)
    if look.autofluorescence:
        edge = smooth_noise(rng, shape, diameter * rng.uniform(1, 4)) + rng.uniform(0, 2)
        grain = rng.uniform(0.02, 0.3) * min(1, 0.3 / look.autofluorescence)
        grains = texture(rng, shape, diameter * log_uniform(rng, 0.07, 0.6), grain)
        dye += look.autofluorescence * np.clip(edge * log_uniform(rng, 1, 12), 0, 1) * grains
    if look.mottle:
        dye += look.mottle * np.maximum(4 + smooth_noise(rng, shape, diameter * log_uniform(rng, 0.12, 0.6)), 0)
    return dye


def _chromatin(rng: np.random.Generator, nuclei: Nuclei, diameter: float, look: Stain) -> Field:
    shape = as_shape(nuclei.depth.shape)
    count = len(nuclei.ellipsoids.centres)
    near = nuclei.depth > -1 / diameter
    owner, depth, offset = nuclei.owner[near], np.maximum(nuclei.depth[near], 0), nuclei.offset[:, near]

    smallness = np.cbrt(abs(np.linalg.det(nuclei.ellipsoids.frames)))
    brightness = np.maximum((smallness / np.median(smallness) if count else smallness) ** look.packing_gain, 0.55)
    dye = (brightness * np.exp(look.variation * np.clip(rng.normal(size=count), -2.2, 2.5)))[owner]
    dye *= texture(rng, shape, diameter * log_uniform(rng, 0.05, 0.15), look.speckle)[near]
    dye *= (1 + look.rim * np.exp(-depth / 0.25)) / (1 + 0.45 * look.rim)
    if look.nucleoli:
        spots = rng.normal(0, 0.22, (3, count))
        sizes = rng.uniform(0.2, 0.5) * rng.uniform(0.6, 1.25, count)
        beyond = np.linalg.norm(offset - spots[:, owner], axis=0) - sizes[owner]
        dye *= 1 - look.nucleoli * np.clip(0.5 - beyond * diameter / 2, 0, 1)
    if look.mitotic:
        dividing = (rng.random(count) < look.mitotic)[owner]
        half_axes = rng.uniform((0.25, 0.55, 0.65), (0.6, 1, 1), (count, 3)).T
        plate = 1 - np.linalg.norm(offset[:, dividing] / half_axes[:, owner[dividing]], axis=0)
        condensed = np.clip(0.5 + plate * diameter / 4, 0, 1)
        chromosomes = np.clip(2 * smooth_noise(rng, shape, diameter * rng.uniform(0.07, 0.12))[near][dividing], 0, 1)
        condensed = np.where((rng.random(count) < 0.35)[owner[dividing]], 0.7 * chromosomes, condensed)
        dye[dividing] *= rng.uniform(0, 0.2) + rng.uniform(1.5, 5) * condensed

    field = np.zeros(shape, np.float32)
    field[near] = dye
    return field


# Clutter takes up dye and is no nucleus. In each of these fields it has a brightness of about 1.
def _sheet(rng: np.random.Generator, shape: Shape, diameter: float, width: float) -> Field:
    """Return a curved wall, ``width`` diameters thick: the zero level of a smooth field."""
    sigma = diameter * rng.uniform(1, 3)
    distance = smooth_noise(rng, shape, sigma) * (sigma / (width * diameter))
    return np.exp(-np.minimum(distance**2 / 2, 20)) * texture(rng, shape, diameter / 2, 0.25)


def _balls(
    rng: np.random.Generator, shape: Shape, diameter: float, density: float, radii: tuple[float, float]
) -> Field:
    """Scatter ``density`` balls to the volume of one nucleus. Their radii, in diameters, lie within ``radii``."""
    field = np.zeros(shape, np.float32)
    for _ in range(rng.poisson(density * field.size / (0.52 * diameter**3))):
        centre, radius = rng.random(3) * shape, diameter * log_uniform(rng, *radii)
        box = tuple(
            slice(max(int(c - radius), 0), min(int(c + radius) + 2, size))
            for c, size in zip(centre, shape, strict=True)
        )
        z, y, x = (axis - c for axis, c in zip(np.ogrid[box], centre, strict=True))
        ball = np.clip(radius + 0.5 - np.sqrt(z * z + y * y + x * x), 0, 1)
        field[box] += log_uniform(rng, 0.5, 2) * ball
    return field


def _cell_bodies(rng: np.random.Generator, shape: Shape, diameter: float) -> Field:
    """Return round cells, at least half as wide again as a nucleus, that glow throughout or around dark vacuoles."""
    cells = _balls(rng, shape, diameter, log_uniform(rng, 0.005, 0.04), (0.75, 1.6))
    vacuoles = np.clip(3 * (smooth_noise(rng, shape, diameter * rng.uniform(0.15, 0.35)) - rng.uniform(0, 2)), 0, 0.8)
    field: Field = cells * (1 - vacuoles) * texture(rng, shape, diameter * rng.uniform(0.06, 0.2), rng.uniform(0, 0.5))
    return field


def _debris(rng: np.random.Generator, shape: Shape, diameter: float) -> Field:
    """Return ragged heaps of grains, each grain under a third of a nucleus wide."""
    heaps = smooth_noise(rng, shape, diameter * log_uniform(rng, 0.35, 1.2)) - rng.uniform(0.7, 2)
    grains = smooth_noise(rng, shape, diameter * rng.uniform(0.06, 0.12)) - rng.uniform(0.3, 1.3)
    field: Field = np.clip(4 * heaps, 0, 1) * (rng.uniform(0, 0.3) + np.clip(2 * grains, 0, 2.5))
    return field


def _wedges(rng: np.random.Generator, shape: Shape, diameter: float) -> Field:
    """Return the three-cornered gaps between tubules. A tubule is where one of several smooth fields is highest."""
    sigma = diameter * rng.uniform(1, 2.2)
    fields = np.sort(np.stack([smooth_noise(rng, shape, sigma) for _ in range(5)], axis=-1))
    gap = (fields[..., -1] - fields[..., -3]) * (sigma / diameter)
    width = rng.uniform(0.2, 0.5) * texture(rng, shape, diameter * rng.uniform(0.4, 1), 0.35)
    field: Field = np.clip((width - gap) * diameter, 0, 1) * texture(rng, shape, diameter / 4, 0.2)
    return field
