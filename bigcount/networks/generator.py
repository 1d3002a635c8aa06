"""The counting generator: an image in; its distance map, its nuclei's outlines, centres and sizes out.

Nothing runs at full resolution. Each cell of 4³ voxels is folded into channels, and the heads unfold theirs again.
``layers_of`` and ``HEADS`` state the network once, for training, for rounding and for counting.
"""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

CELL = 4  #: voxels along each side of a cell
#: The image's byte that the first layer takes for 0, and the bytes in its unit.
INPUT_ZERO = INPUT_UNIT = 64
Maps = dict[str, Tensor]  #: for each head, (n, z, y, x, channels) on that head's grid


class LayerShape(NamedTuple):
    """A convolution on cells, followed by a ReLU. Beyond the volume's faces it sees zeros."""

    sources: tuple[int, ...]  #: whose channels it takes: 0 is the folded image, and 1 the first layer
    width: int
    kernel: int
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The cells that it looks beyond its own, to each side."""
        return self.dilation * ((self.kernel - 1) // 2)


class Head(NamedTuple):
    """A linear map from the last layer. Counting gets it as bytes, with 0 at ``OUTPUT_ZERO``."""

    samples: int  #: along each side of a cell
    channels: int
    step: float  #: what one unit of its bytes stands for
    gain: float = 1  #: by which its values are multiplied, so that all heads learn with weights of one size
    start: float = 0  #: its value before training

    @property
    def width(self) -> int:
        return self.samples**3 * self.channels


OUTPUT_ZERO = 128
HEADS = {
    "distance": Head(4, 1, 1 / 32, start=-3),  # the logit of the distance map
    "inside": Head(4, 1, 1 / 16, start=-1.5),  # the logit of lying in a nucleus, as large as it looks
    "votes": Head(2, 3, 1 / 8, gain=4),  # the way to that nucleus's centre, in voxels
    "sizes": Head(1, 3, 1 / 64),  # the logarithm of its extents, over the model's diameter
}


def layers_of(width: int, last_width: int) -> list[LayerShape]:
    """List the layers. The first sees each cell with half a cell around it."""
    quarter = max(width // 4, 1)
    return [
        LayerShape((0,), 5 * quarter, 2),
        LayerShape((1,), 4 * quarter, 3),
        LayerShape((2,), 3 * quarter, 3),
        LayerShape((3,), 3 * quarter, 3, dilation=2),
        LayerShape((4,), 3 * quarter, 3),
        LayerShape((1, 2, 3, 5), last_width, 1),
    ]


def input_widths(layers: list[LayerShape]) -> list[int]:
    """Return the channels that each layer takes."""
    widths = [CELL**3, *(layer.width for layer in layers)]
    return [sum(widths[source] for source in layer.sources) for layer in layers]


class VotingGenerator(nn.Module):
    """Maps (n, z, y, x) bytes from ``counting.lighting`` to ``Maps``. Sides are whole cells."""

    def __init__(self, layers: list[LayerShape]) -> None:
        super().__init__()
        self.shapes = layers
        #: The voxels around a cell that can affect it.
        self.halo = CELL // 2 + CELL * sum(layer.reach for layer in layers)
        self.layers = nn.ModuleList(
            unit(inputs, layer.width, layer.kernel, dilation=layer.dilation)
            for inputs, layer in zip(input_widths(layers), layers, strict=True)
        )
        self.heads = nn.ModuleDict({name: linear(layers[-1].width, h.width, h.start) for name, h in HEADS.items()})

    def forward(self, image: Tensor) -> Maps:
        last = self.activations(image)[-1].movedim(1, -1)
        return {name: unfold(head.gain * self.heads[name](last), head.samples) for name, head in HEADS.items()}

    def activations(self, image: Tensor) -> list[Tensor]:
        """Return the folded image and each layer's result, as (n, channels, z, y, x)."""
        cells = fold(functional.pad(image, [CELL // 2] * 6)[..., None], CELL)
        results = [((cells.float() - INPUT_ZERO) / INPUT_UNIT).movedim(-1, 1)]
        for shape, layer in zip(self.shapes, self.layers, strict=True):
            sources = [results[source] for source in shape.sources]
            results.append(layer(torch.cat(sources, 1) if len(sources) > 1 else sources[0]))
        return results


Network = TypeVar("Network", bound=nn.Module)


def channels_last(network: Network) -> Network:
    return network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload, no-any-return]


def unit(inputs: int, outputs: int, kernel: int, *, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Return a convolution with batch normalisation and a ReLU."""
    convolution = nn.Conv3d(inputs, outputs, kernel, stride, dilation * ((kernel - 1) // 2), dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


def linear(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.constant_(layer.bias, bias)
    return layer


def fold(image: Tensor, side: int) -> Tensor:
    """Move each cube of ``side`` voxels into channels: (n, z, y, x, c) to (n, z/side, y/side, x/side, side³ c)."""
    n, z, y, x, _ = image.shape
    cubes = image.reshape(n, z // side, side, y // side, side, x // side, -1)
    return cubes.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)


def unfold(cells: Tensor, side: int) -> Tensor:
    """Undo ``fold``."""
    n, z, y, x, _ = cells.shape
    cubes = cells.reshape(n, z, y, x, side, side, -1).permute(0, 1, 4, 2, 5, 3, 6)
    return cubes.reshape(n, side * z, side * y, side * x, -1)
