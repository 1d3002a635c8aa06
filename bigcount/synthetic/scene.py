"""A whole simulated volume with its truth."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Shape
from bigcount.synthetic.fields import Field, log_uniform
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.placement import Packing, place
from bigcount.synthetic.shapes import draw
from bigcount.synthetic.stain import Stain, stain


@dataclass(frozen=True)
class Scene:
    image: Field  #: at the microscope's sampling; the background is near 0 and a nucleus near 1
    distance: Field  #: on the simulated grid; 1 at a nucleus's centre, 0 from its surface outward
    labels: NDArray[np.int32]  #: on the simulated grid
    centres: NDArray[np.float64]  #: (n, 3) on the simulated grid, of the nuclei centred in the volume

    def as_uint16(self) -> NDArray[np.uint16]:
        return as_uint16(self.image)


def as_uint16(image: Field) -> NDArray[np.uint16]:
    """Return an image as a camera would store it, with an offset."""
    return np.clip(400 + 1500 * image, 1, 65535).astype(np.uint16)


def random_specimen(rng: np.random.Generator, diameter: float) -> tuple[Packing, Stain, Optics]:
    """Draw from all that the shipped counter is trained on."""
    packing, look = Packing.random(rng), Stain.random(rng)
    cleared = rng.random() < 0.1
    if cleared:  # a whole organ at low magnification, in which a few nuclei barely stand out from glowing tissue
        packing = replace(packing, fill=log_uniform(rng, 0.01, 0.2), rows=False)
        look = replace(look, variation=rng.uniform(0.3, 0.8), autofluorescence=log_uniform(rng, 0.6, 12), specks=0)
    return packing, look, Optics.random(rng, diameter, overview=cleared)


def simulate(
    rng: np.random.Generator,
    shape: Shape,
    diameter: float,
    *,
    packing: Packing = Packing(),
    look: Stain = Stain(),
    optics: Optics = Optics(),
    margin: float | None = None,
) -> Scene:
    """Simulate nuclei of ``diameter`` voxels on an isotropic grid. It takes about 100 bytes a voxel.

    With a ``margin``, all centres lie that many voxels inside the faces, so the true count is beyond dispute.

    Examples
    --------
    >>> scene = simulate(np.random.default_rng(0), (32, 48, 48), 10)
    >>> scene.image.shape
    (32, 48, 48)
    """
    ellipsoids = place(rng, shape, diameter, packing)
    inside = ellipsoids.inside(shape, margin or 0)
    centres = ellipsoids.centres[inside]
    if margin is not None:
        ellipsoids = ellipsoids[inside]
    nuclei = draw(rng, shape, diameter, ellipsoids, packing)
    image = photograph(rng, stain(rng, nuclei, diameter, look), diameter, optics)
    return Scene(image, np.maximum(nuclei.depth, 0), nuclei.labels(), centres)
