"""Leica LIF files. liffile finds the images, whose voxels lie uncompressed."""

import functools
from pathlib import Path
from typing import Any

from bigcount.io.image import AxisSpacing, Image, Level, RawArray, Scene, library, split_scenes, to_axes

_DESCRIPTION = "Data/Image/ImageDescription"


def read_lif(path: Path) -> list[Scene]:
    """Return a scene for each image of a LIF file, or for each tile of a mosaic."""
    scenes = []
    with library(path, "liffile", "liffile").LifFile(path) as file:
        images = [image for image in file.images if not image.is_flim]  # lifetimes are stored photon by photon
        for image in images:
            try:
                tiles = [f"tile {index}" for index in range(image.sizes.get("M", 0))]
                scenes += split_scenes(_read_image(path, image), image.path if images[1:] else None, tiles)
            except (ValueError, EOFError) as error:  # the other images are as good as ever
                scenes.append(Scene(functools.partial(_raise, error), image.path))
    return scenes


def _raise(error: Exception) -> Image:
    raise error


def _read_image(path: Path, image: Any) -> Image:
    block, axes = image.memory_block, to_axes(image.dims, "M")
    stored = image._shape_stored or image.shape  # rows of colour images are padded
    if block.offset <= 0 or block.size < image.nbytes:
        raise EOFError("planes are missing")
    array = RawArray.of(path, block.offset, image.shape, image.dtype, stored[max(axes.find("y"), 0) :])
    channels = image.xml_element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    names = [
        channel.findtext("ChannelProperty[Key='DyeName']/Value") or channel.get("LUTName", "")
        for channel in sorted(channels, key=lambda channel: int(channel.get("BytesInc", 0)))
    ]
    return Image([Level(array, tuple(_step(image, number) for number in (3, 2, 1)))], axes, names)


def _step(image: Any, number: int) -> AxisSpacing:
    axis = image.xml_element.find(f"{_DESCRIPTION}/Dimensions/DimensionDescription[@DimID='{number}']")
    if axis is None or (count := int(axis.get("NumberOfElements"))) < 2:
        return None
    return float(axis.get("Length")) / (count - 1), axis.get("Unit")  # from the first voxel's centre to the last's
