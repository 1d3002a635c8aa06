"""Cut the volumes that the user asked for out of a source's images."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from bigcount.errors import BigcountError
from bigcount.geometry import Box, Shape, as_lengths, as_shape
from bigcount.io.image import ForeignArray, Image, Level, Scene, StoredArray, to_micrometres
from bigcount.io.volume import LocalVoxels, StoredVoxels, View, Volume, read_errors
from bigcount.text import show

_STAINS = [
    "dapi",
    "hoe?chst|h33342|h33258",
    "h2[ab]v?|his2av?|histones?",
    "draq[ _-]?[57]",
    "[ty]o[ _-]?pro|toto|yoyo",
    "sytox|syto",
    "(?:sir|spy[0-9]*)[ _-]?dna|dna",
    "propidium|red[ _-]?dot|nuc[ _-]?(?:blue|red|green|spot|light)",
    "nuclei|nucleus|nuclear|nuc",
]
# A word also ends where lower case turns to upper, as in H2BmCherry or ConfocalDAPI.
_NUCLEAR = re.compile(
    rf"(?:(?<![^\W\d_])|(?<=[a-z]{{3}})(?=[A-Z]))(?i:{'|'.join(_STAINS)})(?:(?![^\W\d_])|(?=[em]?[CGRY]FP|m[A-Z]|td))"
)
# Antibodies and markers that only borrow such a word.
_BORROWERS = [
    "envelope|membrane|pore|lamin|speckle|damage|fish|mito|dna[ _-]?pk",
    "h2a[._ -]?x|phospho|acetyl|methyl|h[34][ _-]?[kst][0-9]|(?<![a-z])(?:p(?:s|ser|t|thr)[0-9]|ser10|ph3)",
    "ki[ _-]?67|pcna|(?<![a-z])(?:e|br|cl|i)du(?![a-z])",  # only in cells that divide
    "(?<![a-z])(?:anti|no|without)[ _-]",
]
_OTHER = re.compile("|".join(_BORROWERS), re.IGNORECASE)
_NUMBERED = re.compile(r"(?:c|ch|channel|w)[ _:-]?([0-9]+)", re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    """Which part of a source to read. None stands for all of it, or for what the file says."""

    channel: str | int | None = None
    scenes: Sequence[str | int] | None = None  #: names or indices, or wells such as A1
    timepoints: Sequence[int] | None = None
    box: Sequence[tuple[int | None, int | None]] | None = None  #: start and stop in z, y, x, in the level's voxels
    level: int | None = None
    axes: str | None = None  #: such as "czyx"; overrides the file


@dataclass(frozen=True)
class Source:
    """An opened file, folder, URL or array, with its scenes."""

    name: str  #: as the user gave it
    path: Path | None
    scenes: Sequence[Scene]

    def title(self, scene: Scene, timepoint: int | None = None) -> str:
        """Name a scene for messages, such as ``plate.zarr (well A1, time point 3)``."""
        parts = {"well": scene.well, "scene": scene.name, "time point": timepoint}
        said = ", ".join(f"{kind} {value}" for kind, value in parts.items() if value is not None)
        return f"{self.name} ({said})" if said else self.name

    def open_scene(self, scene: Scene, axes: str | None = None) -> Image:
        """Return a scene's image, with its axes named anew if ``axes`` is given."""
        with read_errors(name := self.title(scene)):
            return restate_axes(name, scene.open(), axes)


class SeveralChannelsError(BigcountError):
    """An image has several channels, and none was chosen."""


class NotAVolumeError(BigcountError):
    """An image has no depth."""


def name_scenes(scenes: Sequence[Scene]) -> list[Scene]:
    """Give scenes names that tell them apart, and none where their well, or the source, has only one."""
    if len({scene.well for scene in scenes}) == len(scenes):
        return [replace(scene, name=None) for scene in scenes]
    named = [replace(scene, name=scene.name or str(index)) for index, scene in enumerate(scenes)]
    uses = Counter((scene.well, scene.name) for scene in named)
    return [replace(s, name=f"{s.name} #{i}") if uses[s.well, s.name] > 1 else s for i, s in enumerate(named)]


