"""What decides the outcome of a training run."""

from dataclasses import dataclass

from bigcount.errors import BigcountError


@dataclass(frozen=True)
class Recipe:
    """The defaults made the shipped model."""

    steps: int = 12_000
    seed: int = 0
    batch: int = 8  #: patches in a step
    side: int = 48  #: of a patch, in voxels
    adversarial_weight: float = 0.0002  #: of the adversarial loss, where the content loss has 1
    kernel_rate: float = 0.015  #: Muon's peak learning rate, for the generator's hidden kernels
    adam_rate: float = 0.006  #: Adam's, for the rest of the generator
    discriminator_rate: float = 0.0003

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch < 1 or self.seed < 0 or not 0 <= self.adversarial_weight < 1e6:
            raise BigcountError(
                "Training needs --steps and --batch of at least 1, and no negative --seed or --adversarial-weight."
            )
        if self.side < 24 or self.side % 4:
            raise BigcountError(f"A patch's side must be a multiple of 4 and at least 24, not {self.side}.")
