"""Plain zarr arrays, and OME-Zarr 0.4 and 0.5: images, plates and the series of bioformats2raw."""

from __future__ import annotations

import functools
import itertools
import math
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.buffer import Buffer

from bigcount.errors import BigcountError
from bigcount.io.image import (
    FileState,
    Image,
    Index,
    Level,
    Scene,
    StoredArray,
    axis_letter,
    error_context,
    plain_image,
    to_ranges,
)
from bigcount.io.readers.zarr_direct import DirectArray, blosc_size
from bigcount.io.readers.zarr_stores import METADATA_FILES, CheckedStore, ChunkKeys, Folder, Remote, StoreLocation, Zip
from bigcount.io.remote import file_system, refusal

_AXIS_OF_TYPE = {"channel": "c", "time": "t"}


def is_zarr(path: Path) -> bool:
    """Tell whether a folder is a zarr array or group."""
    return any((path / name).is_file() for name in METADATA_FILES)


def read_zarr(path: Path) -> list[Scene]:
    """Return the scenes of a zarr array or group in a folder."""
    # It may be one level of an OME-Zarr image, whose axes and spacing are in a group above.
    place = path.resolve()
    root = [place, *itertools.takewhile(is_zarr, place.parents)][-1]
    return read_node(str(path), Folder(root), "/".join(place.relative_to(root).parts))


def zipped_root(path: Path) -> str | None:
    """Return where in a zip file its zarr hierarchy starts, or None if it has none."""
    with zipfile.ZipFile(path) as archive:
        folders = [name.rpartition("/")[0] for name in archive.namelist() if name.rpartition("/")[2] in METADATA_FILES]
    root = min(folders, key=len, default="")
    if root and not all(f"{folder}/".startswith(f"{root}/") for folder in folders):
        raise BigcountError(f"{path} holds several zarr stores; unzip it.")
    return root if folders else None


def read_zipped(path: Path) -> list[Scene]:
    """Return the scenes of the zarr store in a zip file."""
    if (root := zipped_root(path)) is None:
        raise BigcountError(f"{path} is a zip file that holds no zarr array or OME-Zarr image; unzip it.")
    return read_node(str(path), Zip(path.resolve()), root)


def read_url(url: str) -> list[Scene]:
    """Return the scenes of the zarr array or group at a URL."""
    file_system(url)  # refuses a URL with credentials before any message can quote it
    parent, _, last = url.rstrip("/").rpartition("/")
    try:
        if isinstance(_open_node(Remote(url), ""), zarr.Array) and not parent.endswith("/"):
            return read_node(url, Remote(parent), last)  # it may be a level, as above
        return read_node(url, Remote(url), "")
    except OSError as error:
        raise refusal(url, error) from None


def read_node(name: str, place: StoreLocation, key: str) -> list[Scene]:
    """Return the scenes of the array, image, well, plate or series at a store's ``key``. ``name`` is for messages."""
    node = _open_node(place, key)
    if isinstance(node, zarr.Array):
        return [Scene.of(_as_level(name, place, key) or _read_plain(place, node))]
    ome = _ome(node)

    def scene(path: str, label: str, well: str | None = None) -> Scene:
        return Scene(lambda: _read_ome(name, place, _open_node(place, f"{key}/{path}")), label, well)

    def well_scenes(path: str) -> list[Scene]:
        well = path.replace("/", "")
        try:
            images = _ome(node[path])["well"]["images"]
        except (KeyError, ValueError):
            return [Scene(functools.partial(_refuse_well, name, well), well=well)]
        return [scene(f"{path}/{image['path']}", image["path"], well) for image in images]

    if "plate" in ome:
        return [found for well in ome["plate"]["wells"] for found in well_scenes(well["path"])]
    if "well" in ome:
        return [scene(image["path"], image["path"]) for image in ome["well"]["images"]]
    if ome.get("multiscales"):
        return [Scene.of(_read_ome(name, place, node))]
    if "bioformats2raw.layout" in ome:
        listed = _ome(node["OME"]).get("series") if "OME" in node else None
        series = listed or itertools.takewhile(node.__contains__, map(str, itertools.count()))
        return [scene(path, path) for path in series]
    members = sorted(member for member in node if member != "OME")
    if len(members) != 1:
        inside = f"add one of {', '.join(members[:10])} to the path" if members else "give one that holds a volume"
        raise BigcountError(f"{name} is a zarr group, not one image; {inside}.")
    return read_node(f"{name}/{members[0]}", place, f"{key}/{members[0]}".lstrip("/"))