def choose_scenes(source: Source, asked: Sequence[str | int] | None) -> list[Scene]:
    """Return the scenes that are asked for by name, well or index, or all of them, in the source's order."""
    if asked is None:
        return list(source.scenes)
    chosen: set[int] = set()
    for one in [part for text in _several(asked) for part in _split(source, text)]:
        found = [index for index, scene in enumerate(source.scenes) if isinstance(one, str) and _is_called(scene, one)]
        if not found and not (str(one).isdecimal() and int(one) < len(source.scenes)):
            labels = [scene.label for scene in source.scenes]
            listed = [f"{i} ({label})" if label not in ("", str(i)) else str(i) for i, label in enumerate(labels)]
            shown = ", ".join(listed if len(listed) <= 16 else [*listed[:15], f"and so on to {listed[-1]}"])
            raise BigcountError(f"{source.name} has no scene {one!r}; choose with --scene from {shown}.")
        chosen.update(found or [int(one)])
    return [source.scenes[index] for index in sorted(chosen)]


def _split(source: Source, asked: Any) -> list[Any]:
    """Split a list at its commas, unless it is the name of one scene."""
    if not isinstance(asked, str) or any(_is_called(scene, asked) for scene in source.scenes):
        return [asked]
    return [part.strip() for part in asked.split(",")]


def _several(asked: Any) -> list[Any]:
    return [asked] if isinstance(asked, str | Integral) else list(asked) or [asked]


def _is_called(scene: Scene, asked: str) -> bool:
    def plain(text: str) -> str:  # A1, a01 and A/1 are one well
        return re.sub(r"^([a-z]+)/?0*(?=\d)", r"\1", text.casefold())

    if scene.well is None:
        return scene.name is not None and asked.casefold() == scene.name.casefold()
    return plain(asked) in (plain(scene.well), plain(f"{scene.well}/{scene.name or 0}"))


def restate_axes(name: str, image: Image, stated: str | None) -> Image:
    """Name an image's axes anew: all of them, or only those that are longer than one."""
    if stated is None:
        return image
    shape, letters = image.levels[0].array.shape, stated.lower()
    dimensions = [i for i, size in enumerate(shape) if size > 1 or len(letters) == len(shape)]
    if len(letters) != len(dimensions) or len(set(letters) & set("tczyx")) != len(letters):
        raise BigcountError(
            f"--axes {stated} does not fit {name}, which measures {show(shape)}; "
            "give a different one of the letters t, c, z, y and x for each axis."
        )
    axes = "".join(dict(zip(dimensions, letters, strict=True)).get(i, "?") for i in range(len(shape)))
    before = dict(zip(axes, image.axes, strict=True))
    # A step belongs to the array's axis that it was measured along, whatever that is now called.
    levels = [
        Level(level.array, tuple(dict(zip("zyx", level.steps, strict=True)).get(before.get(a, "")) for a in "zyx"))
        for level in image.levels
    ]
    return replace(image, levels=levels, axes=axes, channels=image.channels if before.get("c", "c") == "c" else ())


def size_along(image: Image, axis: str, level: int = 0) -> int:
    """Return an image's size along the axis of a letter, or 1 if it has none."""
    sizes = zip(image.axes, image.levels[level].array.shape, strict=True)
    return max((int(size) for other, size in sizes if other == axis), default=1)


def spatial_shape(image: Image, level: int = 0) -> Shape:
    """Return the (z, y, x) shape of one level of an image."""
    return as_shape(size_along(image, axis, level) for axis in "zyx")


def channel_names(image: Image) -> list[str]:
    """Return the name of each channel, or its index where it has none."""
    count = size_along(image, "c")
    names = image.channels if len(image.channels) == count else [""] * count
    return [name or str(index) for index, name in enumerate(names)]


