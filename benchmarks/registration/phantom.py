"""Serial sections of a simulated organ, with block-face references and a known answer, after Feuerstein et al.

    python -m benchmarks.registration.phantom OUT [SEED]

OUT gets sections/, references/ and truth.npy, shaped (section, 2, y, x): the (dy, dx) in pixels for which
section(p + truth(p)) shows the tissue of reference(p). Three arrays shaped (section, y, x) serve the scores:
tissue.npy marks the organ in the references' frame, undeformed.npy holds the stained sections before they were
deformed, and noiseless.npy holds them as deformed and torn, before noise was added.

Nothing here uses bigcount's own splines, so that the phantom cannot share a mistake with them.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage, spatial, special

SIDE = 256
THICKNESS = 1.5  #: of a section, in pixels
MEAN_DISPLACEMENT = 1.57  #: of the free-form deformations, in pixels: the paper's initial endpoint error
CONTROL_SPACING = 40
TORN_SHARE = 1 / 3
REFERENCE_PIXEL = 4  #: the side of a photograph's pixels, in those of a section
#: Of each family of tubes: how many, and the range of their radii in pixels.
TUBES = ((5, 7, 14), (22, 3, 6), (90, 1.2, 2.5))

#: Takes points shaped (2, y, x) to points or displacements of the same shape.
Map = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Organ:
    """Volumes shaped (section, y, x)."""

    inside: np.ndarray  #: from 0 to 1
    density: np.ndarray  #: how much stain the tissue takes
    brightness: np.ndarray  #: of the unstained block


@dataclass(frozen=True)
class Tear:
    """A ragged crack from the rim inward, whose banks pull apart."""

    direction: np.ndarray  #: from the middle to its mouth
    tip: float  #: its distance from the middle
    gape: float  #: its width 100 pixels from the tip
    phase: float

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Tear":
        return cls(_unit(rng.uniform(0, 2 * np.pi)), rng.uniform(10, 60), rng.uniform(5, 12), rng.uniform(0, 2 * np.pi))

    def opening(self, points: np.ndarray) -> np.ndarray:
        across, half_width = self._place(points)
        normal = np.array([-self.direction[1], self.direction[0]])
        return normal[:, None, None] * np.sign(across) * half_width * np.exp(-np.abs(across) / 30)

    def gap(self, points: np.ndarray) -> np.ndarray:
        across, half_width = self._place(points)
        return np.abs(across) < half_width

    def _place(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, x = points - SIDE / 2
        along = y * self.direction[0] + x * self.direction[1]
        across = x * self.direction[0] - y * self.direction[1]
        across -= 4 * np.sin(along / 13 + self.phase) + np.sin(along / 3)
        return across, np.maximum(along - self.tip, 0) / 100 * self.gape / 2


def write_phantom(out: Path, seed: int = 0, *, sections: int = 24, centres: np.ndarray | None = None) -> None:
    """``centres``, shaped (section, 2), bends the organ: each of its planes is moved by that many pixels."""
    rng = np.random.default_rng(seed)
    organ = _grow(rng, sections)
    if centres is not None:
        organ = Organ(*(_bend(volume, centres) for volume in (organ.inside, organ.density, organ.brightness)))
    undeformed = np.array([_stain(rng, *planes) for planes in zip(organ.inside, organ.density, strict=True)])
    noiseless, truth = map(np.array, zip(*(_deform(rng, plane) for plane in undeformed), strict=True))
    for z, section in enumerate(noiseless):
        _save(section + rng.normal(0, 0.03, section.shape), out / "sections" / f"{z:03}.png")
        _save(_photograph(rng, organ.brightness[z]), out / "references" / f"{z:03}.png")
    np.save(out / "truth.npy", truth.astype(np.float32))
    np.save(out / "tissue.npy", organ.inside > 0.5)
    np.save(out / "undeformed.npy", (255 * undeformed).astype(np.float32))
    np.save(out / "noiseless.npy", (255 * noiseless).astype(np.float32))


def _grow(rng: np.random.Generator, sections: int) -> Organ:
    shape = (sections, SIDE, SIDE)
    z, y, x = np.indices(shape, float)
    z *= THICKNESS
    # A lumpy ellipsoid, cut off its equator so that the outline changes along the stack.
    radius = np.sqrt(((z - z.mean() + 25) / 130) ** 2 + ((y - SIDE / 2) / 92) ** 2 + ((x - SIDE / 2) / 108) ** 2)
    depth = 100 * (1 - radius) + 4 * _texture(rng, shape, 18)
    inside = special.expit(depth / 0.5)
    medulla = special.expit((depth - 45 + 5 * _texture(rng, shape, 8)) / 3)
    lumen, wall, wide = _tubes(rng, np.stack([z, y, x], axis=-1))
    patches = _texture(rng, shape, 10)
    grain = 0.12 * patches + 0.12 * _texture(rng, shape, 3.5) + 0.14 * _texture(rng, shape, 1.3)
    # Cells are smaller than a section is thick, so this part of the texture is shared with no neighbour.
    grain += 0.08 * np.array([_smooth(rng, shape[1:], 0.7) for _ in range(sections)])
    density = (0.85 - 0.3 * medulla + 0.4 * np.exp(-np.abs(depth) / 2)) * np.exp(grain) + 0.7 * wall
    # Unstained, the tissue shows its regions and its wide vessels, which are dark with blood, against pale wax.
    flesh = (0.42 + 0.14 * medulla + 0.025 * patches + 0.02 * _texture(rng, shape, 8)) * (1 - 0.5 * wide - 0.1 * lumen)
    return Organ(inside, density * (1 - lumen), inside * flesh + (1 - inside) * 0.75)


def _tubes(rng: np.random.Generator, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lumina of all tubes, their walls, and the lumina of all but the narrowest family."""
    shape = points.shape[:3]
    lumen, wall, wide = np.zeros((3, *shape))
    steps = np.arange(-90, 90, 0.5)[:, None]
    for family, (number, *radii) in enumerate(TUBES):
        for radius in rng.uniform(*radii, number):
            tilt = np.radians(rng.uniform(0, 70))
            heading = np.array([np.cos(tilt), *np.sin(tilt) * _unit(rng.uniform(0, 2 * np.pi))])
            winding = rng.normal(0, 4, 3) * np.sin(steps / rng.uniform(12, 30) + rng.uniform(0, 2 * np.pi, 3))
            axis = [rng.uniform(0, shape[0] * THICKNESS), *rng.uniform(25, SIDE - 25, 2)] + steps * heading + winding
            reach = 1.3 * radius + 4
            near = axis[(axis[:, 0] > -reach) & (axis[:, 0] < shape[0] * THICKNESS + reach), 1:]
            low, high = np.maximum(near.min(axis=0) - reach, 0).astype(int), (near.max(axis=0) + reach).astype(int)
            box = np.s_[:, low[0] : high[0], low[1] : high[1]]
            distance = spatial.KDTree(axis).query(points[box], distance_upper_bound=reach)[0]
            hollow = special.expit((radius - distance) / 0.4)
            lumen[box] = np.maximum(lumen[box], hollow)
            wall[box] = np.maximum(wall[box], special.expit((1.2 * radius + 1 - distance) / 0.4))
            if family < len(TUBES) - 1:
                wide[box] = np.maximum(wide[box], hollow)
    return lumen, wall, wide


