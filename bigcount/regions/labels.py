"""Open a label volume, or a flat mask that stands for every plane."""

from dataclasses import replace
from typing import Any

import numpy as np

from bigcount.errors import BigcountError
from bigcount.geometry import Box, as_shape
from bigcount.io.image import Image, Level
from bigcount.io.selection import Selection, select_volumes, size_along, spatial_shape
from bigcount.io.sources import open_source
from bigcount.io.volume import Volume, refusing_damage
from bigcount.regions.runs import find_runs, require_labels

_SAMPLE = (32, 512, 512)


def open_labels(given: Any) -> tuple[Volume, bool]:
    """Return the labels, and whether they are flat."""
    if not isinstance(given, str) and not any(hasattr(given, name) for name in ("__fspath__", "shape", "store")):
        raise BigcountError(f"regions is a {type(given).__name__}; give a path, or a NumPy, zarr or dask array.")
    source = open_source(given)
    if source.path is None and not isinstance(given, str):
        source = replace(source, name="The array of regions")
    scene = source.scenes[0]
    with refusing_damage(source.name):
        image = scene.open()
        sizes = {"images": len(source.scenes), "channels or colours": size_along(image, "c")}
        sizes |= {"time points": size_along(image, "t"), "volumes on an unnamed axis": size_along(image, "?")}
        if several := [f"{size} {kind}" for kind, size in sizes.items() if size > 1]:
            raise BigcountError(f"{source.name} has {several[0]}; give --regions one volume of ids, as z, y, x.")
        depth, *field = spatial_shape(image, image.level)
        if flat := depth == 1 and min(field) > 1:
            image = _as_stack(image)
        (labels,) = select_volumes(source, scene, image, Selection())
    # Most wrong files show in a sample, and then nothing is counted in vain.
    start = np.maximum(np.subtract(labels.shape, _SAMPLE) // 2, 0)
    middle = Box(as_shape(start), as_shape(start + _SAMPLE)).intersect(Box.of(labels.shape))
    runs = find_runs(labels.name, np.asarray(labels.voxels[middle.slices])[: 1 if flat else None])
    require_labels(labels.name, int(np.count_nonzero(runs.ids)), runs.grain())
    return labels, flat


def _as_stack(image: Image) -> Image:
    """Show a plane twice, which is the least that makes a volume, without a second copy."""
    level = image.levels[image.level]
    sizes = zip(image.axes, level.array.shape, strict=True)
    plane = np.asarray(level.array[tuple(slice(0, size) if axis in "yx" else 0 for axis, size in sizes)])
    axes = "z" + "".join(axis for axis in image.axes if axis in "yx")
    return Image([Level(np.broadcast_to(plane, (2, *plane.shape)), ((1, "um"), *level.steps[1:]))], axes)
