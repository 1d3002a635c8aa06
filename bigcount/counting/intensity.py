"""One intensity scale for the whole volume."""

import math
from dataclasses import dataclass

import torch

_BRIGHTEST = 30  # times a nucleus; the model sees all that is brighter as this
SATURATED = math.log(1 + 5 * _BRIGHTEST, 6) - 1e-4  #: and that as a little over this level


@dataclass(frozen=True)
class Intensity:
    """The input values that the model sees as 0 and as 1."""

    background: float
    nucleus: float

    def apply(self, image: torch.Tensor) -> torch.Tensor:
        """Scale an image in place. The logarithm lets dim and bright nuclei share one model."""
        image.sub_(self.background).mul_(5 / (self.nucleus - self.background))
        return image.clamp_(0, 5 * _BRIGHTEST).add_(1).log_().mul_(1 / math.log(6))

    def undo(self, image: torch.Tensor) -> torch.Tensor:
        return (6**image - 1) * ((self.nucleus - self.background) / 5) + self.background
