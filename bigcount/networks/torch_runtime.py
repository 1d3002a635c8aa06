"""Run a counter's generator. Counting reaches torch only through here, with NumPy or CuPy arrays in and out.

A layer gives ``(weights * input + offset) × factor``, rounded to a byte. No step before that rounding is inexact:

- Weights lie within ±64, so the 16-bit sums of two products, on CPUs without VNNI, cannot saturate.
- Offsets are integers, and factors have four significant bits, so float32 holds sums up to 2²⁰ in full.
- A weight times its factor has at most eleven significant bits, which a GPU's TF32 holds too.

So a voxel's bytes depend neither on the box that they are computed in, nor on the kernel. On x86 that is oneDNN's
integer convolution. Elsewhere the same numbers pass through a convolution of float32.
"""

from __future__ import annotations

import contextlib
import functools
import math
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import max_pool3d
from torch.utils.dlpack import from_dlpack

from bigcount.backend import Array, Backend
from bigcount.geometry import Box, Shape
from bigcount.networks.counting_gan import DistanceGenerator, load_generator, unfold
from bigcount.networks.model import (
    CELL,
    HEADS,
    INTEGER,
    INTEGER_PARTS,
    LARGEST_WEIGHT,
    OUTPUT_ZERO,
    SATURATED,
    Intensity,
    LayerShape,
    Model,
    in_cells,
    integer_layers,
)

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
        drawn = _network_on(model, voxels.device)(Held(voxels, held), box, shape, ["distance", *heads])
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
            logits = _network_on(model, voxels.device)(voxels[None])["distance"][0, ..., 0][part.within(tile)]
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


