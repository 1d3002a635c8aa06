"""One channel of one 3D image, read lazily."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Lengths, Shape, as_lengths, as_shape, show

_MICROMETRES_IN = {
    **dict.fromkeys(["å", "angstrom"], 1e-4),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-3),
    **dict.fromkeys(["um", "µm", "μm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"], 1.0),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 1e4),
    **dict.fromkeys(["m", "meter", "metre"], 1e6),
}


@dataclass(frozen=True)
class Image:
    """What a reader found, before a channel is chosen."""

    name: str
    array: Any  #: has ``shape`` and ``dtype``, and takes a tuple of integers and slices
    axes: str  #: a letter each: z, y, x, c for channel, t for time, and anything else for unknown
    chunks: tuple[int, ...]  #: the pieces in which it is stored
    steps: tuple[tuple[float, str | None] | None, ...] = (None, None, None)  #: voxel size and unit in z, y, x
    channels: Sequence[str] = ()
    #: On a local disk: the file or folder that was opened, then any other file that a true read needs.
    paths: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Volume:
    name: str
    path: Path | None  #: the file or folder that holds it, if it is on a local disk
    voxels: Any  #: z, y, x: a NumPy array, a dask array or a ``StoredVoxels``
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape
    channel: str | None
    spacing_um: Lengths | None
    spacing_is_partial: bool  #: the file says something of its voxel size, but not enough


@dataclass(frozen=True)
class StoredVoxels:
    """A z, y, x view of an array in storage. It is small to send, and each worker reads for itself."""

    image: Image
    fixed: tuple[int, ...]  #: the position on each axis that is not z, y or x

    def __getitem__(self, box: tuple[slice, ...]) -> NDArray[Any]:
        try:
            voxels = np.asarray(_select(self.image, self.fixed, box))
        except Exception as error:  # each codec and file system raises its own kind
            where = ", ".join(f"{axis} {part.start}:{part.stop}" for axis, part in zip("zyx", box, strict=True))
            raise unreadable(f"{self.image.name} at {where}", error) from error
        # To zarr, a store that is not there is one whose chunks are all empty.
        if not all(path.exists() for path in self.image.paths):
            raise BigcountError(f"A worker cannot see {self.image.paths[0]}; keep it where all workers can read it.")
        return voxels


def unreadable(name: str, cause: object) -> BigcountError:
    reason = " ".join(str(cause).split())[:200]
    return BigcountError(f"Cannot read {name} ({reason}); if it is damaged or truncated, copy or export it again.")


def to_volume(image: Image, channel: str | int | None, *, stored: bool) -> Volume:
    """Pick a channel, and refuse an image that is not one volume of numbers."""
    dtype = np.dtype(image.array.dtype)
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise BigcountError(f"{image.name} holds {dtype} values; give a volume of integers or floats of up to 64 bits.")
    sizes = list(zip(image.axes, image.array.shape, strict=True))
    spatial = [dict(sizes).get(axis, 1) for axis in "zyx"]
    if min(spatial) < 2 or any(size == 0 for _, size in sizes):
        others = {"c": "channels or colours", "t": "time points"}
        labelled = [f"{size} {others[axis]}" for axis, size in sizes if axis in others and size > 1 and spatial[0] == 1]
        if labelled:
            raise BigcountError(
                f"{image.name} is not a 3D volume, since its planes are labelled as {' and '.join(labelled)}; "
                "if they are depths, save it with that axis labelled z."
            )
        raise BigcountError(
            f"{image.name} is not a 3D volume (its axes are {image.axes or 'none'}, of size "
            f"{show(image.array.shape) or 1}); give a z-stack of several planes."
        )
    for axis, size in sizes:
        if size > 1 and (axis not in "zyxc" or sum(a == axis and n > 1 for a, n in sizes) > 1):
            what = f"{size} time points" if axis == "t" else f"an unnamed axis of size {size}"
            raise BigcountError(f"{image.name} has {what}; save one volume, with its axes named, and count that.")

    count = max((size for axis, size in sizes if axis == "c"), default=1)
    names = list(image.channels) if len(image.channels) == count else [str(index) for index in range(count)]
    chosen = _choose_channel(image.name, names, channel)
    fixed = tuple(chosen if axis == "c" and size > 1 else 0 for axis, size in sizes)
    lengths = [_to_micrometres(*step) if step else None for step in image.steps]
    known = [length for length in lengths if length]
    return Volume(
        name=image.name,
        path=image.paths[0] if image.paths else None,
        voxels=StoredVoxels(image, fixed) if stored else _select(image, fixed, (slice(None),) * 3),
        shape=as_shape(spatial),
        dtype=dtype,
        chunks=as_shape(image.chunks[image.axes.index(axis)] for axis in "zyx"),
        channel=names[chosen] if count > 1 or image.channels else None,
        spacing_um=as_lengths(known) if len(known) == 3 else None,
        spacing_is_partial=len(known) < 3 and any(step and step[0] != 1 for step in image.steps),
    )


def _select(image: Image, fixed: tuple[int, ...], box: tuple[slice, ...]) -> Any:
    parts = dict(zip("zyx", box, strict=True))
    voxels = image.array[tuple(parts.get(axis, at) for axis, at in zip(image.axes, fixed, strict=True))]
    order = [axis for axis in image.axes if axis in parts]
    return voxels.transpose([order.index(axis) for axis in "zyx"])


def _choose_channel(name: str, names: list[str], asked: str | int | None) -> int:
    if asked is None and len(names) == 1:
        return 0
    named = [index for index, other in enumerate(names) if other.casefold() == str(asked).casefold()]
    if isinstance(asked, str) and len(named) == 1:
        return named[0]
    if str(asked).isdecimal() and int(str(asked)) < len(names):
        return int(str(asked))
    listed = ", ".join(other if other == str(index) else f"{index} ({other})" for index, other in enumerate(names))
    problem = "has several channels" if asked is None else f"has no single channel {asked!r}"
    raise BigcountError(f"{name} {problem}; choose the nuclear stain with --channel from {listed}.")


def _to_micrometres(size: float, unit: str | None) -> float | None:
    factor = _MICROMETRES_IN.get((unit or "").strip().lower())
    return abs(size) * factor if factor and np.isfinite(size) else None