def _bend(volume: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.array([ndimage.shift(*pair, mode="nearest") for pair in zip(volume, centres, strict=True)])


def _stain(rng: np.random.Generator, inside: np.ndarray, density: np.ndarray) -> np.ndarray:
    """Light through a section: stained to its own strength and contrast, unevenly, with a few blots of dye."""
    uptake = rng.uniform(0.7, 1.3) * np.exp(0.15 * _smooth(rng, inside.shape, 35))
    absorbed = inside * uptake * density.clip(0) ** rng.uniform(0.8, 1.25)
    grid = np.indices(inside.shape)
    for centre in rng.uniform(0, SIDE, (rng.poisson(2), 2, 1, 1)):
        absorbed += rng.uniform(0.4, 1) * special.expit(rng.uniform(2, 7) - np.hypot(*(grid - centre)))
    return rng.uniform(0.85, 0.95) * np.exp(-absorbed)


def _deform(rng: np.random.Generator, plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the section and its true displacements."""
    grid = np.indices(plane.shape, float)
    stretch = _free_form(rng, grid)
    if rng.uniform() >= TORN_SHARE:
        return ndimage.map_coordinates(plane, _undo(stretch, grid), mode="nearest"), stretch(grid)
    tear = Tear.random(rng)
    section = ndimage.map_coordinates(plane, _undo(stretch, _undo(tear.opening, grid)), mode="nearest")
    section[tear.gap(grid)] = np.median(plane[0])
    return section, stretch(grid) + tear.opening(grid + stretch(grid))


def _free_form(rng: np.random.Generator, grid: np.ndarray) -> Map:
    """A cubic B-spline with random control points."""
    controls = rng.standard_normal((2, *[SIDE // CONTROL_SPACING + 5] * 2))
    places = grid / CONTROL_SPACING + rng.uniform(1, 2, (2, 1, 1))
    field = np.array([ndimage.map_coordinates(each, places, prefilter=False) for each in controls])
    field *= MEAN_DISPLACEMENT / np.hypot(*field).mean()
    return lambda points: np.array([ndimage.map_coordinates(each, points, order=1, mode="nearest") for each in field])


def _undo(displacement: Map, goal: np.ndarray) -> np.ndarray:
    """Find the points that ``displacement`` takes to ``goal``."""
    points = goal
    for _ in range(8):
        points = goal - displacement(points)
    return points


def _photograph(rng: np.random.Generator, face: np.ndarray) -> np.ndarray:
    """The block's face: blurred by the wax, unevenly lit, streaked by the knife, and enlarged to a section's grid."""
    side = SIDE // REFERENCE_PIXEL
    face = ndimage.gaussian_filter(face, REFERENCE_PIXEL / 2)
    small = face.reshape(side, REFERENCE_PIXEL, side, REFERENCE_PIXEL).mean(axis=(1, 3))
    small *= rng.uniform(0.95, 1.05) * (1 + 0.03 * _smooth(rng, small.shape, 15))
    small += rng.normal(0, 0.005, side) + rng.normal(0, 0.015, small.shape)
    return ndimage.zoom(small, REFERENCE_PIXEL, mode="nearest", grid_mode=True)


def _texture(rng: np.random.Generator, shape: tuple[int, int, int], sigma: float) -> np.ndarray:
    """Isotropic noise, cut from a thicker slab so that it does not wrap from the last section to the first."""
    margin = int(2 * sigma / THICKNESS) + 1
    return _smooth(rng, (shape[0] + margin, *shape[1:]), (sigma / THICKNESS, sigma, sigma))[: shape[0]]


def _smooth(rng: np.random.Generator, shape: tuple[int, ...], sigma: float | tuple[float, ...]) -> np.ndarray:
    spectrum = ndimage.fourier_gaussian(np.fft.rfftn(rng.standard_normal(shape)), sigma, n=shape[-1])
    noise = np.fft.irfftn(spectrum, shape, axes=range(len(shape)))
    return (noise - noise.mean()) / noise.std()


def _unit(angle: float) -> np.ndarray:
    return np.array([np.sin(angle), np.cos(angle)])


def _save(image: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(image.clip(0, 1) * 255).astype(np.uint8)).save(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    args = parser.parse_args()
    write_phantom(args.out, args.seed)
