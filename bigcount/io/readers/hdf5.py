"""HDF5 files: Imaris IMS, BigDataViewer, and plain datasets as ilastik and Fiji write them."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from bigcount.io.image import (
    FileArray,
    FileState,
    Image,
    Index,
    Level,
    Position,
    Region,
    Scene,
    assemble,
    axis_letter,
    error_context,
    library,
    plain_image,
    stat_files,
    to_ranges,
)


@dataclass(frozen=True)
class Hdf5Array(FileArray):
    """One dataset, or one for each time point and channel."""

    template: str  #: the dataset's name, with a ``{}`` for each leading axis
    numbers: tuple[range | tuple[int, ...], ...] = ()  #: what takes their places

    def __getitem__(self, index: Index) -> NDArray[Any]:
        def read(position: Position, region: Region) -> Any:
            with error_context(f"dataset {self._name(position)}"):
                dataset = file[self._name(position)]
                for source in _sources(dataset):
                    source.stat()  # a virtual dataset reads a lost file as its fill value
                return dataset[region]

        with _open(self.path) as file:
            return assemble(index, self.dtype, len(self.numbers), read)

    def listing(self, index: Index) -> Iterable[FileState]:
        with _open(self.path) as file:
            datasets = [file[self._name(at)] for at in itertools.product(*to_ranges(index)[: len(self.numbers)])]
            paths = {self.path, *itertools.chain(*map(_holders, datasets))}
        return stat_files(map(str, paths))

    def _name(self, position: Position) -> str:
        numbers = [numbers[at] for numbers, at in zip(self.numbers, position, strict=True)]
        return self.template.format(*numbers) if numbers else self.template


def read_hdf5(path: Path) -> list[Scene]:
    """Return an Imaris file's image, or a scene for each BigDataViewer setup or each dataset of numbers."""
    path = path.parent.resolve() / path.name  # the files that it links to lie beside it, even if it is a link itself
    with _open(path) as file:
        if "DataSet/ResolutionLevel 0" in file:
            return [Scene.of(_read_imaris(path, file))]
        if setups := [name for name in file if re.fullmatch(r"s\d+", name) and f"{name}/resolutions" in file]:
            return [_read_bigdataviewer(path, file, setup) for setup in setups]
        found = [
            (name, node) for name, node in _walk(file) if getattr(node, "ndim", 0) > 1 and node.dtype.kind in "buif"
        ]
        # Beside a volume, arrays of two axes are tables and previews.
        found = [(name, node) for name, node in found if node.ndim > 2] or found
        return [Scene.of(_read_dataset(path, name, dataset), name) for name, dataset in found]


def linked_files(path: Path) -> list[Path]:
    """Return the other files in which an HDF5 file keeps its voxels."""
    linked: list[Path] = []

    def note(name: str, link: Any) -> None:
        if hasattr(link, "filename"):
            linked.append(path.parent / link.filename)
        elif hasattr(node := file.get(name), "is_virtual"):
            linked.extend(_sources(node))

    with _open(path) as file:
        file.visititems_links(note)
    return linked


def _open(path: Path) -> Any:
    """Open a file for one read. That costs little, since HDF5 loads only the part of an index that it needs."""
    h5py, _ = (library(path, module, "h5py hdf5plugin") for module in ("h5py", "hdf5plugin"))
    return h5py.File(path, "r")


def _sources(dataset: Any) -> list[Path]:
    names = [source.file_name for source in dataset.virtual_sources()] if dataset.is_virtual else []
    names += [name for name, _, _ in dataset.external or ()]
    return [Path(dataset.file.filename).parent / name for name in names if name != "."]


def _holders(dataset: Any) -> list[Path]:
    paths = [Path(dataset.file.filename), *_sources(dataset)]
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        with _open(paths[0] if source.file_name == "." else paths[0].parent / source.file_name) as file:
            paths += _holders(file[source.dset_name])
    return paths


