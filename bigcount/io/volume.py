"""One channel of one 3D image at one time, read lazily."""

from __future__ import annotations

import contextlib
import functools
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, Shape, per_axis
from bigcount.io.image import ForeignArray, Index, StoredArray, digest_states
from bigcount.io.remote import without_credentials

if TYPE_CHECKING:
    import dask.array as da

#: Seconds between attempts at a read. Storage may come back, but what fails to decode twice is damaged.
RETRY_PAUSES = (0.05, 0.2, 0.75, 2.0, 5.0)
_DASK_CHUNK_BYTES = 2**24


@dataclass(frozen=True, repr=False)
class Volume:
    """One channel of one 3D image at one time point. ``open_volume`` makes one, and no voxel is read until needed.

    Index it as a NumPy array to read a part, or call ``read`` or ``to_dask``.

    Attributes
    ----------
    shape : (z, y, x)
        In voxels.
    dtype : numpy.dtype
        Of the voxels.
    spacing_um : (z, y, x) or None
        The voxel size in µm, if it is known along all axes.
    channel, well, scene, timepoint, level
        What was chosen from the source. The first four are None where there was no choice.
    origin : (z, y, x)
        The voxel of that level at which the volume starts, where a box was chosen.
    """

    name: str  #: for messages: the source, with the well, scene and time point where it has several
    path: Path | None  #: the file or folder that holds it, if it is on a local disk
    voxels: Any  #: z, y, x: a NumPy array, a dask array, ``StoredVoxels`` or ``LocalVoxels``
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  #: what has to be decoded to read one voxel, on a grid that starts at minus ``origin``
    channel: str | None
    spacing_um: Lengths | None
    spacing_is_partial: bool  #: the file says something of its voxel size, but not enough
    file_spacing_um: Lengths | None = None  #: which stays when the user gives another
    source: str = ""  #: as the user gave it
    listed_as: str = ""  #: the source, in a batch's table
    well: str | None = None
    scene: str | None = None
    timepoint: int | None = None
    origin: Shape = (0, 0, 0)
    level: int = 0
    stated_axes: str | None = None  #: by the user, in place of the file's
    levels: tuple[Shape, ...] = ()  #: the full shape of every level of the pyramid
    channel_index: int = 0
    #: Opens the same volume in each of its image's channels.
    all_channels: Callable[[], list[Volume]] = field(default=list, compare=False)

    def __repr__(self) -> str:
        return f"Volume({self.name!r}, shape={self.shape}, dtype={self.dtype.name}, spacing_um={self.spacing_um})"

    def __getitem__(self, index: Any) -> NDArray[Any]:
        parts = np.index_exp[index]
        if len(parts) > 1 and any(np.ndim(at) for at in parts):  # which dask would refuse, or arrange unlike NumPy
            raise BigcountError("A Volume takes integers and slices; read a part of it, and index that with arrays.")
        if len(parts) > 3 or not all(type(at) is int or (isinstance(at, slice) and at.step is None) for at in parts):
            return np.asarray(self.to_dask()[index].compute(scheduler="threads"))
        # A box is read as it is. dask would list every chunk of the volume, and read whole ones.
        picked = [range(size)[at] for size, at in zip(self.shape, (*parts, *[slice(None)] * 3), strict=False)]
        voxels = self.read([(at, at + 1) if isinstance(at, int) else (at.start, at.stop) for at in picked])
        return voxels[tuple(0 if isinstance(at, int) else slice(None) for at in picked)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.read(), dtype, copy=copy or None)

    @property
    def ndim(self) -> int:
        """The number of axes, which is 3."""
        return len(self.shape)

    def read(self, box: Box | Sequence[tuple[int | None, int | None]] | None = None) -> NDArray[Any]:
        """Return all voxels, or those from a start up to a stop along each of z, y and x, as a (z, y, x) array."""
        spans = box.spans if isinstance(box, Box) else [(None, None)] * 3 if box is None else box
        try:
            ranges = [range(size)[start:stop] for (start, stop), size in zip(spans, self.shape, strict=True)]
        except (TypeError, ValueError):
            raise BigcountError(f"A box must be three pairs of start and stop, in z, y and x, not {box!r}.") from None
        if not all(ranges):
            return np.empty([len(span) for span in ranges], self.dtype)
        return np.asarray(self.voxels[tuple(slice(span.start, span.stop) for span in ranges)])

    def to_dask(self) -> da.Array:
        """Return the voxels as a lazy (z, y, x) dask array, such as napari shows."""
        import dask.array as da

        if isinstance(self.voxels, da.Array):
            return self.voxels
        chunks = da.core.normalize_chunks("auto", self.shape, _DASK_CHUNK_BYTES, self.dtype, self.chunks)
        read = functools.partial(_read_chunk, self.voxels)
        meta = np.empty((0, 0, 0), self.dtype)
        lazy: da.Array = da.map_blocks(
            read, name=f"bigcount-{uuid.uuid4().hex}", chunks=chunks, dtype=self.dtype, meta=meta
        )
        return lazy

    def with_spacing(self, spacing: PerAxis | None) -> Volume:
        """Return the volume with a voxel size in µm that the user gave, or else check that its own is whole."""
        if spacing is not None:
            return replace(self, spacing_um=per_axis("--spacing", spacing), spacing_is_partial=False)
        if self.spacing_is_partial:
            raise BigcountError(
                f"{self.name} gives only part of its voxel size, or no unit; pass --spacing Z,Y,X in µm."
            )
        return self

    def stamp(self) -> str | None:
        """Return a digest that changes whenever the voxels may have, or None where a listing cannot tell."""
        # A bucket may allow reading and forbid listing.
        with read_errors(self.name), contextlib.suppress(PermissionError):
            stored = self.voxels
            if isinstance(stored, StoredVoxels) and (entries := stored.array.listing(stored.view.index())) is not None:
                return digest_states((self.well, self.scene, self.level, stored.view), entries)
        return None

    def is_blank(self) -> bool:
        """Tell whether this is a zarr volume with no stored chunk, which therefore reads as one value."""
        with read_errors(self.name), contextlib.suppress(PermissionError):
            return isinstance(self.voxels, StoredVoxels) and self.voxels.array.is_blank(self.voxels.view.index())
        return False


