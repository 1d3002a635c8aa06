"""The counting discriminator: does a distance map look like a true one?"""

from torch import Tensor, nn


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
