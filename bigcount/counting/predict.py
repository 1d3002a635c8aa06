"""Run the generator over a block, tile by tile."""

import functools

import torch
from torch.nn.functional import max_pool3d
from torch.utils.dlpack import from_dlpack

from bigcount.backend import Array, Backend
from bigcount.blockwise.run import Reader
from bigcount.counting.intensity import SATURATED, Intensity
from bigcount.counting.scale import Scale, read_resampled
from bigcount.geometry import Box, Shape
from bigcount.networks.generator import Generator
from bigcount.networks.weights import Model


def seen_from(block: Box, model: Model, scale: Scale) -> Box:
    """Return the voxels of the model's grid that can affect a block."""
    return block.grow(model.generator.halo).intersect(Box.of(scale.model_shape))


def predict(
    backend: Backend, read: Reader, block: Box, *, model: Model, scale: Scale, intensity: Intensity, tile: Shape
) -> Array:
    """Return a block's distance map as uint8, on the backend's device."""
    seen = seen_from(block, model, scale)
    image = read_resampled(backend, read, scale, seen)
    return draw(backend, image, seen, block, model=model, intensity=intensity, tile=tile)


def draw(
    backend: Backend,
    resampled: Array,
    seen: Box,
    block: Box,
    *,
    model: Model,
    intensity: Intensity,
    tile: Shape,
    mask: Array | None = None,
) -> Array:
    """As ``predict``, from the voxels of ``seen``, which it overwrites. Beyond them the model sees 0.

    Where there is a ``mask`` of the block, the map is 0 outside it.
    """
    # Workers run side by side, and a convolution's last bits may depend on its thread count.
    torch.set_num_threads(1)
    image = intensity.apply(from_dlpack(resampled))
    wanted = None if mask is None else from_dlpack(mask)
    generator = _generator_on(model, image.device)
    distance = image.new_zeros(block.shape, dtype=torch.uint8)
    for whole in block.snap(tile).split(tile):
        with_halo, kept = whole.grow(generator.halo), whole.intersect(block)
        known = with_halo.intersect(seen)
        if wanted is not None and not wanted[kept.within(block)].any():
            continue
        if (brightest := image[known.within(seen)].amax()) > 0:
            voxels = image.new_zeros(with_halo.shape)
            voxels[known.within(with_halo)] = image[known.within(seen)]
            levels = generator(voxels[None])[0].sigmoid_().mul_(255).round_()
            if brightest > SATURATED:
                levels[_glare(voxels, model.settings.diameter)[whole.within(with_halo)]] = 0
            if model.settings.ceiling <= 255:
                levels[levels >= model.settings.ceiling] = 0
            distance[kept.within(block)] = levels[kept.within(whole)]
    return backend.xp.from_dlpack(distance if wanted is None else distance.mul_(wanted))


def _glare(voxels: torch.Tensor, diameter: float) -> torch.Tensor:
    """Mark saturated areas that are too wide to be a nucleus, and the planes next to them.

    Nothing can be seen there, and the generator would draw cores on the flat ground.
    """

    def dilate(mask: torch.Tensor, reaches: Shape) -> torch.Tensor:
        for reach in torch.tensor(reaches).diag().tolist():
            mask = max_pool3d(mask, [2 * along + 1 for along in reach], 1, reach)
        return mask

    reach = round(0.8 * diameter)
    wide = 1 - dilate((voxels <= SATURATED).float()[None], (0, reach, reach))
    return dilate(wide, (2, reach, reach))[0] > 0


@functools.lru_cache(maxsize=2)
def _generator_on(model: Model, device: torch.device) -> Generator:
    if device.type == "cuda":
        # Left to choose by timing, cuDNN may pick another algorithm in each worker.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
    return model.generator.for_tiles().to(device)
