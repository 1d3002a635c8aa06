"""One channel of one 3D image at one time, read lazily."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Shape
from bigcount.io.image import Index, StoredArray
from bigcount.io.remote import without_credentials
from bigcount.io.stamps import digest

#: Seconds between attempts at a read. Storage may come back, but what fails to decode twice is damaged.
RETRY_PAUSES = (0.05, 0.2, 0.75, 2.0, 5.0)


@dataclass(frozen=True)
class Volume:
    name: str  #: for messages: the source, with the well, scene and time point where it has several
    path: Path | None  #: the file or folder that holds it, if it is on a local disk
    voxels: Any  #: z, y, x: a NumPy array, a dask array or a ``StoredVoxels``
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  #: what has to be decoded to read one voxel, on a grid that starts at minus ``origin``
    channel: str | None
    spacing_um: Lengths | None
    spacing_is_partial: bool  #: the file says something of its voxel size, but not enough
    source: str = ""  #: as the user gave it
    well: str | None = None
    scene: str | None = None
    timepoint: int | None = None
    origin: Shape = (0, 0, 0)  #: where ``voxels`` starts within its level
    level: int = 0
    stated_axes: str | None = None  #: by the user, in place of the file's
    levels: tuple[Shape, ...] = ()  #: the full shape of every level of the pyramid
    channel_index: int = 0
    #: Opens the same volume in each of its image's channels.
    all_channels: Callable[[], list[Volume]] = field(default=list, repr=False, compare=False)

    def stamp(self) -> str | None:
        """Return a digest that changes whenever the voxels may have, or None where a listing cannot tell."""
        # A bucket may allow reading and forbid listing.
        with refusing_damage(self.name), contextlib.suppress(PermissionError):
            if isinstance(stored := self.voxels, StoredVoxels):
                entries = stored.array.listing(stored.view.index())
                return None if entries is None else digest((self.well, self.scene, self.level, stored.view), entries)
        return None

    def is_blank(self) -> bool:
        """Tell whether this is a zarr volume with no stored chunk, which therefore reads as one value."""
        with refusing_damage(self.name), contextlib.suppress(PermissionError):
            return isinstance(self.voxels, StoredVoxels) and self.voxels.array.is_blank(self.voxels.view.index())
        return False


@dataclass(frozen=True)
class View:
    """Where a volume lies in an array of more axes."""

    axes: str
    fixed: tuple[int, ...]  #: the position on each axis that is not z, y or x
    box: Box

    def index(self, part: tuple[slice, ...] = (slice(None),) * 3) -> Index:
        spans = {axis: range(*span)[cut] for axis, span, cut in zip("zyx", self.box.spans, part, strict=True)}
        if any(span.step != 1 for span in spans.values()):
            raise ValueError("A stored volume is read in boxes, without steps.")
        slices = {axis: slice(span.start, span.start + len(span)) for axis, span in spans.items()}
        return tuple(slices.get(axis, at) for axis, at in zip(self.axes, self.fixed, strict=True))

    def read(self, array: Any, index: Index) -> Any:
        order = [axis for axis in self.axes if axis in "zyx"]
        return array[index].transpose([order.index(axis) for axis in "zyx"])


@dataclass(frozen=True)
class StoredVoxels:
    """A z, y, x view of an array in storage. It is small to send, and each worker reads for itself."""

    name: str
    array: StoredArray
    view: View

    def __getitem__(self, box: tuple[slice, ...]) -> NDArray[Any]:
        index, pauses = self.view.index(box), list(RETRY_PAUSES)
        while True:
            try:
                return np.asarray(self.view.read(self.array, index), self.array.dtype.newbyteorder("="))
            except (MemoryError, BigcountError):
                raise
            except Exception as error:  # each codec and file system raises its own kind
                if not pauses or (len(pauses) < len(RETRY_PAUSES) and not isinstance(error, OSError)):
                    raise self._refusal(index, error) from error
            time.sleep(pauses.pop(0))

    def _refusal(self, index: Index, error: Exception) -> BigcountError:
        with contextlib.suppress(OSError):
            if self.array.is_visible():
                parts = sorted(zip(self.view.axes, index, strict=True), key=lambda part: part[0], reverse=True)
                where = ", ".join(f"{axis} {at.start}:{at.stop}" for axis, at in parts if isinstance(at, slice))
                return unreadable(f"{self.name} at {where}", error)
        return BigcountError(
            f"A worker cannot see {self.name} ({_reason(error)}); "
            "keep it where all workers can read it, and give each the same storage settings."
        )


def unreadable(name: str, cause: object) -> BigcountError:
    reason = ": ".join([*reversed(getattr(cause, "__notes__", ())), _reason(cause)])
    if isinstance(cause, PermissionError):
        return BigcountError(f"Cannot read {name} ({reason}); get permission to read it.")
    return BigcountError(f"Cannot read {name} ({reason}); if it is damaged or truncated, copy or export it again.")


@contextlib.contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, BigcountError):
        raise
    except Exception as error:  # broken metadata makes a parser raise almost anything
        raise unreadable(name, error) from error


def _reason(cause: object) -> str:
    return without_credentials(" ".join(str(cause).split()))[:200] or type(cause).__name__
