"""All that decides the answer, and what a method must offer to be run block by block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from bigcount.backend import Backend
from bigcount.blockwise.run import Reader
from bigcount.blockwise.tiling import USUAL_BLOCK_VOXELS
from bigcount.counting.components import BlockCores, Cores
from bigcount.counting.intensity import Intensity
from bigcount.counting.scale import Scale
from bigcount.geometry import Box, Lengths, Shape


@dataclass(frozen=True)
class Measures:
    """What samples of a volume settled. It is kept for a later run."""

    threshold: float | None
    intensity: Intensity | None  #: None if no nucleus stands out
    contrast: float = 0.0  #: a typical nucleus's height over its own surroundings
    least_contrast: float = 0.0  #: what is fainter is texture
    blanks: Sequence[float] = ()  #: values that a mask or a margin has left, and that are no data
    diameter_voxels: Sequence[float] | None = None  #: what the generator is told, which may correct a given one
    stripes_along: int | None = None  #: the axis of stripes that are removed
    warnings: Sequence[str] = ()  #: why the count may be wrong

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Measures:
        return replace(cls(**values), intensity=values["intensity"] and Intensity(**values["intensity"]))


@dataclass(frozen=True)
class Growth:
    """How cores become whole nuclei."""

    level: float  #: of the map, above which the foreground lies
    reach: float  #: from a core, in voxels of the method's grid
    is_widened: bool = False  #: whether the map is first carried one voxel outward
    follows_votes: bool = False  #: whether the reach is from the centre that a voxel votes for, and not from the voxel


class Finder(Protocol):
    """A method's work on the blocks of its grid. It travels to the workers, and its ``repr`` names saved blocks."""

    def source(self, block: Box) -> Box:
        """Return the input voxels that ``find`` reads."""

    def memory(self, block: Box, itemsize: int) -> int:
        """Return the most bytes that ``find`` holds, for input voxels of ``itemsize`` bytes."""

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        """Return the parts of cores in a block, and if ``mapped`` their map, unless that is empty."""

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        """Yield those of the whole cores that are nuclei, with a peak of 255 for a score of 1."""


@dataclass(frozen=True)
class Plan:
    scale: Scale
    tile: Shape
    finder: Finder | None  #: None if nothing stands out from the noise, and then no block needs to run
    growth: Growth
    usual_block: Shape | None = None  #: in input voxels, for a method that has its own
    block_voxels: int = USUAL_BLOCK_VOXELS  #: otherwise, the most voxels of its grid in a default block
    is_labelled: bool = False
    diameter_voxels: Lengths | None = None