@dataclass(frozen=True)
class View:
    """Where a volume lies in an array of more axes."""

    axes: str
    fixed: tuple[int, ...]  #: the position on each axis that is not z, y or x
    box: Box

    def index(self, part: tuple[slice, ...] = (slice(None),) * 3) -> Index:
        """Return the array's index for z, y and x slices of the volume."""
        spans = {axis: range(*span)[cut] for axis, span, cut in zip("zyx", self.box.spans, part, strict=True)}
        if any(span.step != 1 for span in spans.values()):
            raise ValueError("A stored volume is read in boxes, without steps.")
        slices = {axis: slice(span.start, span.start + len(span)) for axis, span in spans.items()}
        return tuple(slices.get(axis, at) for axis, at in zip(self.axes, self.fixed, strict=True))

    def read(self, array: Any, index: Index) -> Any:
        """Read such an index of the array, and put its axes in the order z, y, x."""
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


@dataclass(frozen=True, eq=False)
class LocalVoxels:
    """A z, y, x view of an array that only this process can read, such as an h5py dataset."""

    name: str
    array: ForeignArray
    view: View

    def __getitem__(self, box: tuple[slice, ...]) -> NDArray[Any]:
        with read_errors(self.name):
            return np.asarray(self.view.read(self.array, self.view.index(box)))


def _read_chunk(voxels: Any, block_info: Any) -> NDArray[Any]:
    return np.asarray(voxels[Box.spanning(block_info[None]["array-location"]).slices])


def unreadable(name: str, cause: object) -> BigcountError:
    """Return the error for a source that cannot be read, with its cause and the remedy."""
    reason = ": ".join([*reversed(getattr(cause, "__notes__", ())), _reason(cause)])
    if isinstance(cause, PermissionError):
        return BigcountError(f"Cannot read {name} ({reason}); get permission to read it.")
    return BigcountError(f"Cannot read {name} ({reason}); if it is damaged or truncated, copy or export it again.")


@contextlib.contextmanager
def read_errors(name: str) -> Iterator[None]:
    """Turn any error from reading the source ``name`` into a ``BigcountError``."""
    try:
        yield
    except (MemoryError, BigcountError):
        raise
    except Exception as error:  # broken metadata makes a parser raise almost anything
        raise unreadable(name, error) from error


def _reason(cause: object) -> str:
    return without_credentials(" ".join(str(cause).split()))[:200] or type(cause).__name__
