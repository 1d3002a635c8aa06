"""The folded generator in 8-bit integers, which is how counting runs it.

A layer gives ``(weights * input + offset) × factor``, rounded to a byte. No step before that rounding is inexact:

- Weights lie within ±64, so the 16-bit sums of two products, on CPUs without VNNI, cannot saturate.
- Offsets are integers, and factors have four significant bits, so float32 holds sums up to 2²⁰ in full.
- A weight times its factor has at most eleven significant bits, which a GPU's TF32 holds too.

So a voxel's logit depends neither on the shape that it is computed in, nor on the kernel. On x86 that is oneDNN's
integer convolution, and the layers pass uint8. Elsewhere they pass the same numbers as float32.
"""

from __future__ import annotations

import collections
import functools
import itertools
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bigcount.networks import generator

LARGEST_WEIGHT = 64
INPUT_STEP = 2.8 / 255  #: the intensity scale ends at 2.8
SKIP_FACTOR = 0.5  #: by which the skip's bytes are multiplied as they are added


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution without padding, on cells of shape (z, y, x, channels). Its clipping at 0 is the ReLU."""

    weights: Tensor  #: int8, (outputs, inputs, k, k, k)
    factors: Tensor  #: float32, one an output
    offsets: Tensor  #: int32, likewise

    def __call__(self, cells: Tensor) -> Tensor:
        return _rounded(self.unrounded(cells)) if cells.is_floating_point() else self._on_bytes(cells, torch.uint8)

    def unrounded(self, cells: Tensor) -> Tensor:
        if not cells.is_floating_point():
            return self._on_bytes(cells, torch.float32)
        return convolve(cells, self._kernel, self._bias)

    def add_to(self, skip: Tensor, cells: Tensor) -> Tensor:
        """Add a 1³ layer's result to ``skip``, which it may overwrite, and only then round."""
        if cells.is_floating_point():
            return _rounded(self.unrounded(cells).add_(skip, alpha=SKIP_FACTOR))
        # torch offers the sum only in two dimensions.
        source, target = (each.flatten(0, 1)[None].movedim(-1, 1) for each in (cells, skip))
        total: Tensor = torch.ops.onednn.qconv2d_pointwise.binary(
            source, 1.0, 0, *self._packed_flat, target, self._bias, *_steps(2), 1.0, 0, None,
            SKIP_FACTOR, 0, "sum", None, None, [], None,
        )  # fmt: skip
        return total[0].movedim(0, -1).reshape(skip.shape)

    def slide(self, slabs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Convolve what arrives in runs of planes, keeping only those that the next run needs."""
        reach, held = self.weights.shape[2] - 1, None
        for slab in slabs:
            held = slab if held is None else torch.cat([held[max(len(held) - reach, 0) :], slab])
            if len(held) > reach:
                yield self(held)

    def _on_bytes(self, cells: Tensor, dtype: torch.dtype) -> Tensor:
        result: Tensor = torch.ops.onednn.qconv_pointwise(
            cells[None].movedim(-1, 1), 1.0, 0, *self._packed, self._bias, *_steps(3), 1.0, 0, dtype, "none", [], ""
        )
        return result[0].movedim(0, -1)

    @functools.cached_property
    def _kernel(self) -> Tensor:
        return (self.weights * self.factors.view(-1, 1, 1, 1, 1)).contiguous(memory_format=torch.channels_last_3d)

    @functools.cached_property
    def _bias(self) -> Tensor:
        return self.offsets * self.factors

    @functools.cached_property
    def _packed(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._pack(self.weights)

    @functools.cached_property
    def _packed_flat(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._pack(self.weights[:, :, 0])

    def _pack(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        packed = torch.ops.onednn.qconv_prepack(weights, self.factors, 1.0, 0, *_steps(weights.ndim - 2))
        return packed, self.factors, torch.zeros(len(weights), dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class IntegerGenerator:
    """The layers of a ``FoldedGenerator``. Its strided one is a 1³ layer on the folded skip, and its head is two."""

    layers: Sequence[Layer]

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], *, fine: int, coarse: int, depth: int) -> IntegerGenerator:
        """Raise a KeyError or a ValueError unless they are those of a generator of this size."""
        sizes = [(fine, 8, 2), (fine, fine, 3), (coarse, 8 * fine, 1), *[(coarse, coarse, 3)] * depth]
        sizes += [(8 * fine, coarse, 1), (fine, fine, 3), (8, fine, 1), (8, fine, 1)]
        layers = []
        for index, (outputs, inputs, side) in enumerate(sizes):
            parts = [tensors[f"{index}.{field.name}"] for field in fields(Layer)]
            shapes = [(outputs, inputs, side, side, side), (outputs,), (outputs,)]
            kinds = list(zip(shapes, (torch.int8, torch.float32, torch.int32), strict=True))
            if [(part.shape, part.dtype) for part in parts] != kinds or abs(
                parts[0].numpy() / LARGEST_WEIGHT
            ).max() > 1:
                raise ValueError(f"integer layer {index} does not fit")
            layers.append(Layer(*parts))
        return cls(layers)

    def to_tensors(self) -> dict[str, Tensor]:
        return {f"{i}.{f.name}": getattr(layer, f.name) for i, layer in enumerate(self.layers) for f in fields(Layer)}

    def to(self, device: torch.device) -> IntegerGenerator:
        layers = [Layer(*(getattr(layer, f.name).to(device) for f in fields(Layer))) for layer in self.layers]
        for layer in layers:  # now, and not on the stream of whichever thread comes first
            _ = layer._kernel, layer._bias
        return IntegerGenerator(layers)

    def __call__(self, slabs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Take the bytes of an image with its halo, in even runs of planes, and yield runs of folded logits.

        Each plane is computed once, and no layer holds more than a run, so small runs stay in the cache.
        """
        stem, encode, down, *middle, up, decode, head, residue = self.layers
        trim, skips = len(middle), collections.deque[Tensor]()

        def descend() -> Iterator[Tensor]:
            seen = 0
            for fine in _in_pairs(encode.slide(stem.slide(fold(as_cells(slab[..., None])) for slab in slabs))):
                skip = fold(fine)
                skips.extend(skip[max(trim - seen, 0) :, trim:-trim, trim:-trim])
                seen += len(skip)
                yield down(skip)

        coarse = descend()
        for layer in middle:
            coarse = layer.slide(coarse)
        joined = (unfold(up.add_to(torch.stack([skips.popleft() for _ in cells]), cells)) for cells in coarse)
        return (head.unrounded(cells).add_(residue.unrounded(cells)) for cells in decode.slide(joined))


def to_bytes(levels: Tensor) -> Tensor:
    """Round floats, which it overwrites, to uint8."""
    _rounded(levels)
    # torch takes three times as long over this.
    return torch.from_numpy(levels.numpy().astype(np.uint8)) if levels.is_cpu else levels.to(torch.uint8)


def as_cells(values: Tensor) -> Tensor:
    """Return bytes in the type that the layers take on their device."""
    return values if values.is_cpu and has_integer_kernels() else values.float()


@functools.cache
def has_integer_kernels() -> bool:
    """Off x86, oneDNN is missing or slow. And torch may change these operators, so they are tried first."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weights = (torch.arange(128) % 3 - 1).sort().values.view(16, 8, 1, 1, 1) * LARGEST_WEIGHT
    layer = Layer(weights.to(torch.int8), torch.full((16,), 15 / 2**13), torch.arange(16, dtype=torch.int32) * 99)
    cells = torch.arange(256).to(torch.uint8).view(2, 4, 4, 8)
    # Wider layers take other kernels.
    signs = (torch.arange(16 * 8 * 27) // 5 % 3 - 1).view(16, 8, 3, 3, 3)
    wide = Layer((signs * LARGEST_WEIGHT).to(torch.int8), layer.factors, layer.offsets)
    try:
        on_bytes, on_floats = (
            torch.cat(
                [
                    *(layer(each), layer.unrounded(each), layer.add_to(each.repeat(1, 1, 1, 2), each)),
                    wide.unrounded(each.repeat(2, 2, 2, 1)[:, :6, :6]),
                ]
            )
            for each in (cells, cells.float())
        )
    except (AttributeError, RuntimeError, TypeError):
        return False
    return on_bytes.equal(on_floats)


def convolve(cells: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return functional.conv3d(cells[None].movedim(-1, 1), kernel, bias)[0].movedim(0, -1)


def fold(cells: Tensor) -> Tensor:
    """(2z, 2y, 2x, c) to (z, y, x, 8c)."""
    if not (cells.is_cpu and cells.dtype == torch.uint8):
        return generator.fold(cells[None])[0]
    pairs = _as_items(cells.flatten(2), 2 * cells.shape[-1])
    parts = [pairs[z::2, y::2] for z, y in itertools.product((0, 1), repeat=2)]
    return torch.from_numpy(np.stack(parts, axis=-1).view(np.uint8))


def unfold(cells: Tensor) -> Tensor:
    """(z, y, x, 8c) to (2z, 2y, 2x, c)."""
    if not (cells.is_cpu and cells.dtype == torch.uint8):
        return generator.unfold(cells[None])[0]
    z, y, x, channels = cells.shape
    pairs = _as_items(cells, channels // 4).reshape(z, y, x, 2, 2).transpose(0, 3, 1, 4, 2)
    return torch.from_numpy(pairs.copy().view(np.uint8)).view(2 * z, 2 * y, 2 * x, -1)


def _as_items(cells: Tensor, size: int) -> Any:
    """Two cells that are neighbours in x stay so. NumPy moves them as one item, several times as fast as torch."""
    return (cells if cells.stride(-1) == 1 else cells.contiguous()).numpy().view(f"V{size}")


def _rounded(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255)


def _steps(axes: int) -> tuple[list[int], list[int], list[int], int]:
    """Return the stride, padding, dilation and groups of every layer."""
    return [1] * axes, [0] * axes, [1] * axes, 1


def _in_pairs(slabs: Iterable[Tensor]) -> Iterator[Tensor]:
    held = None
    for slab in slabs:
        held = slab if held is None or not len(held) % 2 else torch.cat([held[-1:], slab])
        if len(held) > 1:
            yield held[: len(held) // 2 * 2]