def _open_node(place: StoreLocation, key: str) -> Any:
    store = CheckedStore(place.store())
    try:
        return zarr.open_array(store, path=key, mode="r")
    except (zarr.errors.NodeNotFoundError, zarr.errors.NodeTypeValidationError):
        # Consolidated metadata may be older than the arrays.
        return zarr.open_group(store, path=key, mode="r", use_consolidated=False)


def _refuse_well(name: str, well: str) -> Image:
    raise BigcountError(f"{name} lists well {well}, which is missing or damaged; copy or export the plate again.")


def _as_level(name: str, place: StoreLocation, key: str) -> Image | None:
    """Return the OME-Zarr image of which an array is a level, if there is one."""
    for parent in PurePosixPath(key).parents:
        try:
            group = _open_node(place, "/".join(parent.parts))
        except (FileNotFoundError, PermissionError, ValueError):
            break
        paths = [level["path"] for level in (_ome(group).get("multiscales") or [{}])[0].get("datasets", ())]
        if (path := str(PurePosixPath(key).relative_to(parent))) in paths:
            return _read_ome(name, place, group, paths.index(path))
    return None


def _read_plain(place: StoreLocation, array: zarr.Array[Any]) -> Image:
    attributes: Any = array.attrs
    stated = getattr(array.metadata, "dimension_names", None)
    axes = "".join(map(_axis, stated or attributes.get("_ARRAY_DIMENSIONS") or attributes.get("axes") or ()))
    return plain_image(ZarrArray.of(place, array), attributes, axes)


def _axis(stated: Any) -> str:
    """Return the letter of an axis that is given by its name, or as OME-Zarr describes one."""
    if isinstance(stated, dict):
        return _AXIS_OF_TYPE.get(stated.get("type", "")) or axis_letter(stated.get("name"))
    return axis_letter(stated)


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _read_ome(name: str, place: StoreLocation, group: zarr.Group, level: int = 0) -> Image:
    multiscale = _ome(group)["multiscales"][0]
    datasets = multiscale["datasets"]
    # Stores are often copied without their coarser levels.
    found: list[Any] = [group[dataset["path"]] for dataset in datasets[: level + 1]]
    found += itertools.takewhile(lambda a: a is not None, (group.get(d["path"]) for d in datasets[level + 1 :]))
    arrays = [array for array in found if isinstance(array, zarr.Array)]
    if len(arrays) < len(found) or "coordinateSystems" in multiscale:
        raise BigcountError(f"{name} is not OME-Zarr 0.4 or 0.5; convert it to one of those.")
    described = [{"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx"[-arrays[0].ndim :])]
    axes = "".join(map(_axis, described))

    levels = []
    for array, dataset in zip(arrays, datasets, strict=False):
        scale = np.ones(array.ndim)
        for holder in (dataset, multiscale):
            for transform in holder.get("coordinateTransformations") or ():
                scale *= transform.get("scale", 1)
        steps = {axis: (float(size), a.get("unit")) for axis, size, a in zip(axes, scale, described, strict=True)}
        levels.append(Level(ZarrArray.of(place, array), tuple(map(steps.get, "zyx"))))
    channels = (_ome(group).get("omero") or {}).get("channels", ())
    return Image(levels, axes, [str(channel.get("label") or "") for channel in channels], level)


