"""Run a counter's generator. Counting reaches torch only through here, with NumPy or CuPy arrays in and out."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool3d
from torch.utils.dlpack import from_dlpack

from bigcount.backend import Array, Backend
from bigcount.geometry import Box, Shape
from bigcount.networks.counting_gan import DistanceGenerator, load_generator, unfold
from bigcount.networks.integer import Held, IntegerGenerator, unfold_bytes
from bigcount.networks.layers import HEADS, OUTPUT_ZERO
from bigcount.networks.model import SATURATED, Intensity, Model

_SPAN = round(4 / HEADS["votes"].step)  # between a vote's two neighbours, in the votes' units
_SLACK = round(0.3 * _SPAN)  # how far their centres may differ within one nucleus
_STEEPNESS = 3  # bytes of the distance map for each unit beyond that
_LONG = OUTPUT_ZERO + round(math.log(1.6) / HEADS["sizes"].step)  # the extent of a spindle: 1.6 diameters or more
_LIFT = round(0.3 / HEADS["distance"].step)


def run_integers(
    backend: Backend, model: Model, image: Array, held: Box, box: Box, shape: Shape, heads: Iterable[str]
) -> dict[str, Array]:
    """Run a generator that votes on a ``box`` of whole cells in a volume of ``shape``.

    ``image`` has the input bytes of ``held``, which takes in the box and its halo. Returns the distance map's (z, y, x)
    bytes, and the other ``heads`` as (z, y, x, channels) bytes on the box's cells.
    """
    with _running_on(backend):
        voxels = from_dlpack(image)
        drawn = _integers_on(model, voxels.device)(Held(voxels, held), box, shape, ["distance", *heads])
        drawn["distance"] = parted_distance(drawn["distance"], drawn["votes"], drawn["sizes"])
        return {name: backend.xp.from_dlpack(values) for name, values in drawn.items()}


def run_floats(
    backend: Backend, model: Model, image: Array, intensity: Intensity, *, held: Box, block: Box, tiles: list[Box]
) -> Array:
    """Return a block's (z, y, x) bytes from a generator that draws only distances, with 0 outside the ``tiles``.

    ``image`` has the float32 voxels of ``held``, and is overwritten. A float's last bits depend on the shape that it is
    computed in, so tiles are whole, even beyond the volume.
    """
    result = backend.xp.zeros(block.shape, np.uint8)
    with _running_on(backend):
        scaled, distance = Held(intensity.apply(from_dlpack(image)), held), from_dlpack(result)
        for tile in tiles:
            with_halo, part = tile.grow(model.config.halo), tile.intersect(block)
            voxels = scaled.cut(with_halo).contiguous()
            logits = _floats_on(model, voxels.device)(voxels[None])["distance"][0, *part.within(tile), 0]
            levels = logits.div_(HEADS["distance"].step).add_(OUTPUT_ZERO).round_().clamp_(0, 255)
            if (too_bright := voxels > SATURATED).any():
                levels.masked_fill_(_glare(too_bright, model.config.diameter)[part.within(with_halo)], 0)
            distance[part.within(block)] = levels
    return result


def gpu_count() -> int:
    """Return how many GPUs torch sees."""
    # Unlike is_available(), this asks NVML and leaves CUDA untouched, as dask-cuda requires.
    return torch.cuda.device_count()


def parted_distance(distance: Tensor, votes: Tensor, sizes: Tensor) -> Tensor:
    """Return the distance map's (z, y, x) bytes from three folded heads, lowered between touching nuclei.

    All voxels of a nucleus vote for one centre. Between two nuclei the centre jumps, even where the map has no valley.
    Along a spindle both the votes and the map are unsure, so there the map is raised a little instead. A cell's result
    depends on its neighbours.
    """
    z, y, x, _ = sizes.shape
    is_long = (sizes.amax(-1, keepdim=True) >= _LONG).to(torch.uint8)
    drift = torch.zeros((2 * z, 2 * y, 2 * x), dtype=torch.int16, device=votes.device)
    for axis, folded in enumerate(votes.reshape(1, z, y, x, -1, 3).unbind(-1)):
        ways, inner = unfold(folded, 2)[0, ..., 0].short().movedim(axis, 0), drift.movedim(axis, 0)[1:-1]
        torch.maximum(inner, ways[2:] - ways[:-2] + (_SPAN - _SLACK), out=inner)
    drift.view(z, 2, y, 2, -1).mul_((_STEEPNESS * (1 - is_long)).repeat_interleave(2, 2).view(z, 1, y, 1, -1))
    # Times 257, both bytes of a 16-bit value hold the drop, which repeats it along x.
    drop = drift.clamp_(max=127).mul_(257).view(torch.uint8)[:, None, :, None]
    voxels = unfold_bytes(distance.clamp(max=255 - _LIFT).add_(_LIFT * is_long))
    voxels.view(2 * z, 2, 2 * y, 2, -1).clamp_(min=drop).sub_(drop)
    return voxels


@contextlib.contextmanager
def _running_on(backend: Backend) -> Iterator[None]:
    """Put torch on one thread, and on the stream that CuPy is using."""
    torch.set_num_threads(1)  # workers run side by side, and a float's last bits depend on the number of threads
    try:
        with torch.cuda.stream(torch.cuda.ExternalStream(at)) if (at := backend.stream()) else contextlib.nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        raise MemoryError from error


@functools.lru_cache(maxsize=2)
def _integers_on(model: Model, device: torch.device) -> IntegerGenerator:
    network = IntegerGenerator.of(model).to(device)
    _make_deterministic(device)
    return network


@functools.lru_cache(maxsize=2)
def _floats_on(model: Model, device: torch.device) -> DistanceGenerator:
    generator = load_generator(model)
    assert isinstance(generator, DistanceGenerator)
    network = generator.for_tiles().to(device)
    _make_deterministic(device)
    return network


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


def _make_deterministic(device: torch.device) -> None:
    if device.type == "cuda":
        # Left to choose by timing, cuDNN may pick another algorithm in each worker.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.cuda.synchronize()  # other threads use the weights on other streams
