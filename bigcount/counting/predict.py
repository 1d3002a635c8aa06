"""Run a generator over a block of the model's grid."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bigcount.backend import Array, Backend
from bigcount.counting.cores import BlockCores, Cores, find_cores
from bigcount.counting.lighting import Lighting
from bigcount.geometry import Box, Shape
from bigcount.networks.model import CELL, HEADS, OUTPUT_ZERO, Intensity, Model, ModelConfig, in_cells

#: The distance, from 0 to 1, that each byte of a distance map stands for.
DISTANCES = 1 / (1 + np.exp((OUTPUT_ZERO - np.arange(256)) * HEADS["distance"].step))
LEVELS = np.rint(255 * DISTANCES).astype(np.uint8)  #: the same, of 255
CONTRAST_STEP = 1 / 1024  #: of a typical nucleus's contrast
_LEAST_OF_SPAN = 0.06  # a core that is darker lies in a hole, such as a vessel, whose wall looks like a hollow nucleus
_HIGHEST = 1000  # times that contrast; which keeps sums exact
_VOTE_PARTS = round(1 / HEADS["votes"].step)  # of a voxel


def level_of(threshold: float) -> int:
    """Return the byte above which a distance map exceeds ``threshold``."""
    return int(np.clip(np.searchsorted(DISTANCES, threshold) - 1, 0, 254))


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a generator drew in a block, as bytes on the backend's device."""

    block: Box
    distance: Array  #: of the block's shape; see ``DISTANCES``
    #: The other heads, (z, y, x, channels) on the block's cells. Empty where a generator has none.
    heads: dict[str, Array] = field(default_factory=dict)
    #: Takes the positions of voxels, and gives their heights over the ground in ``CONTRAST_STEP``: as shares of a
    #: typical nucleus's contrast, and of their place's span.
    heights: Callable[[list[Array]], list[Array]] = lambda _: []

    def cores(self, backend: Backend, level: int, shape: Shape, body: Array | None = None) -> BlockCores:
        """Find the cores above ``level``. Where the generator votes, they are centred on their mean vote.

        Their ``means`` are then the three sizes in the steps of that head, and the two ``heights``.
        Without votes there are none.
        """
        if not self.heads:
            return find_cores(backend, self.distance, level, self.block, shape, body)
        return find_cores(backend, self.distance, level, self.block, shape, body, self._summands)

    def inside(self, backend: Backend) -> Array:
        """Return, for each voxel, a byte that is above ``OUTPUT_ZERO`` within a nucleus as it looks, blur included."""
        # The rows of a cell move as 32-bit words, which is several times as fast.
        rows = self.heads["inside"].view(np.int32).reshape(*in_cells(self.block).shape, CELL, CELL)
        return backend.xp.ascontiguousarray(rows.transpose(0, 3, 1, 4, 2)).view(np.uint8).reshape(self.block.shape)

    def votes(self, position: list[Array]) -> list[Array]:
        """Return the z, y and x offsets from voxels to their nuclei's centres, in ``HEADS["votes"].step`` voxels."""
        z, y, x = ((along & 2) >> 1 for along in position)
        first = self._cell(position) * HEADS["votes"].width + 12 * z + 6 * y + 3 * x
        # A vote starts from the middle of 2³ voxels.
        starts = (_VOTE_PARTS // 2 - _VOTE_PARTS * (along & 1) - OUTPUT_ZERO for along in position)
        return [start + self.heads["votes"].ravel()[first + axis] for axis, start in enumerate(starts)]

    def _summands(self, position: list[Array]) -> list[Array]:
        centres = [_VOTE_PARTS * along + way for along, way in zip(position, self.votes(position), strict=True)]
        first = 3 * self._cell(position)
        sizes = [self.heads["sizes"].ravel()[first + axis].astype(np.int32) - OUTPUT_ZERO for axis in range(3)]
        return [_VOTE_PARTS, *centres, *(_VOTE_PARTS * value for value in (*sizes, *self.heights(position)))]

    def _cell(self, position: list[Array]) -> Array:
        z, y, x = ((along - start) // CELL for along, start in zip(position, self.block.start, strict=True))
        _, height, width = in_cells(self.block).shape
        return (z * height + y) * width + x


def predict(
    backend: Backend,
    model: Model,
    image: Array,
    lighting: Lighting,
    contrast: float,
    *,
    seen: Box,
    block: Box,
    shape: Shape,
    parts: list[Box] | None = None,
    outlines: bool = False,
) -> Prediction:
    """Run a voting generator on a ``block`` of whole cells, or on some ``parts`` of it and leave the rest 0.

    ``image`` holds the box ``seen`` of a volume of ``shape``. Exact arithmetic gives the same bytes in any box.
    """
    from bigcount.networks import torch_runtime

    xp, cells = backend.xp, in_cells(block)
    names = [name for name in HEADS if name != "distance" and (outlines or name != "inside")]
    heads = {name: xp.zeros((*cells.shape, HEADS[name].width), np.uint8) for name in names}
    distance = xp.zeros(block.shape, np.uint8)
    for part in [block] if parts is None else parts:
        around = part.grow(CELL).intersect(seen)  # the neighbours' votes separate touching cores
        needed = around.grow(model.config.halo).intersect(seen)
        scaled = lighting.to_bytes(backend, image, contrast, needed.shift(np.negative(seen.start)))
        drawn = torch_runtime.run_integers(backend, model, scaled, needed, around, shape, names)
        distance[part.within(block)] = drawn.pop("distance")[part.within(around)]
        for name, values in drawn.items():
            heads[name][in_cells(part).within(cells)] = values[in_cells(part).within(in_cells(around))]

    def heights(position: list[Array]) -> list[Array]:
        z, y, x = (along - start for along, start in zip(position, seen.start, strict=True))
        cell = z // CELL, y // CELL, x // CELL
        over, span = image[z, y, x] - lighting.ground[cell], lighting.span[cell] + np.float32(CONTRAST_STEP * contrast)
        shares = (over / np.float32(contrast)).clip(0, _HIGHEST), (over / span).clip(0, 1)
        return [xp.rint(share / np.float32(CONTRAST_STEP)).astype(np.int32) for share in shares]

    return Prediction(block, _under_ceiling(distance, model), heads, heights)


def predict_in_floats(
    backend: Backend, model: Model, image: Array, intensity: Intensity, *, seen: Box, block: Box, tiles: list[Box]
) -> Prediction:
    """Run a generator that draws only distances on some tiles. ``image`` holds ``seen``, and is overwritten."""
    from bigcount.networks import torch_runtime

    distance = torch_runtime.run_floats(backend, model, image, intensity, held=seen, block=block, tiles=tiles)
    return Prediction(block, _under_ceiling(distance, model))


def _under_ceiling(distance: Array, model: Model) -> Array:
    """Apply the upper bound of Han et al.'s equation 6."""
    if (ceiling := model.config.ceiling) <= 255:
        distance[distance > level_of((ceiling - 0.5) / 255)] = 0
    return distance


def nuclei_among(cores: Cores, config: ModelConfig, shape: Shape, level: int, least_contrast: float) -> Cores:
    """Keep the cores that are centred within a volume, are no specks, and rise well above their ``level``.

    Peaks become 255 for a distance of 1. The cores of a voting generator also need ``least_contrast``, as a share of a
    typical nucleus's.
    """
    keep = ((cores.centres >= -0.5) & (cores.centres < np.subtract(shape, 0.5))).all(axis=1)
    keep &= (cores.sizes >= config.min_core) & (cores.peaks > level + config.min_rise / HEADS["distance"].step)
    if config.votes and len(keep):
        keep &= (cores.means[:, 3:] * CONTRAST_STEP > (least_contrast, _LEAST_OF_SPAN)).all(axis=1)
    return replace(cores, peaks=LEVELS[cores.peaks]).select(keep)
