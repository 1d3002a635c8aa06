"""The five 2D networks of SpCycleGAN (Fu et al. 2018; Han et al., section 2.1).

They take slices, (n, channels, y, x). In training, instance normalisation treats a call's slices as one instance,
because they come from one volume. Afterwards it uses the mean statistics of training. Normalised one by one,
slices would differ in contrast and join in stripes.
"""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Size:
    """The size of a SpCycleGAN's networks and of their batches."""

    width: int  #: channels in the first layer of every network
    blocks: int  #: residual blocks in a generator
    strides: int  #: halvings in a discriminator
    crop: int  #: the side of a training slice, where the volume has room
    slices: int  #: in a step

    def __post_init__(self) -> None:
        if not (1 <= self.width <= 256 and 0 <= self.blocks <= 32):
            raise ValueError("size out of range")


SIZES = {
    "small": Size(width=12, blocks=3, strides=2, crop=40, slices=4),
    "published": Size(width=64, blocks=9, strides=3, crop=128, slices=4),
}


class ResNet(nn.Module):
    """A generator: two halvings, residual blocks, and two doublings."""

    def __init__(self, inputs: int, outputs: int, size: Size) -> None:
        super().__init__()
        width = size.width
        self.layers = nn.Sequential(
            *_normalised(_mirrored(inputs, width, 7)),
            *_normalised(nn.Conv2d(width, 2 * width, 3, 2, 1)),
            *_normalised(nn.Conv2d(2 * width, 4 * width, 3, 2, 1)),
            *(_Residual(4 * width) for _ in range(size.blocks)),
            # A kernel that is a multiple of the stride leaves no checkerboard.
            *_normalised(nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1)),
            *_normalised(nn.ConvTranspose2d(2 * width, width, 4, 2, 1)),
            _mirrored(width, outputs, 7),
        )

    def forward(self, slices: Tensor) -> Tensor:
        *_, y, x = slices.shape
        mapped: Tensor = self.layers(functional.pad(slices, (0, -x % 4, 0, -y % 4), "reflect"))
        return mapped[..., :y, :x]


def patch_gan(inputs: int, size: Size) -> nn.Sequential:
    """Return a discriminator that scores overlapping patches: 70 pixels wide at the published size."""
    layers: list[nn.Module] = [nn.Conv2d(inputs, size.width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for level in range(size.strides):
        convolution = nn.Conv2d(size.width << level, 2 * size.width << level, 4, 1 + (level < size.strides - 1), 1)
        layers += _normalised(convolution, slope=0.2)
    return nn.Sequential(*layers, nn.Conv2d(size.width << size.strides, 1, 4, 1, 1))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_normalised(_mirrored(width, width, 3)), *_normalised(_mirrored(width, width, 3))[:2]
        )

    def forward(self, features: Tensor) -> Tensor:
        change: Tensor = self.layers(features)
        return features + change


def _mirrored(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect")


def _normalised(convolution: nn.Conv2d | nn.ConvTranspose2d, slope: float = 0.0) -> list[nn.Module]:
    instance = nn.BatchNorm2d(convolution.out_channels, affine=False, momentum=0.02)
    return [convolution, instance, nn.LeakyReLU(slope, inplace=True)]
