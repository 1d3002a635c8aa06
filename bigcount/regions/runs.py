"""Label voxels as runs of one id along x. Regions are large, so there are far fewer runs than voxels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError

MAX_REGIONS = 2**16 - 1
_JUDGED_VOXELS = 1000  # fewer do not show whether they are labels
_REMEDY = "give --regions a label volume or a mask, and not an intensity image"


@dataclass(frozen=True, eq=False)
class Runs:
    starts: NDArray[np.intp]  #: in the flattened voxels
    lengths: NDArray[np.intp]
    ids: NDArray[np.uint64]  #: those that occur, sorted
    owners: NDArray[np.intp]  #: the place of each run's id in ``ids``

    def grain(self) -> NDArray[np.int64]:
        """Return the number of runs and of voxels that are not 0."""
        lengths = self.lengths[self.ids[self.owners] > 0]
        return np.array([len(lengths), lengths.sum()], np.int64)


def find_runs(name: str, voxels: NDArray[Any]) -> Runs:
    if voxels.dtype.kind == "f":
        voxels = np.where(np.isnan(voxels), 0, voxels)  # Fiji clears the background of a float image to NaN
    begins = np.ones(voxels.shape, bool)
    np.not_equal(voxels[..., 1:], voxels[..., :-1], out=begins[..., 1:])
    starts = np.flatnonzero(begins)
    values, owners = np.unique(voxels.ravel()[starts], return_inverse=True)
    return Runs(starts, np.diff(starts, append=voxels.size), _as_ids(name, values), owners)


def require_few(name: str, regions: int) -> None:
    if regions > MAX_REGIONS:
        raise BigcountError(f"{name} has more than the limit of {MAX_REGIONS:,} different values; {_REMEDY}.")


def require_labels(name: str, regions: int, grain: NDArray[np.int64]) -> None:
    """Refuse what looks like an intensity image. A grid, with an id for each voxel, does not."""
    require_few(name, regions)
    runs, voxels = grain
    if voxels >= _JUDGED_VOXELS and runs > voxels / 2 and regions < runs:
        raise BigcountError(
            f"{name} changes its value at {runs / voxels:.0%} of its non-zero voxels, over the limit of 50%; {_REMEDY}."
        )


def _as_ids(name: str, values: NDArray[Any]) -> NDArray[np.uint64]:
    wrong = values < 0
    if values.dtype.kind == "f":
        wrong |= np.isinf(values) | (values != np.floor(values))
    if wrong.any():
        raise BigcountError(
            f"{name} holds the value {values[wrong][0]:g}, which is no id; give --regions whole numbers from 0, "
            "resampled by nearest neighbour, and not an intensity image."
        )
    if values.dtype.kind == "f" and values[-1] > (exact := 2 ** (np.finfo(values.dtype).nmant + 1)):
        raise BigcountError(
            f"{name} holds the id {int(values[-1])} as {values.dtype}, which merges ids above {exact:,}; "
            "give the labels as integers, as they were before they became floats."
        )
    return values.astype(np.uint64)
