"""What a microscope makes of the dye: blur, haze, uneven light, coarse sampling and noise."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from bigcount.geometry import Lengths, as_shape
from bigcount.synthetic.fields import Field, blur, log_uniform, smooth_noise, sometimes

_MOST_GLOW = 0.3  # diameters; further light is out of focus, and nobody takes it for the nucleus


@dataclass(frozen=True)
class Optics:
    """A microscope. Lengths are in nucleus diameters; the defaults are a good confocal."""

    blur_xy: float = 0.06  #: σ of the point spread in the plane
    blur_z: float = 0.11  #: σ of the point spread along the axis
    defocus: float = 0.1  #: weight of the cones of light above and below a nucleus
    cone_length: float = 0.7  #: their σ along the axis
    cone_slope: float = 0.3  #: how fast they widen
    aberration: float = 0.0  #: how much more light goes to one side, from -1 to 1
    haze: float = 0.1  #: weight of scattered light
    haze_width: float = 0.6  #: its σ
    unevenness: float = 0.1  #: log-normal σ of the illumination
    fading: float = 0.0  #: log of the light lost from the first plane to the last
    step: Lengths = (1, 1, 1)  #: simulated voxels in one voxel of the microscope
    read_noise: float = 0.04  #: σ everywhere
    shot_noise: float = 0.06  #: σ at brightness 1
    smoothing: float = 0.0  #: σ, in voxels, of a denoising filter
    hot_pixels: float = 0.0  #: share of the camera's pixels that are always bright
    saturation: float = np.inf  #: the highest brightness recorded
    stripes: float = 0.0  #: the most light that the shadows in a light sheet take
    flicker: float = 0.0  #: log-normal σ of brightness between planes
    dim_tile: float = 1.0  #: brightness of a part that was imaged apart
    denoising: float = 0.0  #: σ of a Gaussian filter along all axes
    sharpening: float = 0.0  #: strength of a deconvolution, which rings and roughens the noise
    lost_planes: float = 0.0  #: share of the planes that are black
    masked: float = 0.0  #: share of the volume that a threshold on the blurred image has set to black

    @property
    def lobes(self) -> list[tuple[float, float, float, float]]:
        """The Gaussians that add up to the point spread: weight, σ in z, σ in the plane, and shift in z."""
        lobes = [(1.0, self.blur_z, self.blur_xy, 0.0), (self.haze, self.haze_width, self.haze_width, 0.0)]
        for length in (0.6 * self.cone_length, 1.4 * self.cone_length):
            width = math.hypot(self.blur_xy, self.cone_slope * length)
            lobes.append((self.defocus / 2, length, width, 0.4 * self.aberration * length))
        return lobes

    def glow(self, diameter: float) -> float:
        """Return how many simulated voxels above and below itself a nucleus still looks a third as bright."""
        heights, light = np.linspace(0, 0.5 + _MOST_GLOW, 50), np.zeros(50)
        for weight, along, across, _ in self.lobes:
            spread = math.hypot(along, self.denoising, 1e-3)
            light += weight * (ndtr((heights + 0.5) / spread) - ndtr((heights - 0.5) / spread)) / (1 + 9 * across**2)
        return diameter * max(float(np.interp(-light[0] / 3, -light, heights)) - 0.5, 0)

    @classmethod
    def random(cls, rng: np.random.Generator, diameter: float, *, overview: bool = False) -> Optics:
        """Draw a microscope for nuclei of ``diameter`` voxels. In an ``overview`` they span only a few voxels."""
        across = rng.uniform(3.5, diameter) if rng.random() < 0.1 else diameter
        across = rng.uniform(3, 6) if overview else across
        planes = log_uniform(rng, 1.8, across) if overview or rng.random() < 0.55 else across
        step = (diameter / planes, diameter / across, diameter / across)
        if rng.random() < 0.04:
            noise = sometimes(rng, 0.5, 0.01, 0.1)
            return cls(0, 0, defocus=0, haze=0, unevenness=0, step=step, read_noise=noise, shot_noise=0)
        # A nucleus of few voxels stays visible only with less noise in each.
        noise = log_uniform(rng, 0.01, 0.45) / float(np.prod(step)) ** 0.4
        shot_share = rng.random()
        # With a wide pinhole or none, a nucleus throws a column of light past several of its neighbours.
        columns = not overview and rng.random() < 0.25
        return cls(
            blur_xy=log_uniform(rng, 0.03, 0.12),
            # Planes are set far apart where the optical section is thick.
            blur_z=max(log_uniform(rng, 0.05, 0.3), rng.uniform(0, 0.8) / planes),
            defocus=log_uniform(rng, 1, 7) if columns else sometimes(rng, 0.4 if overview else 0.7, 0.2, 4),
            cone_length=log_uniform(rng, 0.9, 2.5) if columns else log_uniform(rng, 0.45, 1.3),
            cone_slope=log_uniform(rng, 0.02, 0.2) if columns else log_uniform(rng, 0.05, 0.5),
            aberration=rng.triangular(-1, 0, 1),
            haze=sometimes(rng, 0.6, 0.08, 2),
            haze_width=log_uniform(rng, 0.25, 1.5),
            unevenness=rng.uniform(0, 0.4),
            fading=sometimes(rng, 0.35, 0.3, 1.8) * rng.choice([-1, 1]),
            step=step,
            read_noise=noise * (1 - shot_share) ** 0.5,
            shot_noise=noise * shot_share**0.5,
            smoothing=sometimes(rng, 0.1, 0.35, 0.7),
            hot_pixels=sometimes(rng, 0.05, 0.0005, 0.005),
            saturation=sometimes(rng, 0.14, 0.4, 2.5) or np.inf,
            stripes=sometimes(rng, 0.5 if overview else 0.12, 0.1, 0.35 if overview else 0.6),
            flicker=sometimes(rng, 0.1, 0.02, 0.08 if overview else 0.25),
            dim_tile=sometimes(rng, 0.07, 0.08, 0.7) or 1,
            denoising=sometimes(rng, 0.1, 0.07, 0.2),
            sharpening=sometimes(rng, 0.06, 0.7, 3),
            lost_planes=0.06 * (rng.random() < 0.05),
            masked=rng.uniform(0.15, 0.7) * (rng.random() < 0.06),
        )


def photograph(rng: np.random.Generator, dye: Field, diameter: float, optics: Optics, trim: int = 0) -> Field:
    """Image a field of dye, with blur and noise, at the microscope's own sampling.

    The image leaves out ``trim`` voxels at each face, whose light still reaches it.
    """
    shape = as_shape(dye.shape)
    samples = as_shape(max(round((size - 2 * trim) / step), 1) for size, step in zip(shape, optics.step, strict=True))
    light = optics.unevenness * smooth_noise(rng, shape, 2 * diameter)
    light += np.linspace(optics.fading, -optics.fading, shape[0], dtype=np.float32)[:, None, None] / 2
    lit = dye * np.exp(light)

    image, at_centre = np.zeros(samples, np.float32), 0.0
    for weight, along, across, shift in optics.lobes:
        if weight:
            image += weight * blur(lit, diameter * np.array([along, across, across]), samples, diameter * shift, trim)
            at_centre += weight / math.hypot(1, 3 * along) / (1 + (3 * across) ** 2)
    image /= at_centre  # about what an isolated nucleus keeps of its brightness
    spread = np.sqrt(optics.read_noise**2 + optics.shot_noise**2 * image)
    image += spread * rng.standard_normal(samples, dtype=np.float32)
    nucleus = np.divide(diameter, optics.step)
    _shade(rng, image, nucleus, optics)
    if optics.hot_pixels:
        image += log_uniform(rng, 0.5, 20) * (rng.random(samples[1:]) < optics.hot_pixels)
    return _process(rng, image, nucleus, optics)


def _shade(rng: np.random.Generator, image: Field, across: NDArray[np.float64], optics: Optics) -> None:
    """Dim rows, planes and tiles in place. A nucleus is ``across`` voxels wide."""
    depth, height, width = image.shape
    # Shadows are measured against the camera's black, which may lie far below the specimen's darkest place.
    ground = sometimes(rng, 0.6, 0.1, 1) if optics.stripes or optics.flicker or optics.dim_tile < 1 else 0
    if optics.stripes:
        shadows = smooth_noise(rng, (depth, height, 1), across[1] * log_uniform(rng, 0.05, 0.3))
        image -= (image + ground) * (optics.stripes * np.clip(shadows / 2, 0, 1))
    if optics.flicker:
        image += (image + ground) * np.expm1(rng.normal(0, optics.flicker, (depth, 1, 1)))
    if optics.dim_tile < 1:
        tile = image[:, :, : rng.integers(width)]
        tile -= (tile + ground) * (1 - optics.dim_tile)


def _process(rng: np.random.Generator, image: Field, across: NDArray[np.float64], optics: Optics) -> Field:
    """Apply what acquisition software does: filters, saturation, deconvolution, masks and lost planes."""
    if optics.smoothing:
        image = blur(image, [0, optics.smoothing, optics.smoothing])
    image = np.minimum(image, optics.saturation)
    if optics.denoising:
        image = blur(image, list(optics.denoising * across))
    if optics.sharpening:
        image = blur(image, list(0.09 * across))
        image = np.maximum(image + optics.sharpening * (image - blur(image, list(0.15 * across))), 0)
    if optics.masked:
        level = blur(image, list(across * (0.05, 0.15, 0.15)))
        level += 0.15 * level.std() * smooth_noise(rng, as_shape(image.shape), 0.2 * across[1])
        image = (image + log_uniform(rng, 0.01, 0.3)) * (level > np.quantile(level[:, ::2, ::2], optics.masked))
    if optics.lost_planes:
        image[rng.random(len(image)) < optics.lost_planes] = 0
    return image
