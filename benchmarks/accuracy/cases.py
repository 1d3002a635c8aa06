"""Simulated volumes that each hold one difficulty. Nuclei cross the faces in all of them."""

from collections.abc import Iterator

import numpy as np

from bigcount import simulate
from bigcount.synthetic.nuclei import Packing
from bigcount.synthetic.optics import Optics
from bigcount.synthetic.stain import Stain

DIAMETER = 12
CASES = {
    "Crowded": {"packing": Packing(fill=0.65, separation=0.85, size_spread=0.12)},
    "Elongated and bent": {"packing": Packing(elongation=0.35, bending=0.4, wobble=0.07), "look": Stain(speckle=0.3)},
    "Coarse z": {"optics": Optics(step=(5, 1, 1), blur_z=0.25, defocus=1)},
    "Haze": {"optics": Optics(haze=2, read_noise=0.15)},
    "Columns of light": {
        "packing": Packing(fill=0.25, rows=True),
        "optics": Optics(defocus=4, cone_length=1.6, cone_slope=0.08),
    },
    "Hollow": {"look": Stain(rim=3, nucleoli=0.9, speckle=0.3)},
    "Mitotic": {"packing": Packing(shrunken=0.1), "look": Stain(mitotic=0.25, packing_gain=1.5)},
    "Debris": {"packing": Packing(fill=0.1), "look": Stain(specks=0.2, bodies=0.25, fibres=2)},
    "Bright tissue": {"packing": Packing(fill=0.15), "look": Stain(autofluorescence=0.6, sheets=1.5, cytoplasm=0.3)},
    "Fading with depth": {"optics": Optics(fading=2.5)},
}


def volumes(name: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield images with their labels and their diameter in voxels."""
    for index in range(2):
        scene = simulate(np.random.default_rng([7, index]), (70, 96, 96), DIAMETER, **CASES[name])
        step = len(scene.labels) // len(scene.image)
        yield scene.as_uint16(), scene.labels[step // 2 :: step], np.divide(DIAMETER, (step, 1, 1))
