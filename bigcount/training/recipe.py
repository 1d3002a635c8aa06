"""The options of a training run. They import no torch, so that the commands can show them at once."""

from dataclasses import dataclass
from typing import Literal

from bigcount.errors import BigcountError
from bigcount.text import Progress


@dataclass(frozen=True)
class Recipe:
    """What decides the outcome of ``train_counter``. The defaults made the shipped model.

    Examples
    --------
    >>> Recipe(steps=2000, seed=1).batch
    8
    """

    steps: int = 30_000
    seed: int = 0
    batch: int = 8  #: patches in a step
    side: int = 48  #: of a patch, in voxels
    judged_side: int = 24  #: of the middle of a patch, which the discriminator sees
    #: "entropy" fits distances relative to each nucleus's size; "squared" fits raw ones, scaled to 0 to 255.
    content: Literal["entropy", "squared"] = "entropy"
    adversarial_weight: float = 0.0002  #: of the adversarial loss, where the content loss has 1
    kernel_rate: float = 0.015  #: Muon's peak learning rate, for the generator's hidden kernels; 0 for Adam
    adam_rate: float = 0.006  #: Adam's, for the rest of the generator
    discriminator_rate: float = 0.0003
    annealed: bool = True  #: whether the generator's rates rise at first and then fall to 0
    frozen_from: float = 0.8  #: the share of an annealed run after which batch statistics stay fixed

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch < 1 or self.seed < 0 or not 0 <= self.adversarial_weight < 1e6:
            raise BigcountError(
                "Training needs --steps and --batch of at least 1, and no negative --seed or --adversarial-weight."
            )
        if self.side < self.judged_side or self.side % 4:
            raise BigcountError(f"A patch's side must be a multiple of 4 from {self.judged_side} up, not {self.side}.")


PRESETS = {
    "default": Recipe(),
    # Han et al., section 3. Their λ = 10 on the content loss is 1/10 on the adversarial one, to Adam.
    "paper": Recipe(
        steps=800,
        batch=1,
        side=64,
        judged_side=64,
        content="squared",
        adversarial_weight=0.1,
        kernel_rate=0,
        adam_rate=0.005,
        discriminator_rate=0.005,
        annealed=False,
    ),
}


@dataclass(frozen=True)
class CycleRecipe:
    """What decides the outcome of ``train_spcyclegan``. A run ends when ``steps`` or ``minutes`` are used up."""

    steps: int = 10_000
    minutes: float | None = None
    seed: int = 0
    size: str = "auto"  #: "published" or "small"; "auto" is the first on a GPU and the second on a CPU
    cycle_weight: float = 10.0  #: the paper's λ₁
    spatial_weight: float = 10.0  #: its λ₂
    rate: float = 0.0006  #: Adam's, which falls to 0 over the second half

    def __post_init__(self) -> None:
        if self.steps < 1 or self.seed < 0 or not 0 <= self.spatial_weight < 1e6:
            raise BigcountError("Training needs --steps of at least 1, and no negative --seed or --spatial-weight.")
        if self.minutes is not None and not 0 < self.minutes < 1e6:
            raise BigcountError(f"--minutes must be above 0 and under a million, not {self.minutes}.")


@dataclass(frozen=True)
class TrainingOptions:
    """How a training run is carried out. None of it changes the weights that a number of steps gives."""

    workers: int = 0  #: processes that prepare batches; with 0 this one does
    checkpoint_every: int = 100  #: steps
    progress: Progress = False  #: True for bars, or a function of a step's name, the work done and its total

    def __post_init__(self) -> None:
        if self.workers < 0 or self.checkpoint_every < 1:
            raise BigcountError("Training needs a checkpoint_every= of at least 1, and no negative --workers.")
