"""One image of a stack, which is read only when it is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Size = tuple[int, int]
#: Takes rows and columns, each with both its ends, and gives (channel, y, x).
Read = Callable[[slice, slice], NDArray[Any]]
RGB = ("R", "G", "B")

_VALUES_AT_ONCE = 2**22
_LARGEST = 1e30  # sums of such values stay finite in single precision


@dataclass(frozen=True, eq=False)
class Section(ABC):
    name: str
    shape: Size
    dtype: np.dtype[Any]
    channels: tuple[str | None, ...]  #: their names
    stamp: str  #: changes whenever the pixels may have
    spacing_um: tuple[float | None, ...]  #: z, y, x, as far as its file says
    chunk: Size  #: what has to be decoded to read one pixel

    @property
    def is_one_chunk(self) -> bool:
        return all(chunk >= side for chunk, side in zip(self.chunk, self.shape, strict=True))

    @abstractmethod
    def open(self) -> Read:
        """Prepare to read regions at full size."""

    @abstractmethod
    def reduced(self, shape: Size) -> NDArray[np.float32]:
        """Return the whole image, area-averaged to (channel, *shape), with 0 for what is not finite."""

    def grey(self, shape: Size) -> NDArray[np.float32]:
        """As ``reduced``, with the channels averaged."""
        grey: NDArray[np.float32] = self.reduced(shape).mean(axis=0)
        return grey


def area_average(
    read: Read, extent: tuple[float, float], channels: int, chunk_rows: int, shape: Size
) -> NDArray[np.float32]:
    """Average an image to another shape, a part at a time. Its last row and column may lie only partly in ``extent``.

    >>> image = np.array([[[0, 3, 6]]])
    >>> area_average(lambda ys, xs: image[:, ys, xs], (1, 3), 1, 1, (1, 2))
    array([[[1., 5.]]], dtype=float32)
    """
    down, across = (_overlaps(*pair) for pair in zip(extent, shape, strict=True))
    height, width = down.shape[1], across.shape[1]
    rows = max(_VALUES_AT_ONCE // (channels * width), 1)
    band_rows = -(-rows // chunk_rows) * chunk_rows
    means = np.zeros((channels, *shape), np.float32)
    for top in range(0, height, band_rows):
        band = read(slice(top, min(top + band_rows, height)), slice(0, width))
        for start in range(0, band.shape[1], rows):
            part = band[:, start : start + rows]
            weights = down[:, top + start : top + start + part.shape[1]]
            reached = slice(weights.indices.min(), weights.indices.max() + 1)
            for mean, pixels in zip(means, part, strict=True):
                if pixels.dtype.kind == "f":
                    pixels = np.where(np.abs(pixels) < np.float32(_LARGEST), pixels, 0)
                mean[reached] += (across @ (weights[reached] @ pixels.astype(np.float32)).T).T
    return means


def _overlaps(extent: float, count: int) -> Any:
    """Return the sparse (count, pixels) matrix of the share that each pixel has in each of ``count`` equal spans."""
    pixels = int(np.ceil(extent))
    cuts = np.union1d(np.linspace(0, extent, count + 1), np.arange(pixels))
    middles = (cuts[:-1] + cuts[1:]) / 2
    spans = np.minimum(middles * count / extent, count - 1).astype(int)
    shares = (np.diff(cuts) * count / extent).astype(np.float32)
    return sparse.csc_array((shares, (spans, np.minimum(middles, pixels - 1).astype(int))), (count, pixels))
