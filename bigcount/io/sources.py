"""Open whatever the user gave as a volume."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr

from bigcount.errors import BigcountError
from bigcount.io.tiff_reader import read_tiff
from bigcount.io.volume import Image, Volume, to_volume, unreadable
from bigcount.io.zarr_reader import assumed_axes, describe_zarr, is_zarr, local_path, read_zarr


def open_volume(source: Any, channel: str | int | None = None) -> Volume:
    """Open a path, or a NumPy, zarr or dask array, without reading its voxels."""
    if isinstance(source, zarr.Array | zarr.Group):
        source = local_path(source) or source
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(np.float32), np.nan)
    if isinstance(source, str | os.PathLike):
        if "://" in str(source):
            raise BigcountError(f"{source} is not on a local disk; download it, or pass an open zarr array in Python.")
        return to_volume(_read(Path(source)), channel, stored=True)
    if isinstance(source, zarr.Array | zarr.Group):
        return to_volume(describe_zarr(str(source.store_path), source), channel, stored=True)
    if isinstance(source, np.ndarray) or (dask.base.is_dask_collection(source) and hasattr(source, "chunksize")):
        if np.isnan(source.shape).any():
            raise BigcountError("The dask array's size is unknown; call its compute_chunk_sizes() first.")
        chunks = getattr(source, "chunksize", (1,) * source.ndim)
        return to_volume(Image("The array", source, assumed_axes(source.ndim), chunks), channel, stored=False)
    raise BigcountError(f"Cannot count a {type(source).__name__}; give a path, or a NumPy, zarr or dask array.")


def _read(path: Path) -> Image:
    try:
        if not path.exists():
            raise BigcountError(f"{path} does not exist; check the path.")
        if is_zarr(path):
            return read_zarr(path)
        if path.is_file():
            with path.open("rb") as file:
                if file.read(2) in (b"II", b"MM"):
                    return replace(read_tiff(path), paths=(path.resolve(),))
    except BigcountError:
        raise
    except Exception as error:  # broken metadata makes a parser raise almost anything
        raise unreadable(str(path), error) from error
    remedy = "unzip it" if path.suffix.lower() == ".zip" else "convert it to one of those"
    remedy = "name one of those, or join its slices into a stack" if path.is_dir() else remedy
    raise BigcountError(f"{path} is not a zarr array, an OME-Zarr image or a TIFF stack; {remedy}.")
