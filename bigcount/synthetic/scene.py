"""Simulate a whole volume with its truth."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Shape, as_shape, per_axis
from bigcount.synthetic.fields import Field, log_uniform, sometimes
from bigcount.synthetic.nuclei import Packing, draw, place
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.stain import Stain, stain


@dataclass(frozen=True)
class Scene:
    """A simulated volume and its truth.

    Attributes
    ----------
    image
        (z, y, x) float32 at the microscope's sampling. The background is near 0 and a nucleus near 1.
    distance
        (z, y, x) float32 on the simulated grid: 1 at a nucleus's centre, and 0 from its surface outward.
    labels
        (z, y, x) int32 on the simulated grid, with 0 for the background. Nuclei cut by a face have labels too.
    centres
        (n, 3) positions in voxels of the simulated grid, of the n nuclei that are centred in the volume.
    """

    image: Field
    distance: Field
    labels: NDArray[np.int32]
    centres: NDArray[np.float64]

    def as_uint16(self) -> NDArray[np.uint16]:
        """Return the image as a camera would store it, with a background of 400 and nuclei near 1,900."""
        return as_uint16(self.image)


def simulate(
    rng: np.random.Generator | int,
    shape: Shape,
    diameter: float,
    *,
    packing: Packing = Packing(),
    look: Stain = Stain(),
    optics: Optics = Optics(),
    margin: float | None = None,
) -> Scene:
    """Simulate a fluorescence volume whose nuclei are known. It takes about 100 bytes of memory a voxel.

    Parameters
    ----------
    rng
        A seed, or a NumPy generator.
    shape
        (z, y, x) of the simulated grid, whose voxels are cubes. The image has it too, unless ``optics`` has a ``step``.
    diameter
        The width of a typical nucleus, in voxels.
    packing, look, optics
        How the nuclei lie, how they are stained, and the microscope. By default, dense tissue under a good confocal.
    margin
        If given, all centres lie this many voxels inside the faces, so that the true count is beyond dispute.

    Returns
    -------
    Scene
        The image, with the true labels, distance map and centres.

    Examples
    --------
    >>> scene = simulate(0, (32, 48, 48), diameter=10)
    >>> scene.as_uint16().shape, scene.centres.shape[1]
    ((32, 48, 48), 3)
    """
    rng, shape = np.random.default_rng(rng), as_shape(per_axis("--shape", shape))
    if not 0 < diameter < math.inf:
        raise BigcountError(f"--diameter must be a positive number of voxels, not {diameter}.")
    ellipsoids = place(rng, shape, diameter, packing)
    inside = ellipsoids.inside(shape, margin or 0)
    centres = ellipsoids.centres[inside]
    if margin is not None:
        ellipsoids = ellipsoids[inside]
    nuclei = draw(rng, shape, diameter, ellipsoids, packing)
    image = photograph(rng, stain(rng, nuclei, diameter, look), diameter, optics)
    return Scene(image, np.maximum(nuclei.depth, 0), nuclei.labels(), centres)


def as_uint16(image: Field) -> NDArray[np.uint16]:
    """Return an image as a camera would store it, with an offset."""
    return np.clip(400 + 1500 * image, 1, 65535).astype(np.uint16)


def random_specimen(rng: np.random.Generator, diameter: float) -> tuple[Packing, Stain, Optics]:
    """Draw a packing, a stain and a microscope from the range that the shipped counter is trained on."""
    packing, look = Packing.random(rng), Stain.random(rng)
    kind = rng.random()
    cleared = kind < 0.12
    optics = Optics.random(rng, diameter, overview=cleared)
    if cleared:  # a whole organ at low magnification, in which a few nuclei barely stand out from glowing tissue
        packing = replace(packing, fill=log_uniform(rng, 0.01, 0.2), rows=False, second_fill=0)
        packing = replace(packing, size=math.exp(rng.triangular(-0.35, 0, 0.35)))
        look = replace(look, variation=rng.uniform(0.3, 0.8), autofluorescence=log_uniform(rng, 0.6, 12))
        look = replace(look, specks=0, debris=0, wedges=0, mottle=0, ghosts=0)
        optics = replace(optics, saturation=np.inf, masked=0, denoising=0, unevenness=optics.unevenness / 2)
        optics = replace(optics, stripes=optics.stripes * min(1, 4 / look.autofluorescence))
    elif kind < 0.24:  # an organoid in a screen: few planes, little noise, much stray light and many dead cells
        packing = replace(packing, tissue=rng.uniform(0.1, 0.6), fill=rng.uniform(0.08, 0.5), rows=False)
        look = replace(look, debris=sometimes(rng, 0.8, 0.1, 1), bodies=sometimes(rng, 0.7, 0.1, 0.7), wedges=0)
        look = replace(look, cytoplasm=log_uniform(rng, 0.05, 0.4), ghosts=log_uniform(rng, 0.04, 0.35), mottle=0)
        look = replace(look, specks=sometimes(rng, 0.8, 0.01, 0.3), variation=rng.uniform(0.1, 0.5))
        noise = log_uniform(rng, 0.002, 0.03)
        optics = Optics(
            blur_xy=rng.uniform(0.05, 0.1),
            blur_z=rng.uniform(0.15, 0.45),
            defocus=log_uniform(rng, 0.8, 5),
            cone_length=log_uniform(rng, 0.7, 2),
            cone_slope=log_uniform(rng, 0.08, 0.4),
            aberration=rng.triangular(-1, 0, 1),
            haze=log_uniform(rng, 0.1, 1.5),
            haze_width=rng.uniform(0.7, 2),
            unevenness=rng.uniform(0.1, 0.5),
            fading=rng.uniform(-1.8, 1.8),
            step=(diameter / rng.uniform(1.8, 5), 1, 1),
            read_noise=noise,
            shot_noise=noise,
            masked=rng.uniform(0.2, 0.7) * (rng.random() < 0.7),
        )
    # Where z is poorly resolved, a spindle looks like two nuclei that touch, and those are far more common.
    is_blurred = optics.step[0] > 2 or optics.glow(diameter) > 0.2 * diameter
    if is_blurred and packing.second_aspect > 1 and rng.random() < 0.7:
        return random_specimen(rng, diameter)
    return packing, look, optics
