"""Write multiscale OME-Zarr 0.5 images: their levels, their shards and their display settings."""

from __future__ import annotations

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

from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.io.output import replacing

_BLOSC: dict[str, Any] = {"cname": "zstd", "clevel": 1}
_AXIS_TYPES = {"t": "time", "c": "channel"}
_NO_CHUNK = 2**64 - 1
CHUNK_SIDE = 64
SHARD_SIDE = 256
_PLANE_CHUNK_SIDE = 512
_COLOURS = ("00FFFF", "FF00FF", "FFFF00", "00FF00", "FF0000", "0000FF")
_SAMPLE_VOXELS = 2**16
_PERCENTILES = (0.1, 99.9)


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
        """The letters of all axes, such as c, z, y, x."""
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

    The shards are put together here because zarr does it more slowly, and on a single thread for all tasks.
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
    """Return the metadata of the levels. Each voxel lies at the centre of the full-resolution ones that it covers."""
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
    """Make a folder a zarr group, with OME-Zarr 0.5 metadata if there is any."""
    zarr.open_group(folder, mode="a", zarr_format=3, attributes=ome and {"ome": {"version": "0.5", **ome}})


def plan_levels(shape: Shape, voxel: Lengths) -> tuple[Layout, ...]:
    """Halve the axes along which voxels are shortest, until the image fits in one chunk.

    >>> [level.shape for level in plan_levels((40, 512, 512), (2.0, 0.5, 0.5))]
    [(40, 512, 512), (40, 256, 256), (40, 128, 128), (20, 64, 64)]
    """
    levels = [_lay_out(shape, (1, 1, 1), None)]
    while max((last := levels[-1]).shape) > CHUNK_SIDE:
        # An axis keeps two voxels, so that every level is a volume.
        lengths = np.where(np.array(last.shape) > 2, np.multiply(voxel, last.factors), np.inf)
        step = np.where(lengths < math.sqrt(2) * lengths.min(), 2, 1)
        levels.append(_lay_out(as_shape(-(-np.array(last.shape) // step)), as_shape(step * last.factors), last))
    return tuple(levels)


def plan_plane_levels(shape: Shape, side: int) -> tuple[Layout, ...]:
    """Halve y and x alone, so that every level follows from squares of ``side``, a power of two, in single planes.

    >>> [(level.shape, level.shard) for level in plan_plane_levels((9, 100, 300), 256)]
    [((9, 100, 300), (1, 100, 256)), ((9, 50, 150), (1, 50, 128)), ((9, 25, 75), (1, 25, 64))]
    """
    levels: list[Layout] = []
    while True:
        factor = 2 ** len(levels)
        size, most = -(-np.array(shape) // (1, factor, factor)), (1, side // factor, side // factor)
        chunk = as_shape(np.minimum(size, most).clip(max=_PLANE_CHUNK_SIDE))
        shard = as_shape(np.minimum(Box.of(size).snap(chunk).stop, most))
        levels.append(Layout(as_shape(size), (1, factor, factor), chunk, shard))
        if min(size[1:].max(), side // factor) <= CHUNK_SIDE or size[1:].min() <= 2:
            return tuple(levels)


def _lay_out(shape: Shape, factors: Shape, finer: Layout | None) -> Layout:
    chunk = as_shape(np.minimum(shape, CHUNK_SIDE))
    whole = np.array(Box.of(shape).snap(chunk).stop)
    if finer:
        # If the task that holds a finer shard can write this one too, nothing needs to be read back.
        halved = np.multiply(finer.shard, finer.factors) // factors
        shard = np.where(np.less(finer.shard, finer.shape), halved, whole)
        if (shard >= np.minimum(whole, SHARD_SIDE // 2)).all():
            return Layout(shape, factors, chunk, as_shape(shard))
    shard = np.minimum(whole, SHARD_SIDE)
    for axis in (2, 1, 0) * 2:  # a thin image gets wider shards, and so no more files than a thick one
        if 2 * shard.prod() <= SHARD_SIDE**3:
            shard[axis] = min(2 * shard[axis], whole[axis])
    return Layout(shape, factors, chunk, as_shape(shard))


def shrink_box(box: Box, step: Shape) -> Box:
    """Return the voxels of the next level that cover a box."""
    snapped = box.snap(step)
    return Box(as_shape(np.floor_divide(snapped.start, step)), as_shape(np.floor_divide(snapped.stop, step)))


def local_mean(voxels: NDArray[Any], step: Shape) -> NDArray[Any]:
    """Average pairs along each axis whose step is 2. An odd last voxel stands alone, and integers are rounded.

    >>> local_mean(np.array([[[1, 3, 250, 254, 9]]], np.uint8), (1, 1, 2))
    array([[[  2, 252,   9]]], dtype=uint8)
    """
    wide, sums = np.float32 if voxels.itemsize <= 2 else np.float64, voxels
    with np.errstate(invalid="ignore", over="ignore"):  # infinities are averaged as they are
        for axis in np.flatnonzero(np.equal(step, 2)):
            if sums.shape[axis] % 2:
                sums = np.concatenate([sums, sums.take([-1], axis)], axis)
            before = (slice(None),) * axis
            sums = np.add(sums[*before, ::2], sums[*before, 1::2], dtype=wide)
        means = sums / wide(math.prod(step))
    if voxels.dtype.kind != "f":
        np.rint(means, out=means)
        if voxels.itemsize == 8:  # the largest integer rounds up to a float that is beyond the type
            means = np.minimum(means, np.nextafter(float(np.iinfo(voxels.dtype).max), 0))
    return np.asarray(means, voxels.dtype)


@dataclass(frozen=True)
class ContrastLimits:
    """The extremes of some voxels, and the same without outliers. The default is that of no voxels."""

    least: float = math.inf
    start: float = math.inf
    end: float = -math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, voxels: NDArray[Any]) -> ContrastLimits:
        """Measure the finite values of a (z, y, x) array."""
        # From every plane, since a thin stack may have one in focus. An odd stride follows no pattern of the sensor.
        stride = math.isqrt(voxels.size // _SAMPLE_VOXELS) | 1
        sample = voxels[:, ::stride, ::stride].astype(float)
        sample = sample[np.isfinite(sample)]
        if not sample.size:
            return cls()
        start, end = np.percentile(sample, _PERCENTILES, method="nearest").tolist()
        finite = np.isfinite(voxels) if voxels.dtype.kind == "f" else True
        return cls(
            float(voxels.min(initial=start, where=finite)), start, end, float(voxels.max(initial=end, where=finite))
        )

    def __or__(self, other: ContrastLimits) -> ContrastLimits:
        """Take the wider of each end, so that tissue in a mostly empty volume is not shown saturated."""
        least, start = min(self.least, other.least), min(self.start, other.start)
        return ContrastLimits(least, start, max(self.end, other.end), max(self.most, other.most))


def omero(names: Sequence[str | None], limits: Sequence[ContrastLimits], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the display metadata of channels: their names, colours and contrast limits."""
    channels = []
    for index, (name, own) in enumerate(zip(names, limits, strict=True)):
        colour = _COLOURS[index % len(_COLOURS)] if len(names) > 1 else "FFFFFF"
        label = {} if name is None else {"label": name}
        channels.append({**label, "color": colour, "active": True, "window": _window(own, dtype)})
    return {"omero": {"channels": channels, "rdefs": {"model": "color" if len(names) > 1 else "greyscale"}}}


def _window(limits: ContrastLimits, dtype: np.dtype[Any]) -> dict[str, float]:
    start, end = (limits.start, limits.end) if limits.start < limits.end else (limits.least, limits.most)
    if not start < end:
        start, end = sorted((0.0, start if start and math.isfinite(start) else 1.0))
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (limits.least, limits.most)
    return {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
