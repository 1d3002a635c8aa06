"""Arrays in the caller's process: NumPy, dask, xarray, and anything else with a shape, a dtype and slicing."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from bigcount.errors import BigcountError
from bigcount.io.image import AxisSpacing, ForeignArray, Image, Level, assumed_axes, axis_letter, element_steps
from bigcount.io.volume import read_errors

_PLAUSIBLE_UM = (0.005, 1000)  # steps of coordinates without a unit that can only be µm
_EVEN = 0.01  # the share by which steps of coordinates may differ


def read_array(source: Any) -> Image:
    """Return an array as an image. Of xarray's, the names of the dimensions and their coordinates are read."""
    if not all(hasattr(source, name) for name in ("shape", "dtype", "__getitem__")):
        raise BigcountError(
            f"Cannot count a {type(source).__name__}; give a path, or an array with a shape, a dtype and slicing."
        )
    if not isinstance(getattr(source, "dims", None), tuple):  # h5py's are something else
        array, steps = _lazy(source), element_steps(getattr(source, "attrs", {}))
        return Image([Level(array, steps)], assumed_axes(array.shape, steps))
    # Unless dask holds it, asking for xarray's data would read all of it from its file.
    array = _lazy(source.data if getattr(source, "chunks", None) else getattr(source, "variable", source))
    axes = "".join(map(axis_letter, source.dims))
    axes = axes if axes.strip("?") else assumed_axes(array.shape)
    coordinates = getattr(source, "coords", {})
    along = {axis: coordinates[name] for axis, name in zip(axes, source.dims, strict=True) if name in coordinates}
    steps = tuple(_step(along[axis]) if axis in along else None for axis in "zyx")
    return Image([Level(array, steps)], axes, list(map(str, along["c"].values)) if "c" in along else ())


def _lazy(source: Any) -> Any:
    """Return a NumPy or dask array, or wrap any other, of which one voxel is read to learn its NumPy dtype."""
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.float32), np.nan)
    if np.isnan(np.array(source.shape, float)).any():
        raise BigcountError("The array's size is unknown; if it is dask's, call its compute_chunk_sizes() first.")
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
    step, stated = float(f"{abs(steps.mean()):.6g}"), coordinate.attrs.get("units") or coordinate.attrs.get("unit")
    unit = re.sub(r"(?<=meter|metre)s$", "", str(stated or ""))
    if not unit and _PLAUSIBLE_UM[0] < step < _PLAUSIBLE_UM[1] and (step != 1 or coordinate.dtype.kind == "f"):
        unit = "um"
    return step, unit if unit and np.ptp(steps) <= _EVEN * step else None
