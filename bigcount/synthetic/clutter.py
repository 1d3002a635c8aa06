"""Things that take up dye and are no nuclei. Each function returns a field in which they have brightness about 1."""

import numpy as np

from bigcount.geometry import Shape
from bigcount.synthetic.fields import Field, log_uniform, smooth_noise, texture


def sheet(rng: np.random.Generator, shape: Shape, diameter: float, width: float) -> Field:
    """Return a curved wall, ``width`` diameters thick: the zero level of a smooth field."""
    sigma = diameter * rng.uniform(1, 3)
    distance = smooth_noise(rng, shape, sigma) * (sigma / (width * diameter))
    return np.exp(-np.minimum(distance**2 / 2, 20)) * texture(rng, shape, diameter / 2, 0.25)


def balls(rng: np.random.Generator, shape: Shape, diameter: float, density: float, radii: tuple[float, float]) -> Field:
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


def cell_bodies(rng: np.random.Generator, shape: Shape, diameter: float) -> Field:
    """Return round cells, at least half as wide again as a nucleus, that glow throughout or around dark vacuoles."""
    cells = balls(rng, shape, diameter, log_uniform(rng, 0.005, 0.04), (0.75, 1.6))
    vacuoles = np.clip(3 * (smooth_noise(rng, shape, diameter * rng.uniform(0.15, 0.35)) - rng.uniform(0, 2)), 0, 0.8)
    field: Field = cells * (1 - vacuoles) * texture(rng, shape, diameter * rng.uniform(0.06, 0.2), rng.uniform(0, 0.5))
    return field


def debris(rng: np.random.Generator, shape: Shape, diameter: float) -> Field:
    """Return ragged heaps of grains, each grain under a third of a nucleus wide."""
    heaps = smooth_noise(rng, shape, diameter * log_uniform(rng, 0.35, 1.2)) - rng.uniform(0.7, 2)
    grains = smooth_noise(rng, shape, diameter * rng.uniform(0.06, 0.12)) - rng.uniform(0.3, 1.3)
    field: Field = np.clip(4 * heaps, 0, 1) * (rng.uniform(0, 0.3) + np.clip(2 * grains, 0, 2.5))
    return field


def wedges(rng: np.random.Generator, shape: Shape, diameter: float) -> Field:
    """Return the three-cornered gaps between tubules. A tubule is where one of several smooth fields is highest."""
    sigma = diameter * rng.uniform(1, 2.2)
    fields = np.sort(np.stack([smooth_noise(rng, shape, sigma) for _ in range(5)], axis=-1))
    gap = (fields[..., -1] - fields[..., -3]) * (sigma / diameter)
    width = rng.uniform(0.2, 0.5) * texture(rng, shape, diameter * rng.uniform(0.4, 1), 0.35)
    field: Field = np.clip((width - gap) * diameter, 0, 1) * texture(rng, shape, diameter / 4, 0.2)
    return field
