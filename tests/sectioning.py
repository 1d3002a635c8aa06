"""Small stacks of serial sections, and transforms made by hand."""

import numpy as np
import zarr
from PIL import Image
from scipy import ndimage

from bigcount.registration.transforms import Transform, control_count


def tissue(shape=(64, 80), seed=0):
    """An oval of texture on a bright slide."""
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 2)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    return np.where(y**2 + x**2 < 0.6, 110 + 35 * texture / texture.std(), 240).clip(0, 255).astype(np.uint8)


def save(folder, images):
    """Write ``{name: pixels}``, each in the format that its name says."""
    folder.mkdir(exist_ok=True)
    for name, pixels in images.items():
        Image.fromarray(pixels).save(folder / name)
    return folder


def bent(shape, seed=0, *, degrees=0.0, shift=(0, 0), bend=0.0):
    """Turn about the middle, shift, and move each control point by up to ``bend`` pixels."""
    spacing, middle = max(shape) / 4, (np.array(shape) - 1) / 2
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    turn = np.array([[cos, -sin], [sin, cos]])
    controls = np.random.default_rng(seed).uniform(-bend, bend, (2, *(control_count(n, spacing) for n in shape)))
    return Transform(np.column_stack([turn, middle - turn @ middle + shift]), controls, spacing)


def voxels(store, level=0):
    return zarr.open_array(store / str(level), mode="r")[...]