@dataclass(frozen=True)
class ZarrArray(StoredArray):
    """A zarr array that is opened for each read, and whose damaged chunks are refused by name."""

    place: StoreLocation
    key: str
    zarr_format: Literal[2, 3]
    pieces: tuple[int, ...]  #: the shape of what one key holds: a shard, or else a chunk
    first_key: str  #: such as ``c/0/0/0`` or ``0.0.0``
    opening: str  #: "blosc" or "index" where what a key holds opens with its own size

    @classmethod
    def of(cls, place: StoreLocation, array: zarr.Array[Any]) -> ZarrArray:
        """Describe an open array of the store at ``place``."""
        metadata, pieces = array.metadata, array.shards or array.chunks
        first_key = metadata.encode_chunk_key((0,) * array.ndim)
        stored = (place, array.path, metadata.zarr_format, pieces, first_key, _opening(array))
        return cls(array.shape, array.dtype, array.chunks, *stored)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        if (voxels := self._read_directly(index)) is not None:
            return voxels
        array = self._open()
        try:
            voxels = _read(array, index)
        except MemoryError:
            raise
        except Exception:
            self._read_singly(array, index)
            raise
        self._open()  # to zarr, a store that has gone meanwhile is one whose chunks are all empty
        return voxels

    def is_visible(self) -> bool:
        return bool(self._open().shape)

    def listing(self, index: Index) -> Iterable[FileState] | None:
        self._open()
        metadata = self._metadata_stamp()
        chunks = self.place.chunks(self._keys(index))
        return None if metadata is None or chunks is None else itertools.chain(metadata, chunks)

    def is_blank(self, index: Index) -> bool:
        chunks = self.place.chunks(self._keys(index))
        return chunks is not None and not any(chunks) and self.is_visible()

    def _read_directly(self, index: Index) -> NDArray[Any] | None:
        if not isinstance(self.place, Folder):
            return None
        try:
            before = self._metadata_stamp()
            direct = _direct(self, self.place.root, before)
            voxels = direct[index] if direct else None
            return voxels if self._metadata_stamp() == before else None
        except MemoryError:
            raise
        except Exception:  # each codec raises its own kind
            return None

    def _metadata_stamp(self) -> tuple[FileState, ...] | None:
        entries = self.place.stat(self._within("zarr.json" if self.zarr_format == 3 else ".zarray"))
        return None if entries is None else tuple(entries)

    def _open(self) -> zarr.Array[Any]:
        try:
            store = CheckedStore(self.place.store(), self._stated_size)
            array = zarr.open_array(store, path=self.key, mode="r", zarr_format=self.zarr_format)
        except (FileNotFoundError, zarr.errors.NodeNotFoundError) as error:
            raise FileNotFoundError(str(error) if type(error) is FileNotFoundError else "it is not there") from None
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise FileNotFoundError("another array is in its place")
        return array

    def _stated_size(self, key: str, value: Buffer) -> int:
        """Return the size that a chunk or a shard says it has."""
        if not self.opening or not key[-1].isdigit():
            return 1
        content = value.as_numpy_array()
        if self.opening == "blosc":
            return blosc_size(content[:16].tobytes())
        count = math.prod(self.pieces) // math.prod(self.chunks)
        index = content[: 16 * count].view("<i8").reshape(count, 2)  # offsets and sizes, or -1 for an absent chunk
        return int(index.sum(axis=1).max())

    def _within(self, name: str) -> str:
        return f"{self.key}/{name}".lstrip("/")

    def _keys(self, index: Index) -> ChunkKeys:
        spans = zip(to_ranges(index), self.pieces, strict=True)
        ranges = [range(span.start // size, -(-span.stop // size)) for span, size in spans]
        return ChunkKeys(self._within(self.first_key.partition("0")[0]), self.first_key[-2], ranges)

    def _read_singly(self, array: zarr.Array[Any], index: Index) -> None:
        """Read the chunks again one by one, since zarr does not say which of them failed."""
        keys, kind = self._keys(index), "chunk" if self.pieces == self.chunks else "shard"
        for position in itertools.product(*keys.ranges):
            held = [(i * n, min(i * n + n, size)) for i, n, size in zip(position, self.pieces, self.shape, strict=True)]
            part = (slice(max(a, r.start), min(b, r.stop)) for (a, b), r in zip(held, to_ranges(index), strict=True))
            with error_context(f"{kind} {keys.key(position)}, which holds [{', '.join(f'{a}:{b}' for a, b in held)}]"):
                _read(array, tuple(part))


@functools.lru_cache(16)
def _direct(array: ZarrArray, root: Path, metadata_stamp: object) -> DirectArray | None:
    """Return the direct reader. It is kept until the metadata change, which take longer to parse than a box to read."""
    return DirectArray.of(root, array._open())


def _read(array: zarr.Array[Any], index: Index) -> NDArray[Any]:
    try:
        return np.asarray(array[index])
    except ExceptionGroup as group:  # from fetching the parts of a shard at once; its kind decides on a retry
        raise group.exceptions[0] from None


def _opening(array: zarr.Array[Any]) -> str:
    last: Any = getattr(array.metadata, "codecs", None) or array.compressors or [None]
    if array.shards:  # an index at the end is lost with the end, and that is noticed
        return "index" if last[-1].to_dict().get("configuration", {}).get("index_location") == "start" else ""
    return "blosc" if type(last[-1]).__name__.startswith("Blosc") else ""