def require_volume(name: str, image: Image, level: int = 0) -> None:
    """Refuse an image that is not a series of volumes of numbers."""
    array = image.levels[level].array
    dtype = np.dtype(array.dtype)
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise BigcountError(f"{name} holds {dtype} values; give a volume of integers or floats of up to 64 bits.")
    sizes, spatial = list(zip(image.axes, array.shape, strict=True)), spatial_shape(image, level)
    if min(spatial) < 2 or 0 in array.shape:
        others = {"c": "channels or colours", "t": "time points"}
        labelled = [f"{size} {others[axis]}" for axis, size in sizes if axis in others and size > 1 and spatial[0] == 1]
        unnamed = [size for axis, size in sizes if axis not in "tczyx" and size > 1]
        if unnamed and len(sizes) > 2 and spatial[0] == 1:
            raise NotAVolumeError(
                f"{name} is not a 3D volume as it stands, since it measures {show(array.shape)} and no axis is known "
                "to be depth; if one is, name them all with --axes in count or convert, such as zyx or tzyx."
            )
        if labelled:
            raise NotAVolumeError(
                f"{name} is not a 3D volume, since its planes are labelled as {' and '.join(labelled)}; "
                "if they are depths, say so with --axes in count or convert."
            )
        raise NotAVolumeError(
            f"{name} is not a 3D volume (its axes are {image.axes or 'none'}, of size "
            f"{show(array.shape) or 1}); give a z-stack of several planes."
        )
    for axis, size in sizes:
        if size > 1 and (axis not in "tczyx" or sum(a == axis and n > 1 for a, n in sizes) > 1):
            raise BigcountError(
                f"{name} measures {show(array.shape)}, with an unnamed axis of size {size}; "
                "name its axes with --axes in count or convert, such as czyx or tzyx."
            )


def select_volumes(source: Source, scene: Scene, image: Image, selection: Selection) -> list[Volume]:
    """Return an image's volumes, one for each time point."""
    name = source.title(scene)
    stored_image, image = image, restate_axes(name, image, selection.axes)
    level = image.level if selection.level is None else selection.level
    _require_index(name, "level", "--level", level, len(image.levels))
    require_volume(name, image, level)
    array, steps = image.levels[level].array, image.levels[level].steps
    names, times = channel_names(image), size_along(image, "t")
    channel = choose_channel(name, names, selection.channel)
    timepoints = range(times) if selection.timepoints is None else _several(selection.timepoints)
    for timepoint in timepoints:
        _require_index(name, "time point", "--time", timepoint, times)

    levels = tuple(spatial_shape(image, index) for index in range(len(image.levels)))
    box = _choose_box(name, levels[level], selection.box)
    chunks = array.chunks if isinstance(array, StoredArray) else getattr(array, "chunksize", (1,) * len(array.shape))
    axes = "".join(axis if size > 1 else "?" for axis, size in zip(image.axes, array.shape, strict=True))
    known = list(filter(None, map(to_micrometres, steps)))
    spacing_um = as_lengths(known) if len(known) == 3 else None

    def all_channels(time: int) -> list[Volume]:
        each = (replace(selection, channel=index, timepoints=[time]) for index in range(len(names)))
        return [select_volumes(source, scene, stored_image, one)[0] for one in each]

    volumes = []
    for time in sorted(set(map(int, timepoints))):
        view = View(axes, tuple({"c": channel, "t": time}.get(axis, 0) for axis in axes), box)
        title = source.title(scene, time if times > 1 else None)
        volume = Volume(
            name=title,
            path=source.path,
            voxels=_voxels(title, array, view),
            shape=box.shape,
            dtype=np.dtype(array.dtype).newbyteorder("=") if isinstance(array, StoredArray) else np.dtype(array.dtype),
            chunks=as_shape(chunks[axes.index(axis)] for axis in "zyx"),
            channel=names[channel] if len(names) > 1 or any(image.channels) else None,
            spacing_um=spacing_um,
            spacing_is_partial=len(known) < 3 and any(step and step[0] != 1 for step in image.levels[0].steps),
            file_spacing_um=spacing_um,
            source=source.name,
            listed_as=source.name,
            well=scene.well,
            scene=scene.name,
            timepoint=time if times > 1 else None,
            origin=box.start,
            level=int(level),
            stated_axes=selection.axes,
            levels=levels,
            channel_index=channel,
            all_channels=functools.partial(all_channels, time),
        )
        volumes.append(volume)
    return volumes


