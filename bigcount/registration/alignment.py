"""What the estimation is asked for, and what it finds."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from bigcount.errors import BigcountError
from bigcount.registration.transform import Transform

METHODS = ("simultaneous", "references", "consecutive", "sequential", "affine")
_SIZES = (64, 2048)
_CELLS = (2, 64)

#: ``missing``: no file has this number. ``blank``: it shows nothing. ``unrelated``: it matches no other image.
#: ``break``: it does not match the section before it. ``reference``: it does not match its reference.
Flag = Literal["missing", "blank", "unrelated", "break", "reference"]


@dataclass(frozen=True)
class Settings:
    method: str = "simultaneous"
    gamma: float = 1.0  #: the paper's γ, the weight of the neighbours against the references
    stiffness: float = 1.0  #: the paper's λ, the weight of the regulariser
    cells: int = 24  #: of the finest grid of control points, along the volume's longer side
    size: int = 768  #: the most pixels along that side while fields are estimated

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise BigcountError(f"There is no method {self.method!r}; choose one of {', '.join(METHODS)}.")
        for option, weight in (("--gamma", self.gamma), ("--lambda", self.stiffness)):
            if not (isinstance(weight, numbers.Real) and math.isfinite(weight) and 0 <= weight <= 1e6):
                raise BigcountError(f"{option} must be a number from 0 to a million, not {weight}.")
        for option, value, (least, most) in (("--cells", self.cells, _CELLS), ("--size", self.size, _SIZES)):
            if not (isinstance(value, numbers.Integral) and least <= value <= most):
                raise BigcountError(f"{option} must be a whole number from {least} to {most}, not {value}.")


@dataclass(frozen=True)
class Placement:
    """One plane of the volume."""

    transform: Transform | None  #: None only for a missing section
    flag: Flag | None = None
    #: The local correlation with its neighbours, from 0 to 1 whatever its sign, after pre-alignment and at the end
    correlation_before: float | None = None
    correlation: float | None = None
    reference_nmi: float | None = None  #: normalised mutual information with its reference, from 1 to 2


@dataclass(frozen=True)
class Alignment:
    shape: tuple[int, int]  #: of the volume's planes
    placements: list[Placement]
    pixel: float  #: the side of the volume's pixels, in those of the typical section
    #: With references, how many of the volume's pixels span one of theirs. The top left corners coincide.
    magnification: float | None = None
