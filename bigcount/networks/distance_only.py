"""Generators that draw a distance map and no more: the paper's, and the U-Net in weight files of format 1.

They see the image on one intensity scale, and count in floats.
"""

from __future__ import annotations

import copy
from typing import Self

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bigcount.networks.generator import HEADS, Maps, channels_last, fold, linear, unfold, unit


class DistanceGenerator(nn.Module):
    """Maps (n, z, y, x) to the logits of a distance map of that shape or, once ``for_tiles``, less the halo."""

    def __init__(self, *, halo: int, bytes_per_voxel: int) -> None:
        super().__init__()
        self.halo = halo
        self.bytes_per_voxel = bytes_per_voxel  #: the most memory that a tile takes, for each voxel with its halo
        self.padded = True

    def for_tiles(self) -> Self:
        """Return a copy for inference, with batch normalisation folded in and no padding.

        Each layer then computes only what the next one needs, and no output voxel can depend on anything outside
        its tile.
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
        super().__init__(halo=5 + 4 * depth, bytes_per_voxel=12 + 2 * fine + coarse // 8)
        self.encode = nn.Sequential(unit(8, fine, 2), unit(fine, fine, 3))
        self.middle = nn.Sequential(unit(fine, coarse, 2, stride=2), *(unit(coarse, coarse, 3) for _ in range(depth)))
        self.up = nn.Linear(coarse, 8 * fine)
        self.decode = unit(fine, fine, 3)
        self.head = linear(fine, 8, HEADS["distance"].start)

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
    """The paper's (figure 2a): ``depth`` 3³ convolutions of ``width`` channels at full resolution, then a head."""

    def __init__(self, *, width: int, depth: int) -> None:
        super().__init__(halo=depth, bytes_per_voxel=16 + 12 * max(width, 16))
        self.layers = nn.Sequential(*(unit(width if level else 1, width, 3) for level in range(depth)))
        self.head = linear(width, 1, HEADS["distance"].start)

    def forward(self, image: Tensor) -> Maps:
        return {"distance": self.head(self.layers(image[:, None]).movedim(1, -1))}