def _voxels(name: str, array: Any, view: View) -> Any:
    if isinstance(array, StoredArray):
        return StoredVoxels(name, array.narrow(view.index()), view)
    return LocalVoxels(name, array, view) if isinstance(array, ForeignArray) else view.read(array, view.index())


def _require_index(name: str, kind: str, option: str, asked: object, count: int) -> None:
    if not isinstance(asked, Integral) or not 0 <= int(asked) < count:
        remedy = f"choose with {option} from 0 to {count - 1}" if count > 1 else f"leave {option} out, as it has only 0"
        raise BigcountError(f"{name} has no {kind} {asked!r}; {remedy}.")


def _choose_box(name: str, shape: Shape, asked: Any) -> Box:
    if asked is None:
        return Box.of(shape)
    try:
        spans = [(a or 0, size if b is None else b) for (a, b), size in zip(asked, shape, strict=True)]
        box = Box.spanning(spans)
    except (TypeError, ValueError):
        raise BigcountError(f"--box must be three pairs of start and stop, in z, y and x, not {asked!r}.") from None
    if box.spans != spans or box.intersect(Box.of(shape)) != box or min(box.shape) < 2:
        given, whole = (",".join(f"{a}:{b}" for a, b in each) for each in (spans, Box.of(shape).spans))
        raise BigcountError(f"--box {given} does not fit {name}; give at least two whole voxels a side within {whole}.")
    return box


def is_nuclear(name: str) -> bool:
    """Tell whether a channel is named for a nuclear stain.

    >>> [is_nuclear(name) for name in ("Hoechst 33342", "H2B-eGFP", "Nucleolin")]
    [True, True, False]
    """
    return bool(_NUCLEAR.search(name)) and not _OTHER.search(name)


def nuclear_channel(names: Sequence[str]) -> int | None:
    """Return the only channel, or the only one that is named for a nuclear stain."""
    found = [index for index, name in enumerate(names) if len(names) == 1 or is_nuclear(name)]
    return found[0] if len(found) == 1 else None


def list_channels(names: Sequence[str]) -> str:
    """List channels for a message, such as ``0 (GFP), 1 (DAPI)``."""
    return ", ".join(name if name == str(index) else f"{index} ({name})" for index, name in enumerate(names))


def choose_channel(image: str, names: Sequence[str], asked: str | int | None) -> int:
    """Return the index of the channel that is asked for, or by default that of the nuclear stain."""
    if asked is None and (nuclear := nuclear_channel(names)) is not None:
        return nuclear
    found = [i for i, name in enumerate(names) if isinstance(asked, str) and name.casefold() == asked.casefold()]
    if len(found) == 1:
        return found[0]
    if str(asked).isdecimal() and int(str(asked)) < len(names):
        index = int(str(asked))
        namesakes = [name for name in names if (number := _NUMBERED.match(name)) and int(number[1]) == index]
        if isinstance(asked, str) and namesakes and names[index] not in namesakes and names.count(names[index]) == 1:
            raise BigcountError(
                f"--channel {asked} could mean {namesakes[0]} or, counting from 0, {names[index]} of {image}; "
                "give the channel's name."
            )
        return index
    problem = "has several channels" if asked is None else f"has no single channel {asked!r}"
    kind = SeveralChannelsError if asked is None else BigcountError
    raise kind(f"{image} {problem}; choose the nuclear stain with --channel from {list_channels(names)}.")
