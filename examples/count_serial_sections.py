"""Cut a simulated volume into distorted sections, rebuild it, and count its nuclei."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

import bigcount

DIAMETER, SLIDE = 11, 200  # in pixels: a nucleus, and the side of a section's image


def mount(rng: np.random.Generator, plane: np.ndarray) -> np.ndarray:
    """Lay a plane on a slide: stretched by about 2 pixels, shifted by up to 10, and turned by up to 15 degrees."""
    stretch = ndimage.gaussian_filter(rng.standard_normal((2, SLIDE, SLIDE)), (0, 25, 25), mode="wrap")
    y, x = np.indices((SLIDE, SLIDE)) - SLIDE / 2 + 1.5 * stretch / stretch.std() + rng.uniform(-10, 10, (2, 1, 1))
    angle = np.radians(rng.uniform(-15, 15))
    turned = np.array([y * np.cos(angle) - x * np.sin(angle), y * np.sin(angle) + x * np.cos(angle)])
    return ndimage.map_coordinates(plane, turned + len(plane) / 2, order=1, cval=np.percentile(plane, 10))


rng = np.random.default_rng(0)
scene = bigcount.simulate(rng, (48, 144, 144), DIAMETER, margin=2)
# Put your own sections here: a folder of images, or an array.
sections = np.array([mount(rng, plane) for plane in scene.as_uint16()])

with tempfile.TemporaryDirectory() as folder:
    rebuilt = bigcount.register(sections, Path(folder) / "rebuilt", spacing=1)
    counts = {
        "registered": bigcount.count(rebuilt.volume, diameter=DIAMETER).count,
        "unregistered": bigcount.count(sections, diameter=DIAMETER).count,
    }

print(f"{len(scene.centres):5} true")
for name, count in counts.items():
    print(f"{count:5} {name} ({count / len(scene.centres) - 1:+.1%})")
