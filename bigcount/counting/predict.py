"""Run the generator over a block."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool3d
from torch.utils.dlpack import from_dlpack

from bigcount.backend import Array, Backend
from bigcount.blockwise.run import Reader
from bigcount.counting.cover import cover
from bigcount.counting.intensity import SATURATED, Intensity
from bigcount.counting.scale import Scale, resampled_slabs, slabs
from bigcount.geometry import Box, Shape
from bigcount.networks.generator import Generator
from bigcount.networks.integer import INPUT_STEP, IntegerGenerator, to_bytes, unfold
from bigcount.networks.weights import Model

# What the integer generator takes at a time: little enough for a CPU's cache, and enough to fill a GPU.
_RUN_VOXELS = {"cpu": 2**20, "cuda": 2**23}
Network = TypeVar("Network")


def seen_from(block: Box, model: Model, scale: Scale) -> Box:
    """Return the voxels of the model's grid that can affect a block."""
    return block.grow(model.generator.halo).intersect(Box.of(scale.model_shape))


def predict(
    backend: Backend, read: Reader, block: Box, *, model: Model, scale: Scale, intensity: Intensity, tile: Shape
) -> Array:
    """Return a block's distance map as uint8, on the backend's device."""
    seen = seen_from(block, model, scale)
    image = resampled_slabs(backend, read, scale, seen)
    return draw(backend, image, seen, block, model=model, intensity=intensity, tile=tile)


def draw(
    backend: Backend,
    resampled: Iterable[tuple[Box, Array]],
    seen: Box,
    block: Box,
    *,
    model: Model,
    intensity: Intensity,
    tile: Shape,
    mask: Array | None = None,
) -> Array:
    """As ``predict``, from parts that make up ``seen``, which it overwrites. Beyond them the model sees 0.

    Where there is a ``mask`` of the block, the map is 0 outside it.
    """
    # Workers run side by side, and a convolution's last bits may depend on its thread count.
    torch.set_num_threads(1)
    image = _Image(from_dlpack(backend.xp.empty(seen.shape, np.uint8 if model.integer else np.float32)), seen)
    for part, values in resampled:
        scaled = intensity.apply(from_dlpack(values))
        image.voxels[part.within(seen)] = to_bytes(scaled.mul_(1 / INPUT_STEP)) if model.integer else scaled

    # On average, a layer computes a third of the halo.
    parts = [block] if mask is None else [b.shift(block.start) for b in cover(backend, mask, model.generator.halo // 3)]
    tiles = [whole for whole in block.snap(tile).split(tile) if any(whole.intersect(part).size for part in parts)]
    drawn = _in_integers(model, image, parts) if model.integer else _in_floats(model, image, tiles)
    distance = from_dlpack(backend.xp.zeros(block.shape, np.uint8))
    for box, levels in drawn:
        distance[box.intersect(block).within(block)] = levels[box.intersect(block).within(box)]
    if image.voxels.amax() > (saturated := 254 if model.integer else SATURATED):
        for whole in tiles:
            with_halo, part = whole.grow(model.generator.halo), whole.intersect(block)
            if (too_bright := image.cut(with_halo) > saturated).any():
                glare = _glare(too_bright, model.settings.diameter)
                distance[part.within(block)].masked_fill_(glare[part.within(with_halo)], 0)
    if model.settings.ceiling <= 255:
        distance.masked_fill_(distance >= model.settings.ceiling, 0)
    return backend.xp.from_dlpack(distance if mask is None else distance.mul_(from_dlpack(mask).view(torch.uint8)))


def drawing_bytes(model: Model, seen: Box, block: Box, tile: Shape) -> int:
    """Return the most that ``draw`` holds, with a mask."""
    with_halo = Box.of(tile).grow(model.generator.halo).size
    if not model.integer:
        return 4 * seen.size + 3 * block.size + model.generator.bytes_per_voxel * with_halo
    run = min(seen.size, max(_RUN_VOXELS["cpu"], 8 * math.prod(seen.shape[1:])))
    return seen.size + 3 * block.size + max(2 * model.generator.bytes_per_voxel * run, 16 * with_halo)


@dataclass(frozen=True, eq=False)
class _Image:
    voxels: Tensor
    box: Box

    def cut(self, box: Box) -> Tensor:
        """Return any box, with 0 where nothing is known."""
        if (known := box.intersect(self.box)) == box:
            return self.voxels[box.within(self.box)]
        voxels = self.voxels.new_zeros(box.shape)
        if known.size:
            voxels[known.within(box)] = self.voxels[known.within(self.box)]
        return voxels


def _in_integers(model: Model, image: _Image, parts: list[Box]) -> Iterator[tuple[Box, Tensor]]:
    """Exact arithmetic gives the same map in boxes of any shape."""
    halo, stride = model.generator.halo, model.generator.stride
    for part in parts:
        whole = part.snap((stride,) * 3)
        with_halo = whole.grow(halo)
        plane = math.prod(with_halo.shape[1:])
        runs = slabs(with_halo, max(_RUN_VOXELS[image.voxels.device.type] // plane // stride, 2) * stride * plane)
        z = whole.start[0]
        for logits in _integers_on(model, image.voxels.device)(map(image.cut, runs)):
            levels = unfold(_levels(logits))[..., 0]
            yield Box.spanning([(z, z := z + len(levels)), *whole.spans[1:]]), levels


def _in_floats(model: Model, image: _Image, tiles: Iterable[Box]) -> Iterator[tuple[Box, Tensor]]:
    """A float's last bits depend on the shape that it is computed in, so only whole tiles are drawn."""
    for whole in tiles:
        if (voxels := image.cut(whole.grow(model.generator.halo))).amax() > 0:
            yield whole, _levels(_floats_on(model, voxels.device)(voxels.contiguous()[None])[0])


def _levels(logits: Tensor) -> Tensor:
    return to_bytes(logits.sigmoid_().mul_(255))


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
    return _ready(model.integer.to(device), device)


@functools.lru_cache(maxsize=2)
def _floats_on(model: Model, device: torch.device) -> Generator:
    return _ready(model.generator.for_tiles().to(device), device)


def _ready(network: Network, device: torch.device) -> Network:
    if device.type == "cuda":
        # Left to choose by timing, cuDNN may pick another algorithm in each worker.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.cuda.synchronize()  # other threads use the weights on other streams
    return network
