"""The networks of the counting GAN (Han et al., figure 2): three kinds of generator, and the discriminator.

The shipped generator votes. The other two draw a distance map and no more: the paper's, and the U-Net in weight files
of format 1. Those see the image on one intensity scale, and count in floats.
"""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bigcount.networks.model import (
    CELL,
    HEADS,
    INPUT_UNIT,
    INPUT_ZERO,
    INTEGER,
    LayerShape,
    Model,
    ModelConfig,
    input_widths,
    write_tensors,
)

Maps = dict[str, Tensor]  #: for each head, (n, z, y, x, channels) on that head's grid
Network = TypeVar("Network", bound=nn.Module)


class VotingGenerator(nn.Module):
    """The shipped generator: (n, z, y, x) bytes from ``counting.lighting`` to ``Maps``. Sides are whole cells."""

    def __init__(self, layers: list[LayerShape]) -> None:
        super().__init__()
        self.shapes = layers
        self.layers = nn.ModuleList(
            _convolution(inputs, layer.width, layer.kernel, dilation=layer.dilation)
            for inputs, layer in zip(input_widths(layers), layers, strict=True)
        )
        self.heads = nn.ModuleDict({name: _linear(layers[-1].width, h.width, h.start) for name, h in HEADS.items()})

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


class DistanceGenerator(nn.Module):
    """A generator from (n, z, y, x) floats to the logits of a distance map, and no other head."""

    padded = True

    def for_tiles(self) -> Self:
        """Return a copy for inference, with batch normalisation folded in, whose output lacks the input's halo.

        Without padding, each layer computes only what the next one needs, and no output voxel can depend on anything
        outside its tile.
        """
        network = copy.deepcopy(self).eval()
        network.padded = False
        for part in list(network.modules()):
            if isinstance(part, nn.Sequential) and isinstance(convolution := part[0], nn.Conv3d):
                assert isinstance(part[1], nn.BatchNorm3d)
                convolution.padding = (0, 0, 0)
                part[0], part[1] = fuse_conv_bn_eval(convolution, part[1]), nn.Identity()
        return channels_last(network.requires_grad_(False))


class FoldedGenerator(DistanceGenerator):
    """A two-level U-Net, with ``fine`` channels at half resolution and ``depth`` layers of ``coarse`` at a quarter.

    ::

        1/1  image                                                logits
        1/2    fold, 2³, 3³ ───────────── skip ────────────(+) 3³, 1³, unfold
        1/4              2³ stride 2, 3³ × depth, 1³, unfold ┘
    """

    def __init__(self, *, fine: int, coarse: int, depth: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(_convolution(8, fine, 2), _convolution(fine, fine, 3))
        self.middle = nn.Sequential(
            _convolution(fine, coarse, 2, stride=2), *(_convolution(coarse, coarse, 3) for _ in range(depth))
        )
        self.up = nn.Linear(coarse, 8 * fine)
        self.decode = _convolution(fine, fine, 3)
        self.head = _linear(fine, 8, HEADS["distance"].start)

    def forward(self, image: Tensor) -> Maps:
        if self.padded:
            image = functional.pad(image, [1] * 6)
        skip = self.encode(fold(image[..., None], 2).movedim(-1, 1))
        coarse = self.up(self.middle(skip).movedim(1, -1))
        trim = (skip.shape[-1] - 2 * coarse.shape[-2]) // 2
        skip = skip.movedim(1, -1)[:, *[slice(trim, -trim or None)] * 3]
        fine = self.decode(unfold(coarse, 2).add_(skip).movedim(-1, 1))
        return {"distance": unfold(self.head(fine.movedim(1, -1)), 2)}


class PlainGenerator(DistanceGenerator):
    """The paper's generator (figure 2a): ``depth`` 3³ convolutions of ``width`` channels, then a head."""

    def __init__(self, *, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(_convolution(width if level else 1, width, 3) for level in range(depth)))
        self.head = _linear(width, 1, HEADS["distance"].start)

    def forward(self, image: Tensor) -> Maps:
        return {"distance": self.head(self.layers(image[:, None]).movedim(1, -1))}


class Discriminator(nn.Module):
    """Strided convolutions that double the features, then two dense layers (Han et al., figure 2b).

    It judges cubes of ``side`` voxels, a multiple of 8.
    """

    def __init__(self, side: int, *, width: int = 8) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += [nn.Conv3d(inputs, outputs, 3, 2, 1), nn.BatchNorm3d(outputs), nn.LeakyReLU(0.2)]
        features = 4 * width * (side // 8) ** 3
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))

    def forward(self, distance: Tensor) -> Tensor:
        """Map (n, side, side, side) to n logits of being true."""
        logits: Tensor = self.layers(distance[:, None])
        return logits[:, 0]


Generator = VotingGenerator | DistanceGenerator


def build_generator(config: ModelConfig) -> Generator:
    """Return an untrained generator."""
    if config.votes:
        return VotingGenerator(config.layers)
    if config.network == "plain":
        return PlainGenerator(width=config.fine, depth=config.depth)
    return FoldedGenerator(fine=config.fine, coarse=config.coarse, depth=config.depth)


def load_generator(model: Model) -> Generator:
    """Return a model's generator in floats, ready to evaluate."""
    with torch.random.fork_rng(devices=[]):  # its first weights are random, and the caller's sequence must not move
        generator = build_generator(model.config).eval()
    generator.load_state_dict({k: torch.tensor(v) for k, v in model.tensors.items() if not k.startswith(INTEGER)})
    return generator


def save_model(
    path: Path, generator: Generator, config: ModelConfig, recipe: dict[str, Any], integers: Mapping[str, Tensor] = {}
) -> None:
    """Write a weight file, with the tensors of the ``integers`` that were fitted to a generator that votes."""
    tensors = generator.state_dict() | {INTEGER + name: tensor for name, tensor in integers.items()}
    write_tensors(path, "model", tensors, {"settings": asdict(config), "recipe": recipe})


def channels_last(network: Network) -> Network:
    """Store the kernels of a network with their channels last, which makes 3D convolutions faster."""
    return network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload, no-any-return]


def fold(image: Tensor, side: int) -> Tensor:
    """Move each cube of ``side`` voxels into channels: (n, z, y, x, c) to (n, z/side, y/side, x/side, side³ c)."""
    n, z, y, x, _ = image.shape
    cubes = image.reshape(n, z // side, side, y // side, side, x // side, -1)
    return cubes.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)


def unfold(cells: Tensor, side: int) -> Tensor:
    """Undo ``fold``: (n, z, y, x, side³ c) to (n, side z, side y, side x, c)."""
    n, z, y, x, _ = cells.shape
    cubes = cells.reshape(n, z, y, x, side, side, -1).permute(0, 1, 4, 2, 5, 3, 6)
    return cubes.reshape(n, side * z, side * y, side * x, -1)


def _convolution(inputs: int, outputs: int, kernel: int, *, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Return a convolution with batch normalisation and a ReLU."""
    convolution = nn.Conv3d(inputs, outputs, kernel, stride, dilation * ((kernel - 1) // 2), dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


def _linear(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.constant_(layer.bias, bias)
    return layer
