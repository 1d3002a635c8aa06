"""Large simulated volumes for timing, with their true centres."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

from bigcount import simulate
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.output import replacing
from bigcount.synthetic.nuclei import Packing
from bigcount.synthetic.optics import Optics

PIECE = 128
_DISTINCT_PIECES = 8


@dataclass(frozen=True)
class Tissue:
    """A uint16 zarr in zstd chunks of 64³, laid out from a few simulated pieces.

    No nucleus is centred near a piece's faces, so none is cut by a joint.
    """

    shape: Shape
    diameter: float = 10  #: in the plane, in voxels
    fill: float = Packing.fill  #: share of the volume that is nuclei
    z_step: int = 1  #: distance between planes, in pixels

    @property
    def diameters(self) -> Lengths:
        return self.diameter / self.z_step, self.diameter, self.diameter

    @property
    def piece(self) -> Shape:
        return PIECE // self.z_step, PIECE, PIECE

    def write(self, path: Path) -> np.ndarray:
        """Return the centres."""
        if np.remainder(self.shape, self.piece).any():
            raise ValueError(f"The shape must be a multiple of {self.piece}.")
        array = zarr.create_array(path, shape=self.shape, chunks=(64, 64, 64), dtype="uint16")
        boxes, centres = list(Box.of(self.shape).split(self.piece)), []
        pieces = _pieces(self.diameter, self.fill, self.z_step, min(len(boxes), _DISTINCT_PIECES))
        for index, box in enumerate(boxes):
            array[box.slices], within = pieces[index % len(pieces)]
            centres.append(within + box.start)
        return np.concatenate(centres)

    def kept_in(self, cache: Path) -> tuple[Path, np.ndarray]:
        """Return the volume and its centres, and write them only if ``cache`` lacks them."""
        folder = cache / "-".join(f"{value:g}" for value in (*self.shape, self.diameter, self.fill, self.z_step))
        if not folder.exists():
            with replacing(folder) as partial:
                np.save(partial / "centres.npy", self.write(partial / "volume.zarr"))
        return folder / "volume.zarr", np.load(folder / "centres.npy")


def write_dense_volume(path: Path, shape: Shape, diameter: float) -> int:
    """Return how many nuclei it holds."""
    return len(Tissue(as_shape(shape), diameter).write(path))


@functools.lru_cache(maxsize=1)
def _pieces(diameter: float, fill: float, z_step: int, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    rng, step = np.random.default_rng(2), (z_step, 1, 1)
    look = {"packing": Packing(fill=fill), "optics": Optics(step=step), "margin": diameter / 2}
    scenes = (simulate(rng, (PIECE,) * 3, diameter, **look) for _ in range(count))
    return [(scene.as_uint16(), (scene.centres + 0.5) / step - 0.5) for scene in scenes]
