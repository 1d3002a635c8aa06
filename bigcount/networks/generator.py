"""The counting generators: an image in, the logits of its distance map out."""

from __future__ import annotations

import copy
import itertools
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval


class Generator(nn.Module):
    """Maps (n, z, y, x) to the same shape or, once ``for_tiles``, to that shape less the halo."""

    #: The sides of an output are multiples of this.
    stride = 4

    def __init__(self, *, halo: int, bytes_per_voxel: int) -> None:
        super().__init__()
        self.halo = halo
        self.bytes_per_voxel = bytes_per_voxel  #: the most memory that a tile takes, for each voxel with its halo
        self.padded = True

    def for_tiles(self) -> Self:
        """Return a copy for inference, with batch normalisation folded in and no padding.

        Each layer then computes only what the next one needs, which saves about half of the halo's cost,
        and no output voxel can depend on anything outside its tile.
        """
        network = copy.deepcopy(self).eval()
        network.padded = False
        for unit in list(network.modules()):
            if isinstance(unit, nn.Sequential) and isinstance(convolution := unit[0], nn.Conv3d):
                assert isinstance(unit[1], nn.BatchNorm3d)
                convolution.padding = (0, 0, 0)
                unit[0], unit[1] = fuse_conv_bn_eval(convolution, unit[1]), nn.Identity()
        return channels_last(network.requires_grad_(False))


class FoldedGenerator(Generator):
    """A two-level U-Net in which nothing runs at full resolution.

    ::

        1/1  image                                                logits
        1/2    fold, 2³, 3³ ───────────── skip ────────────(+) 3³, 1³, unfold
        1/4              2³ stride 2, 3³ × depth, 1³, unfold ┘

    Folding moves each 2³ cell of voxels into channels. Convolutions with one channel are slow on a CPU,
    and so are transposed ones; this way there are none.

    Parameters
    ----------
    fine, coarse
        Channels at half and at quarter resolution.
    depth
        Number of 3³ convolutions at quarter resolution.
    """

    def __init__(self, *, fine: int, coarse: int, depth: int) -> None:
        super().__init__(halo=5 + 4 * depth, bytes_per_voxel=12 + 2 * fine + coarse // 8)
        self.encode = nn.Sequential(_unit(8, fine, 2), _unit(fine, fine, 3))
        self.middle = nn.Sequential(_unit(fine, coarse, 2, stride=2), *(_unit(coarse, coarse, 3) for _ in range(depth)))
        self.up = nn.Linear(coarse, 8 * fine)
        self.decode = _unit(fine, fine, 3)
        self.head = _head(fine, 8)

    def forward(self, image: Tensor) -> Tensor:
        if self.padded:
            image = functional.pad(image, [1] * 6)
        skip = self.encode(fold(image[..., None]).movedim(-1, 1))
        coarse = self.up(self.middle(skip).movedim(1, -1))
        trim = (skip.shape[-1] - 2 * coarse.shape[-2]) // 2
        skip = skip.movedim(1, -1)[:, *[slice(trim, -trim or None)] * 3]
        fine = self.decode(unfold(coarse).add_(skip).movedim(-1, 1))
        return unfold(self.head(fine.movedim(1, -1)))[..., 0]


class PlainGenerator(Generator):
    """The paper's (figure 2a): ``depth`` 3³ convolutions of ``width`` channels at full resolution, then a head."""

    def __init__(self, *, width: int, depth: int) -> None:
        super().__init__(halo=depth, bytes_per_voxel=16 + 12 * max(width, 16))
        self.layers = nn.Sequential(*(_unit(width if level else 1, width, 3) for level in range(depth)))
        self.head = _head(width, 1)

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(image[:, None]).movedim(1, -1))
        return logits[..., 0]


Network = TypeVar("Network", bound=nn.Module)


def channels_last(network: Network) -> Network:
    return network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload, no-any-return]


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv3d(inputs, outputs, kernel, stride, padding=(kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


def _head(inputs: int, outputs: int) -> nn.Linear:
    head = nn.Linear(inputs, outputs)
    nn.init.constant_(head.bias, -2.5)  # most voxels are background
    return head


def fold(image: Tensor) -> Tensor:
    """(n, 2z, 2y, 2x, c) to (n, z, y, x, 8c)."""
    # Several times quicker than one permutation, whose inner loop would be two voxels long.
    return torch.cat([image[:, z::2, y::2, x::2] for z, y, x in itertools.product((0, 1), repeat=3)], dim=-1)


def unfold(cells: Tensor) -> Tensor:
    """(n, z, y, x, 8c) to (n, 2z, 2y, 2x, c)."""
    n, z, y, x, _ = cells.shape
    return cells.reshape(n, z, y, x, 2, 2, -1).permute(0, 1, 4, 2, 5, 3, 6).reshape(n, 2 * z, 2 * y, 2 * x, -1)
