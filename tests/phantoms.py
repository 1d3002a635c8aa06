"""Volumes with known answers, drawn without the simulator that trained the model."""

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist


def balls(shape, centres, *, diameter=10, background=200, brightness=1000, noise=20, blur=0.8, seed=0):
    radii = np.broadcast_to(diameter, 3) / 2
    dye = np.zeros(shape, np.float32)
    for centre in centres:
        box = tuple(
            slice(max(int(c - r), 0), min(int(c + r) + 2, n)) for c, r, n in zip(centre, radii, shape, strict=True)
        )
        dye[box] += sum(((axis - c) / r) ** 2 for axis, c, r in zip(np.ogrid[box], centre, radii, strict=True)) <= 1
    image = background + brightness * ndimage.gaussian_filter(np.minimum(dye, 1), blur)
    image += noise * np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return image.clip(0).astype(np.uint16)


def scattered(shape, *, pitch=16, jitter=2.5, seed=0):
    """Return centres on a shaken lattice, clear of the faces."""
    rows = [np.arange(pitch / 2, size - pitch / 2 + 1, pitch) for size in shape]
    centres = np.stack(np.meshgrid(*rows), axis=-1).reshape(-1, 3)
    return centres + np.random.default_rng(seed).uniform(-jitter, jitter, centres.shape)


def assert_found(result, centres, within=1.0):
    assert result.count == len(centres)
    assert cdist(centres, result.nuclei[["z", "y", "x"]]).min(axis=1).max() <= within