def _walk(group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every dataset. Unlike h5py's own visit, this follows links to other files."""
    for name in group:
        with error_context(f"the link {prefix}{name}"):
            node = group[name]
        if not hasattr(node, "keys"):
            yield prefix + name, node
        elif node not in above:
            yield from _walk(node, f"{prefix}{name}/", (*above, group, node))


def _to_array(path: Path, dataset: Any, template: str, *numbers: range | tuple[int, ...]) -> Hdf5Array:
    chunks = (1,) * len(numbers) + (dataset.chunks or (1,) * dataset.ndim)
    return Hdf5Array((*map(len, numbers), *dataset.shape), dataset.dtype, chunks, path, template, numbers)


def _read_dataset(path: Path, name: str, dataset: Any) -> Image:
    tags = json.loads(dataset.attrs["axistags"])["axes"] if "axistags" in dataset.attrs else None
    axes = "".join(map(axis_letter, [tag["key"] for tag in tags] if tags else [axis.label for axis in dataset.dims]))
    return plain_image(_to_array(path, dataset, name), dataset.attrs, axes)


def _text(node: Any, name: str) -> str:
    """Read an attribute as Imaris writes it: an array of single characters."""
    value = node.attrs.get(name, "") if node is not None else ""
    if isinstance(value, str):
        return value
    raw = np.asarray(value).tobytes().rstrip(b"\0")
    with contextlib.suppress(UnicodeDecodeError):
        return raw.decode()
    return raw.decode("latin-1")


def _read_imaris(path: Path, file: Any) -> Image:
    def numbered(group: str) -> range:
        return range(len(file[group]))

    times, channels = numbered("DataSet/ResolutionLevel 0"), numbered("DataSet/ResolutionLevel 0/TimePoint 0")
    about = functools.partial(_text, file.get("DataSetInfo/Image"))
    extents = [float(about(f"ExtMax{axis}") or 0) - float(about(f"ExtMin{axis}") or 0) for axis in (2, 1, 0)]
    levels = []
    for level in numbered("DataSet"):
        template = f"DataSet/ResolutionLevel {level}/TimePoint {{}}/Channel {{}}"
        first = file[template.format(0, 0)]
        array = _to_array(path, first["Data"], f"{template}/Data", times, channels)
        # Datasets are padded to whole chunks.
        shape = [int(_text(first, f"ImageSize{axis}")) for axis in "ZYX"]
        steps = tuple((e / size, about("Unit") or "um") if e else None for e, size in zip(extents, shape, strict=True))
        levels.append(Level(replace(array, shape=(len(times), len(channels), *shape)), steps))
    return Image(levels, "tczyx", [_text(file.get(f"DataSetInfo/Channel {index}"), "Name") for index in channels])


def _read_bigdataviewer(path: Path, file: Any, setup: str) -> Scene:
    times = tuple(sorted(int(name[1:]) for name in file if re.fullmatch(r"t\d+", name) and setup in file[name]))
    xml = path.with_suffix(".xml")
    root = ElementTree.parse(xml).getroot() if xml.is_file() else ElementTree.Element("SpimData")
    about = f".//ViewSetup[id='{int(setup[1:])}']"
    sizes, unit = root.findtext(f"{about}/voxelSize/size", "").split(), root.findtext(f"{about}/voxelSize/unit")
    levels = []
    for level, factors in enumerate(file[f"{setup}/resolutions"]):
        template = f"t{{:05}}/{setup}/{level}/cells"
        array = _to_array(path, file[template.format(times[0])], template, times)
        steps = [(float(size) * float(factor), unit) for size, factor in zip(sizes, factors, strict=False)]
        # It stores unsigned voxels as signed ones, which are all that Java has.
        array = replace(array, dtype=np.dtype("u2")) if array.dtype.str[1:] == "i2" else array
        levels.append(Level(array, tuple(steps[::-1]) or (None,) * 3))
    return Scene.of(Image(levels, "tzyx"), root.findtext(f"{about}/name") or setup)