@functools.lru_cache(maxsize=4)
def _network_on(model: Model, device: torch.device) -> Callable[..., dict[str, Tensor]]:
    """Return a model's generator on a device: in integers if it votes, and otherwise in floats, for tiles."""
    network: IntegerGenerator | DistanceGenerator
    if model.config.votes:
        network = IntegerGenerator.of(model).to(device)
    else:
        generator = load_generator(model)
        assert isinstance(generator, DistanceGenerator)
        network = generator.for_tiles().to(device)
    if device.type == "cuda":
        # Left to choose by timing, cuDNN may pick another algorithm in each worker.
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.cuda.synchronize()  # other threads use the weights on other streams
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


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution without padding, from bytes of shape (z, y, x, channels) to bytes. Clipping at 0 is its ReLU."""

    weights: Tensor  #: int8, (outputs, inputs, k, k, k)
    factors: Tensor  #: float32, one for each output
    offsets: Tensor  #: int32, one for each output
    dilation: int = 1

    def __call__(self, cells: Tensor) -> Tensor:
        return self.in_integers(cells) if cells.is_cpu and has_integer_kernels() else self.in_floats(cells)

    def in_integers(self, cells: Tensor) -> Tensor:
        """Convolve with oneDNN's int8 kernels, which torch offers only as private operators."""
        result: Tensor = torch.ops.onednn.qconv_pointwise(
            cells[None].movedim(-1, 1), 1.0, 0, *self._packed, self._bias, *self._steps, 1.0, 0, torch.uint8,
            "none", [], "",
        )  # fmt: skip
        return result[0].movedim(0, -1)

    def in_floats(self, cells: Tensor) -> Tensor:
        """Convolve in float32, on any device, with the same bytes as the result."""
        result = functional.conv3d(cells[None].movedim(-1, 1).float(), self._kernel, self._bias, *self._steps)
        return result[0].movedim(0, -1).round_().clamp_(0, 255).to(torch.uint8)

    def to(self, device: torch.device) -> Layer:
        """Return a copy on a device."""
        layer = replace(self, **{name: getattr(self, name).to(device) for name in INTEGER_PARTS})
        _ = layer._kernel, layer._bias  # now, and not on the stream of whichever thread comes first
        return layer

    @property
    def _steps(self) -> tuple[list[int], list[int], list[int], int]:
        """The stride, padding, dilation and groups."""
        return [1] * 3, [0] * 3, [self.dilation] * 3, 1

    @functools.cached_property
    def _kernel(self) -> Tensor:
        return (self.weights * self.factors.view(-1, 1, 1, 1, 1)).contiguous(memory_format=torch.channels_last_3d)

    @functools.cached_property
    def _bias(self) -> Tensor:
        return self.offsets * self.factors

    @functools.cached_property
    def _packed(self) -> tuple[Tensor, Tensor, Tensor]:
        packed = torch.ops.onednn.qconv_prepack(self.weights, self.factors, 1.0, 0, *self._steps)
        return packed, self.factors, torch.zeros(len(self.weights), dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class Held:
    """The values of a box of some grid, which has zeros everywhere else."""

    values: Tensor  #: (z, y, x, ...)
    box: Box

    def cut(self, box: Box) -> Tensor:
        """Return the values of any box of the grid, padded with zeros."""
        if (known := box.intersect(self.box)) == box:
            return self.values[box.within(self.box)]
        values = self.values.new_zeros(box.shape + self.values.shape[3:])
        if known.size:
            values[known.within(box)] = self.values[known.within(self.box)]
        return values


@dataclass(frozen=True, eq=False)
class IntegerGenerator:
    """The layers and heads of a ``VotingGenerator``, in 8-bit integers."""

    shapes: list[LayerShape]
    layers: dict[str, Layer]  #: by number from 1, and the heads by name

    @classmethod
    def of(cls, model: Model) -> IntegerGenerator:
        """Return the integer layers of a model that votes."""
        layers = {}
        for name, (shape, _) in integer_layers(model.config.layers).items():
            weights, factors, offsets = (torch.tensor(model.tensors[f"{INTEGER}{name}.{p}"]) for p in INTEGER_PARTS)
            layers[name] = Layer(weights, factors, offsets, shape.dilation)
        return cls(model.config.layers, layers)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors for a weight file."""
        return {f"{name}.{part}": getattr(layer, part) for name, layer in self.layers.items() for part in INTEGER_PARTS}

    def to(self, device: torch.device) -> IntegerGenerator:
        """Return a copy on a device."""
        return replace(self, layers={name: layer.to(device) for name, layer in self.layers.items()})

    def __call__(self, image: Held, box: Box, shape: Shape, heads: Iterable[str]) -> dict[str, Tensor]:
        """Return some heads' bytes, still folded, for a ``box`` of whole cells in a volume of ``shape``.

        ``image`` holds the box and its halo. Each layer computes only the cells that later ones need.
        """
        cells, volume = in_cells(box), in_cells(Box.of(shape))
        results: list[Held] = []
        for number, layer in enumerate(self.shapes, 1):
            wanted = cells.grow(sum(later.reach for later in self.shapes[number:])).intersect(volume)
            if number == 1:
                source = fold_bytes(image.cut(wanted.scale(CELL).grow(CELL // 2)))
            else:
                source = torch.cat([results[each - 1].cut(wanted.grow(layer.reach)) for each in layer.sources], -1)
            results.append(Held(self.layers[str(number)](source), wanted))
        return {name: self.layers[name](results[-1].values) for name in heads}


def fold_bytes(image: Tensor) -> Tensor:
    """Fold (z, y, x) bytes into cells. A cell's rows move as 32-bit words, which is several times as fast."""
    z, y, x = (side // CELL for side in image.shape)
    rows = image.contiguous().view(torch.int32).view(z, CELL, y, CELL, x)
    return rows.permute(0, 2, 4, 1, 3).contiguous().view(z, y, x, -1).view(torch.uint8)


def unfold_bytes(cells: Tensor) -> Tensor:
    """Undo ``fold_bytes``."""
    z, y, x, _ = cells.shape
    rows = cells.contiguous().view(torch.int32).view(z, y, x, CELL, CELL)
    return rows.permute(0, 3, 1, 4, 2).contiguous().view(-1).view(torch.uint8).view(CELL * z, CELL * y, CELL * x)


@functools.cache
def has_integer_kernels() -> bool:
    """Tell whether oneDNN's int8 convolution is there, and gives the same bytes as float32.

    Off x86 it is missing or slow, and torch may change its private operators.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    cells = (torch.arange(6**3 * 16) * 7 % 256).to(torch.uint8).view(6, 6, 6, 16)
    try:
        for kernel, dilation in ((1, 1), (2, 1), (3, 1), (3, 2)):  # which take different code in oneDNN
            signs = (torch.arange(16 * 16 * kernel**3) // 5 % 3 - 1).view(16, 16, *[kernel] * 3)
            factors, offsets = torch.full((16,), 15 / 2**13), torch.arange(16, dtype=torch.int32) * 4999
            layer = Layer((signs * LARGEST_WEIGHT).to(torch.int8), factors, offsets, dilation)
            if not layer.in_integers(cells).equal(layer.in_floats(cells)):
                return False
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True
