"""Save a z, y, x array with its spacing in µm in every format that can be written.

``WRITERS[kind](folder, voxels, spacing)`` returns the path to open. Voxels are uint8, uint16 or float32.
"""

import functools
import shutil
from pathlib import Path

import h5py
import numpy as np
import tifffile
import zarr
from pylibCZIrw import czi


def write_zarr(folder, voxels, spacing, **layout):
    attributes = {"element_size_um": list(spacing)}
    zarr.create_array(folder / "plain.zarr", data=voxels, chunks=(8, 32, 32), attributes=attributes, **layout)
    return folder / "plain.zarr"


def write_ome_zarr(path, voxels, axes, scale, *, version="0.5", unit="micrometer", channels=(), levels=1, **layout):
    """Write an image of any axes. Each further level halves the last two."""
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    scales = [[*scale[:-2], *(size * 2**level for size in scale[-2:])] for level in range(levels)]
    ome = {
        "multiscales": [
            {
                "axes": [{"name": axis, **kinds.get(axis, {"type": "space", "unit": unit})} for axis in axes],
                "datasets": [
                    {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": sizes}]}
                    for level, sizes in enumerate(scales)
                ],
            }
        ],
        "omero": {"channels": [{"label": name} for name in channels]},
    }
    attributes, zarr_format = ({"ome": {"version": version, **ome}}, 3) if version == "0.5" else (ome, 2)
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    for level in range(levels):
        group.create_array(str(level), data=voxels[..., :: 2**level, :: 2**level], **layout)
    return path


def _ome_zarr(folder, voxels, spacing, **options):
    return write_ome_zarr(folder / "image.ome.zarr", voxels, "zyx", spacing, chunks=(8, 32, 32), levels=2, **options)


def write_zip(folder, voxels, spacing):
    store = _ome_zarr(folder, voxels, spacing)
    archive = shutil.make_archive(store, "zip", folder, store.name)
    shutil.rmtree(store)
    return Path(archive)


def write_imagej(folder, voxels, spacing, name="imagej.tif"):
    metadata = {"axes": "ZYX"[-voxels.ndim :], "spacing": spacing[0], "unit": "um"}
    resolution = (1 / spacing[2], 1 / spacing[1])
    tifffile.imwrite(folder / name, voxels, imagej=True, resolution=resolution, metadata=metadata)
    return folder / name


def write_ome_tiff(folder, voxels, spacing, **options):
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", spacing, strict=True)}
    metadata = {"axes": "ZYX", **sizes}
    tifffile.imwrite(folder / "image.ome.tif", voxels, photometric="minisblack", metadata=metadata, **options)
    return folder / "image.ome.tif"


def write_slices(folder, voxels, spacing):
    (folder / "slices").mkdir()
    for z, plane in enumerate(voxels):
        write_imagej(folder / "slices", plane, spacing, f"plane {z}.TIF")
    return folder / "slices"


def write_czi(folder, voxels, spacing):
    with czi.create_czi(str(folder / "image.czi"), compression_options="zstd1:") as file:
        for z, plane in enumerate(voxels):
            file.write(np.ascontiguousarray(plane[..., None]), plane={"Z": z, "C": 0, "T": 0})
        file.write_metadata(**{f"scale_{axis}": size * 1e-6 for axis, size in zip("zyx", spacing, strict=True)})
    return folder / "image.czi"


def write_hdf5(folder, voxels, spacing):
    with h5py.File(folder / "image.h5", "w") as file:
        file.create_dataset("volume/raw", data=voxels, compression="gzip").attrs["element_size_um"] = spacing
    return folder / "image.h5"


def write_ims(folder, voxels, spacing):
    def annotate(group, **attributes):
        for name, value in attributes.items():
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    with h5py.File(folder / "image.ims", "w") as file:
        channel = file.create_group("DataSet/ResolutionLevel 0/TimePoint 0/Channel 0")
        padded = np.pad(voxels, [(0, -size % 16) for size in voxels.shape])
        channel.create_dataset("Data", data=padded, chunks=(16, 16, 16), compression="gzip")
        image = file.create_group("DataSetInfo/Image")
        for number, axis, size, step in zip((2, 1, 0), "ZYX", voxels.shape, spacing, strict=True):
            annotate(channel, **{f"ImageSize{axis}": size})
            annotate(image, Unit="um", **{f"ExtMin{number}": 10, f"ExtMax{number}": 10 + size * step})
    return folder / "image.ims"


WRITERS = {
    "zarr 2": functools.partial(write_zarr, zarr_format=2),
    "zarr 3": write_zarr,
    "OME-Zarr 0.4": functools.partial(_ome_zarr, version="0.4"),
    "OME-Zarr 0.5": _ome_zarr,
    "sharded OME-Zarr": functools.partial(_ome_zarr, shards=(16, 64, 64)),
    "zipped OME-Zarr": write_zip,
    "ImageJ": write_imagej,
    "OME-TIFF": write_ome_tiff,
    "BigTIFF": functools.partial(write_ome_tiff, bigtiff=True, tile=(32, 32), compression="zlib"),
    "slices": write_slices,
    "CZI": write_czi,
    "HDF5": write_hdf5,
    "IMS": write_ims,
}
