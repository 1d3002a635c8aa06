"""Zeiss CZI files, through pylibCZIrw, which puts the tiles of a mosaic together."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from bigcount.io.image import (
    FileArray,
    Image,
    Index,
    Level,
    Position,
    Region,
    Scene,
    assemble,
    error_context,
    kept_open,
    library,
)

_DTYPES = {"Gray8": "u1", "Gray16": "u2", "Gray32Float": "f4", "Bgr24": "u1", "Bgr48": "u2", "Bgr96Float": "f4"}
Coordinates = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class _Tile:
    plane: Position  #: t, c, z
    corner: tuple[int, int]  #: y, x
    size: tuple[int, int]
    pixels: str


@dataclass(frozen=True)
class CziArray(FileArray):
    """One scene, along t, c, z, y, x and a colour's samples."""

    scene: Coordinates  #: on all other axes of the file
    start: Position  #: the file's own t, c, z, y, x of the first voxel

    def __getitem__(self, index: Index) -> NDArray[Any]:
        reader, scenes = kept_open(_open, self.path)
        others, stored = dict(self.scene), scenes[self.scene]
        scene = others.pop("S", None)

        def read(position: Position, region: Region) -> Any:
            t, c, z = plane = tuple(at + first for at, first in zip(position, self.start, strict=False))
            y, x, samples = region
            roi = (self.start[4] + x.start, self.start[3] + y.start, x.stop - x.start, y.stop - y.start)
            with error_context(f"the plane at t {t}, c {c}, z {z}"):
                if plane not in stored:  # the library would return its background
                    raise EOFError("it is not in the file")
                return reader.read(roi, {**others, "T": t, "C": c, "Z": z}, scene)[..., samples]

        return assemble(index, self.dtype, 3, read)


def read_czi(path: Path) -> list[Scene]:
    """Return the scenes of a CZI file."""
    reader, scenes = kept_open(_open, path.resolve())
    root = ElementTree.fromstring(reader.raw_metadata)
    metres = [float(root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") or 0) for axis in "ZYX"]
    steps = tuple((size, "m") if size else None for size in metres)
    dimensions = "Metadata/Information/Image/Dimensions"
    names = [c.get("Name") or c.findtext("Fluor", "") for c in root.iterfind(f"{dimensions}/Channels/Channel")]
    # Views, illuminations, rotations and phases show one sample again, so each is a scene of its own.
    varying = [axis for axis in "VIRH" if len({dict(key).get(axis) for key in scenes}) > 1]
    found = []
    for key in sorted(scenes):
        array, at = _to_array(path.resolve(), key, list(itertools.chain(*scenes[key].values()))), dict(key)
        channels = list("BGR") if array.shape[-1] == 3 else names[array.start[1] :][: array.shape[1]]
        about = root.find(f"{dimensions}/S/Scenes/Scene[@Index='{at.get('S')}']")
        about = ElementTree.Element("Scene") if about is None else about
        name = " ".join([about.get("Name") or str(at.get("S", 0)), *(f"{axis}{at[axis]}" for axis in varying)])
        well = next((s.get("Name") for s in about.iter("Shape") if re.fullmatch(r"[A-Z]+\d+", s.get("Name", ""))), None)
        found.append(Scene.of(Image([Level(array, steps)], "tczyxc", channels), name, well))
    return found


def _open(path: Path) -> tuple[Any, dict[Coordinates, dict[Position, list[_Tile]]]]:
    """Return the file's reader, which threads may share, and each scene's tiles by their plane."""
    reader = library(path, "pylibCZIrw.czi", "pylibCZIrw").CziReader(str(path))
    scenes: dict[Coordinates, dict[Position, list[_Tile]]] = defaultdict(dict)

    def note(_number: int, block: Any) -> bool:
        at, box = block.coordinate.to_dict(), block.logicalRect
        tile = _Tile(tuple(at.pop(axis, 0) for axis in "TCZ"), (box.y, box.x), (box.h, box.w), block.pixelType.name)
        key = tuple(sorted(at.items(), key=lambda item: (item[0] != "S", item)))
        scenes[key].setdefault(tile.plane, []).append(tile)
        return True

    reader.enumerate_subblocks_subset(note, only_layer0=True)
    return reader, dict(scenes)


def _to_array(path: Path, scene: Coordinates, tiles: list[_Tile]) -> CziArray:
    starts = np.array([tile.plane + tile.corner for tile in tiles])
    sizes = np.array([(1, 1, 1, *tile.size) for tile in tiles])
    start, pixels = starts.min(axis=0), {tile.pixels for tile in tiles}
    samples = 3 if any(name.startswith("Bgr") for name in pixels) else 1
    shape, chunks = (*((starts + sizes).max(axis=0) - start).tolist(), samples), (*sizes.max(axis=0).tolist(), samples)
    dtype = np.result_type(*(np.dtype(_DTYPES[name]) for name in pixels))
    return CziArray(shape, dtype, chunks, path, scene, tuple(start.tolist()))
