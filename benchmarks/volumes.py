"""Large simulated volumes for timing."""

import math
from pathlib import Path

import numpy as np
import zarr

from bigcount.geometry import Box, Shape
from bigcount.synthetic.scene import simulate

_PIECE = 128
_DISTINCT_PIECES = 8


def write_dense_volume(path: Path, shape: Shape, diameter: float) -> int:
    """Write a uint16 zarr of dense nuclei from a few simulated pieces, and return how many it holds.

    No nucleus is centred near a piece's faces, so none is cut by a joint.
    """
    rng = np.random.default_rng(2)
    scenes = [simulate(rng, (_PIECE,) * 3, diameter, margin=diameter / 2) for _ in range(_DISTINCT_PIECES)]
    array = zarr.create_array(path, shape=shape, chunks=(64, 64, 64), dtype="uint16")
    if math.gcd(_PIECE, *shape) != _PIECE:
        raise ValueError(f"Each side must be a multiple of {_PIECE}.")
    true = 0
    for index, box in enumerate(Box.of(shape).split((_PIECE,) * 3)):
        scene = scenes[index % len(scenes)]
        array[box.slices] = scene.as_uint16()
        true += len(scene.centres)
    return true
