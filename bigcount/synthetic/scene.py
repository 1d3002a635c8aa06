"""A whole simulated volume with its truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bigcount.geometry import Shape
from bigcount.synthetic.fields import Field
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.placement import Ellipsoids, Packing, place
from bigcount.synthetic.shapes import draw
from bigcount.synthetic.stain import Stain, stain


@dataclass(frozen=True)
class Scene:
    image: Field  #: at the microscope's sampling; the background is near 0 and a nucleus near 1
    distance: Field  #: on the simulated grid; 1 at a nucleus's centre, 0 from its surface outward
    centres: NDArray[np.float64]  #: (n, 3) on the simulated grid, of the nuclei centred in the volume

    def as_uint16(self) -> NDArray[np.uint16]:
        """Return the image as a camera would store it, with an offset."""
        return np.clip(400 + 1500 * self.image, 1, 65535).astype(np.uint16)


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
    to_face = np.minimum(ellipsoids.centres, np.array(shape) - 1 - ellipsoids.centres).min(axis=1)
    inside = to_face >= (margin or 0)
    centres = ellipsoids.centres[inside]
    if margin is not None:
        ellipsoids = Ellipsoids(centres, ellipsoids.frames[inside])
    nuclei = draw(rng, shape, diameter, ellipsoids)
    image = photograph(rng, stain(rng, nuclei, diameter, look), diameter, optics)
    return Scene(image, np.maximum(nuclei.depth, 0), centres)
