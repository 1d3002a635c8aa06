"""Run a generator over a block of the model's grid."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool3d
from torch.utils.dlpack import from_dlpack

from bigcount.backend import Array, Backend
from bigcount.counting.components import BlockCores, find_cores
from bigcount.counting.intensity import SATURATED, Intensity
from bigcount.counting.lighting import REACH, Lighting
from bigcount.counting.parting import parted_distance
from bigcount.geometry import Box, Shape
from bigcount.networks.distance_only import DistanceGenerator
from bigcount.networks.generator import CELL, HEADS, OUTPUT_ZERO
from bigcount.networks.integer import Held, IntegerGenerator, in_cells, unfold_bytes
from bigcount.networks.weights import Model

#: The distance, from 0 to 1, that each byte of a distance map stands for.
DISTANCES = 1 / (1 + np.exp((OUTPUT_ZERO - np.arange(256)) * HEADS["distance"].step))
CONTRAST_STEP = 1 / 1024  #: of a typical nucleus's contrast
_HIGHEST = 1000  # times that contrast; which keeps sums exact
_VOTE_PARTS = round(1 / HEADS["votes"].step)  # of a voxel


def level_of(threshold: float) -> int:
    """Return the byte above which a distance map exceeds ``threshold``."""
    return int(np.clip(np.searchsorted(DISTANCES, threshold) - 1, 0, 254))


def seen_from(block: Box, model: Model, shape: Shape) -> Box:
    """Return the voxels of the model's grid that can affect a block."""
    halo = model.generator.halo + (CELL + REACH if model.integer else 0)
    return block.grow(halo).snap((CELL,) * 3).intersect(Box.of(shape))


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a generator drew in a block, as bytes on the backend's device."""

    block: Box
    distance: Array  #: of the block's shape; see ``DISTANCES``
    #: The other heads, (z, y, x, channels) on the block's cells. Empty where a generator has none.
    heads: dict[str, Array] = field(default_factory=dict)
    #: Takes the positions of voxels, and gives their heights over the ground, in ``CONTRAST_STEP``.
    heights: Callable[[list[Array]], Array] = lambda _: 0

    def cores(self, backend: Backend, level: int, shape: Shape, body: Array | None = None) -> BlockCores:
        """Find the cores above ``level``. Where the generator votes, they are centred on their mean vote.

        Their ``means`` are then the three sizes in the steps of that head, and the contrast in ``CONTRAST_STEP``.
        Without votes there are none.
        """
        if not self.heads:
            return find_cores(backend, self.distance, level, self.block, shape, body)
        return find_cores(backend, self.distance, level, self.block, shape, body, self._summands)

    def inside(self, backend: Backend) -> Array:
        """Return, for each voxel, a byte that is above ``OUTPUT_ZERO`` within a nucleus as it looks, blur included."""
        return backend.xp.from_dlpack(unfold_bytes(from_dlpack(self.heads["inside"])))

    def votes(self, position: list[Array]) -> list[Array]:
        """Return the way from voxels of the volume to their nuclei's centres, in ``HEADS["votes"].step`` voxels."""
        z, y, x = ((along & 2) >> 1 for along in position)
        first = self._cell(position) * HEADS["votes"].width + 12 * z + 6 * y + 3 * x
        # A vote starts from the middle of 2³ voxels.
        starts = (_VOTE_PARTS // 2 - _VOTE_PARTS * (along & 1) - OUTPUT_ZERO for along in position)
        return [start + self.heads["votes"].ravel()[first + axis] for axis, start in enumerate(starts)]

    def _summands(self, position: list[Array]) -> list[Array]:
        centres = [_VOTE_PARTS * along + way for along, way in zip(position, self.votes(position), strict=True)]
        first = 3 * self._cell(position)
        sizes = [self.heads["sizes"].ravel()[first + axis].astype(np.int32) - OUTPUT_ZERO for axis in range(3)]
        return [_VOTE_PARTS, *centres, *(_VOTE_PARTS * value for value in (*sizes, self.heights(position)))]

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
    torch.set_num_threads(1)  # workers run side by side
    xp, cells = backend.xp, in_cells(block)
    names = [name for name in HEADS if name != "distance" and (outlines or name != "inside")]
    heads = {name: from_dlpack(xp.zeros((*cells.shape, HEADS[name].width), np.uint8)) for name in names}
    distance = from_dlpack(xp.zeros(block.shape, np.uint8))
    for part in [block] if parts is None else parts:
        around = part.grow(CELL).intersect(seen)  # whose votes part its cores
        needed = around.grow(model.generator.halo).intersect(seen)
        scaled = from_dlpack(lighting.to_bytes(backend, image, contrast, needed.shift(np.negative(seen.start))))
        drawn = _integers_on(model, scaled.device)(Held(scaled, needed), around, shape, ["distance", *names])
        parted = parted_distance(drawn.pop("distance"), drawn["votes"], drawn["sizes"])
        distance[part.within(block)] = parted[part.within(around)]
        for name, values in drawn.items():
            heads[name][in_cells(part).within(cells)] = values[in_cells(part).within(in_cells(around))]

    def heights(position: list[Array]) -> Array:
        z, y, x = (along - start for along, start in zip(position, seen.start, strict=True))
        over = (image[z, y, x] - lighting.ground[z // CELL, y // CELL, x // CELL]) / np.float32(contrast)
        return xp.rint(over.clip(0, _HIGHEST) / np.float32(CONTRAST_STEP)).astype(np.int32)

    others = {name: xp.from_dlpack(each) for name, each in heads.items()}
    return Prediction(block, xp.from_dlpack(_under_ceiling(distance, model)), others, heights)


def predict_in_floats(
    backend: Backend, model: Model, image: Array, intensity: Intensity, *, seen: Box, block: Box, tiles: list[Box]
) -> Prediction:
    """Run a generator that draws only distances on some tiles of a block. ``image`` is overwritten.

    A float's last bits depend on the shape that it is computed in, so tiles are whole, even beyond the volume.
    """
    torch.set_num_threads(1)  # and on the number of threads
    held = Held(intensity.apply(from_dlpack(image)), seen)
    distance = from_dlpack(backend.xp.zeros(block.shape, np.uint8))
    for tile in tiles:
        with_halo, part = tile.grow(model.generator.halo), tile.intersect(block)
        voxels = held.cut(with_halo).contiguous()
        logits = _floats_on(model, voxels.device)(voxels[None])["distance"][0, *part.within(tile), 0]
        levels = logits.div_(HEADS["distance"].step).add_(OUTPUT_ZERO).round_().clamp_(0, 255)
        if (too_bright := voxels > SATURATED).any():
            levels.masked_fill_(_glare(too_bright, model.settings.diameter)[part.within(with_halo)], 0)
        distance[part.within(block)] = levels
    return Prediction(block, backend.xp.from_dlpack(_under_ceiling(distance, model)))


def _under_ceiling(distance: Tensor, model: Model) -> Tensor:
    """Apply the upper bound of Han et al.'s equation 6."""
    ceiling = model.settings.ceiling
    return distance if ceiling > 255 else distance.masked_fill_(distance > level_of((ceiling - 0.5) / 255), 0)


def _glare(saturated: Tensor, diameter: float) -> Tensor:
    """Mark saturated areas that are too wide to be a nucleus, and the planes next to them.

    Nothing can be seen there, and the generator would draw cores on the flat ground.
    """

    def dilate(mask: Tensor, reaches: Shape) -> Tensor:
        for reach in torch.tensor(reaches).diag().tolist():
            mask = max_pool3d(mask, [2 * along + 1 for along in reach], 1, reach)
        return mask

    reach = round(0.8 * diameter)
    wide = 1 - dilate((~saturated).float()[None], (0, reach, reach))
    return dilate(wide, (2, reach, reach))[0] > 0


@functools.lru_cache(maxsize=2)
def _integers_on(model: Model, device: torch.device) -> IntegerGenerator:
    assert model.integer
    network = model.integer.to(device)
    _make_deterministic(device)
    return network


@functools.lru_cache(maxsize=2)
def _floats_on(model: Model, device: torch.device) -> DistanceGenerator:
    assert isinstance(model.generator, DistanceGenerator)
    network = model.generator.for_tiles().to(device)
    _make_deterministic(device)
    return network


def _make_deterministic(device: torch.device) -> None:
    if device.type == "cuda":
        # Left to choose by timing, cuDNN may pick another algorithm in each worker.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.cuda.synchronize()  # other threads use the weights on other streams
