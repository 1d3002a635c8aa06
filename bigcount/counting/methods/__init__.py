"""What a method must offer for a volume to be counted block by block. Each module here is one method."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

import numpy as np

from bigcount.backend import Backend, is_usable
from bigcount.blockwise.run import Runner
from bigcount.blockwise.tiling import USUAL_BLOCK_VOXELS
from bigcount.counting.calibration import Calibration
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.cores import BlockCores, Cores
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Reader, Shape
from bigcount.io.volume import Volume
from bigcount.measuring.labels import LabelGrowth
from bigcount.networks.model import Intensity
from bigcount.resample import Resampling
from bigcount.results.result import MethodInfo

if TYPE_CHECKING:
    from bigcount.counting.options import Options

STAND_IN_BRIGHTNESS = 200
_SHARES = np.linspace(-0.4, 0.4, 5)  # of an intensity threshold's height above the background


@dataclass(frozen=True)
class Method(Protocol):
    """A method, fitted to one volume. It travels to the workers, and its ``repr`` names the blocks that it saved.

    The defaults here suit a method that thresholds intensities.
    """

    INFO: ClassVar[MethodInfo]
    #: For the report's curve of thresholds, on the method's grid: the usual side of a sampled cell, and a margin
    #: that holds the cores centred in it.
    SAMPLED_CELL: ClassVar[tuple[int, int]]

    grid: Resampling  #: from the input's voxels to those that the method works on
    threshold: float

    @classmethod
    def check_threshold(cls, threshold: float) -> None:
        """Refuse a threshold that the user gave and that means nothing to this method."""
        if not (isinstance(threshold, numbers.Real) and is_usable(threshold)):
            raise BigcountError(f"--threshold must be an intensity for this method, not {threshold!r}.")

    @classmethod
    def calibrate(
        cls, runner: Runner, volume: Volume, options: Options, diameter: Lengths | None, sampler: Callable[[], Sampler]
    ) -> Calibration:
        """Find a volume's intensities, threshold and warnings from a sample, for nuclei of ``diameter`` voxels.

        Calling ``sampler`` gives what tries the generator on windows, for a method that needs it.
        """

    @classmethod
    def fit(cls, shape: Shape, calibration: Calibration, options: Options) -> Self:
        """Set the method up for a volume of ``shape``, whose calibration found nuclei."""

    @classmethod
    def stand_in(cls, shape: Shape, diameter: Lengths | None, options: Options) -> Self:
        """Set the method up for nuclei of ``STAND_IN_BRIGHTNESS`` on black, to plan blocks before anything is read."""
        bright = STAND_IN_BRIGHTNESS
        return cls.fit(shape, Calibration(diameter, bright / 2, Intensity(0, bright), bright), options)

    @property
    def tile(self) -> Shape:
        """The shape of which every block is a whole multiple, on the method's grid."""

    @property
    def usual_block(self) -> Shape | int:
        """The default block: its shape in input voxels, or its most voxels on the method's grid."""
        return USUAL_BLOCK_VOXELS

    @property
    def growth(self) -> LabelGrowth:
        """The rule by which the method's cores grow to whole nuclei."""

    @property
    def same_centre(self) -> Lengths | None:
        """The input voxels within which two cores' centres are one nucleus's, or None if each core is a nucleus."""
        return None

    def source(self, block: Box) -> Box:
        """Return the input voxels that ``find`` reads for a block of the method's grid."""

    def memory(self, block: Box, itemsize: int) -> int:
        """Return the most bytes that ``find`` holds, for input voxels of ``itemsize`` bytes."""

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        """Return the parts of cores in a block, and if ``mapped`` the map that labels grow on, unless that is empty."""

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        """Yield those of the whole cores that are nuclei, with a peak of 255 for a score of 1."""
        return iter(batches)

    def nearby_thresholds(self, calibration: Calibration) -> list[float]:
        """Return the thresholds for the report's curve, with the method's own among them."""
        height = abs(self.threshold - (calibration.intensity.background if calibration.intensity else 0)) or 1
        return list((self.threshold + height * _SHARES.round(2)).tolist())

    def align(self, box: Box) -> Box:
        """Grow a box to one that ``sweep`` can work on."""
        return box

    def sweep(self, backend: Backend, block: Box, read: Reader, thresholds: list[float]) -> Iterator[BlockCores]:
        """Yield what ``find`` would return at each of some thresholds."""
        read_once = functools.cache(read)
        return (replace(self, threshold=threshold).find(backend, block, read_once) for threshold in thresholds)
