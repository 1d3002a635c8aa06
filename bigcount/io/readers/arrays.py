"""Arrays in the caller's process: NumPy, dask, xarray, and anything else with a shape, a dtype and slicing."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from bigcount.errors import BigcountError
from bigcount.io.image import AxisSpacing, ForeignArray, Image, Level, assumed_axes, axis_letter
from bigcount.io.volume import read_errors

_PLAUSIBLE_UM = (0.005, 1000)  # steps of coordinates without a unit that can only be µm
_EVEN = 0.01  # the share by which steps of coordinates may differ


def read_array(source: Any) -> Image:
    """Return an array as an image. Of xarray's, the names of the dimensions and their coordinates are read."""
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise BigcountError(
            f"Cannot count a {type(source).__name__}; give a path, or an array with a shape, a dtype and slicing."
        )
    if not hasattr(source, "coords") or not hasattr(source, "dims"):
        array = _lazy(source)
        return Image([Level(array)], assumed_axes(array.shape))
    array = _lazy(source.data if source.chunks else source.variable)
    axes = "".join(map(axis_letter, source.dims))
    axes = axes if axes.strip("?") else assumed_axes(array.shape)
    along = {axis: source.coords[name] for axis, name in zip(axes, source.dims, strict=True) if name in source.coords}
    steps = tuple(_step(along[axis]) if axis in along else None for axis in "zyx")
    return Image([Level(array, steps)], axes, list(map(str, along["c"].values)) if "c" in along else ())


def _lazy(source: Any) -> Any:
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.float32), np.nan)
    if np.isnan(source.shape).any():
        raise BigcountError("The dask array's size is unknown; call its compute_chunk_sizes() first.")
    # Whoever holds a dask array has imported dask, which `bigcount info` should not wait for.
    if isinstance(source, np.ndarray | getattr(sys.modules.get("dask.array"), "Array", np.ndarray)):
        return source
    shape, chunks = tuple(map(int, source.shape)), getattr(source, "chunks", None)
    with read_errors(f"the {type(source).__name__}"):
        dtype = np.asarray(source[(slice(0, 1),) * len(shape)]).dtype
    is_grid = isinstance(chunks, tuple) and all(isinstance(side, int) for side in chunks)
    return ForeignArray(source, shape, dtype, chunks if chunks and is_grid else (1,) * len(shape))


def _step(coordinate: Any) -> AxisSpacing:
    """Return the step of a coordinate, without a unit where it is uneven or only numbers the voxels."""
    if coordinate.dtype.kind not in "iuf" or coordinate.size < 2:
        return None
    steps = np.diff(coordinate.values.astype(float))
    step, unit = float(f"{abs(steps.mean()):.6g}"), coordinate.attrs.get("units") or coordinate.attrs.get("unit")
    if not unit and _PLAUSIBLE_UM[0] < step < _PLAUSIBLE_UM[1] and (step != 1 or coordinate.dtype.kind == "f"):
        unit = "um"
    return step, unit if np.ptp(steps) <= _EVEN * step else None
