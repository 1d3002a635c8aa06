"""Write multiscale OME-Zarr 0.5 images, a whole shard at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numcodecs  # type: ignore[import-untyped,unused-ignore]
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import BloscCodec

from bigcount.geometry import Box, Lengths, Shape
from bigcount.io.atomic import replacing

_BLOSC: dict[str, Any] = {"cname": "zstd", "clevel": 1}
_AXIS_TYPES = {"t": "time", "c": "channel"}
_NO_CHUNK = 2**64 - 1


@dataclass(frozen=True)
class Layout:
    """How one level of a pyramid is stored."""

    shape: Shape
    factors: Shape  #: full-resolution voxels in one of its own
    chunk: Shape
    shard: Shape


@dataclass(frozen=True)
class Placement:
    """Where the full resolution lies in space."""

    scale: Lengths = (1.0, 1.0, 1.0)
    in_um: tuple[bool, ...] = (False, False, False)  #: an axis that is not gets no unit
    origin: Shape = (0, 0, 0)  #: in voxels


@dataclass(frozen=True)
class Pyramid:
    """An image to write. Its levels are the arrays ``0``, ``1`` and so on in ``folder``."""

    folder: Path
    dtype: np.dtype[Any]
    levels: tuple[Layout, ...]
    leading: tuple[tuple[str, int], ...] = ()  #: the letter and size of each axis before z: t, c, both or none
    is_labels: bool = False  #: then coarser levels pick voxels, since a mean of ids is no id

    @property
    def axes(self) -> list[str]:
        return [*dict(self.leading), *"zyx"]


def create_levels(pyramid: Pyramid) -> None:
    """Make the empty arrays. The folder is no image until ``write_group`` gives it ``multiscales``."""
    ones = (1,) * len(pyramid.leading)
    for index, level in enumerate(pyramid.levels):
        zarr.create_array(
            pyramid.folder / str(index),
            shape=(*dict(pyramid.leading).values(), *level.shape),
            dtype=pyramid.dtype.newbyteorder("<").str,  # zarr does not know C's long long, which TIFFs give
            chunks=(*ones, *level.chunk),
            shards=(*ones, *level.shard),
            compressors=BloscCodec(**_BLOSC, shuffle="bitshuffle", typesize=pyramid.dtype.itemsize),
            fill_value=0,
            dimension_names=pyramid.axes,
            zarr_format=3,
        )


def write_shards(pyramid: Pyramid, level: int, position: Sequence[int], box: Box, voxels: NDArray[Any]) -> None:
    """Write a box of whole shards, at ``position`` on the leading axes. Each shard must have one writer.

    The shards are put together here because zarr does it at a third of the speed, on a single thread for all tasks.
    """
    layout = pyramid.levels[level]
    if box.snap(layout.shard).intersect(Box.of(layout.shape)) != box:
        raise ValueError(f"{box} is not made of whole shards of {layout.shard}.")
    for shard in box.split(layout.shard):
        if parts := _encode_shard(layout, voxels[shard.within(box)], pyramid.dtype.newbyteorder("<")):
            path = pyramid.folder / str(level)
            *folders, name = shard_path(pyramid, level, position, shard).relative_to(path).parts
            # One folder at a time, so that a task that outlives a failed run cannot bring the store back.
            for folder in folders:
                (path := path / folder).mkdir(exist_ok=True)
            with replacing(path / name) as partial, partial.open("wb") as file:
                file.writelines(parts)


def shard_path(pyramid: Pyramid, level: int, position: Sequence[int], shard: Box) -> Path:
    """Return the file of a shard, which exists unless the shard is all zeros."""
    place = np.floor_divide(shard.start, pyramid.levels[level].shard)
    return pyramid.folder.joinpath(*map(str, (level, "c", *position, *place)))


def _encode_shard(layout: Layout, voxels: NDArray[Any], dtype: np.dtype[Any]) -> list[bytes]:
    """Return the chunks that are not all zeros and then their index, or nothing where there are none."""
    codec = numcodecs.Blosc(**_BLOSC, shuffle=numcodecs.Blosc.BITSHUFFLE)
    cells = list(Box.of(layout.shard).split(layout.chunk))
    index, parts, offset = np.full((len(cells), 2), _NO_CHUNK, "<u8"), [], 0
    for row, cell in zip(index, cells, strict=True):
        held = voxels[cell.slices]
        chunk = (np.empty if held.size == math.prod(layout.chunk) else np.zeros)(layout.chunk, dtype)
        chunk[Box.of(held.shape).slices] = held
        if held.size and chunk.view(np.uint8).max():  # by its bytes, since -0.0 is not the fill value
            parts.append(codec.encode(chunk))
            row[:] = offset, len(parts[-1])
            offset += len(parts[-1])
    return parts and [*parts, bytes(numcodecs.CRC32C(location="end").encode(index))]


def multiscales(pyramid: Pyramid, placement: Placement, name: str, method: str) -> dict[str, Any]:
    """Describe levels whose every voxel lies at the centre of the full-resolution voxels that it covers."""
    axes = [{"name": axis, "type": _AXIS_TYPES.get(axis, "space")} for axis in pyramid.axes]
    for axis, in_um in zip(axes[-3:], placement.in_um, strict=True):
        axis |= {"unit": "micrometer"} if in_um else {}
    leading, datasets = len(pyramid.leading), []
    for index, level in enumerate(pyramid.levels):
        factors = np.array(level.factors)
        scale, translation = factors * placement.scale, ((factors - 1) / 2 + placement.origin) * placement.scale
        transforms = [
            {"type": "scale", "scale": [1.0] * leading + scale.tolist()},
            {"type": "translation", "translation": [0.0] * leading + translation.tolist()},
        ]
        datasets.append({"path": str(index), "coordinateTransformations": transforms})
    return {"multiscales": [{"name": name, "axes": axes, "datasets": datasets, "type": method}]}


def write_group(folder: Path, ome: dict[str, Any] | None) -> None:
    zarr.open_group(folder, mode="a", zarr_format=3, attributes=ome and {"ome": {"version": "0.5", **ome}})
