"""Folders of TIFF slices, whose axes are the numbers in their names, as in ``img_t001_z003_c2.tif``."""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bigcount.errors import BigcountError
from bigcount.geometry import show
from bigcount.io.image import Image, Level, Scene
from bigcount.io.slice_names import Name, plate_prefixes, read_axes, sequences
from bigcount.io.tiff_pages import PagedTiff

logger = logging.getLogger(__name__)

Slices = Mapping[Path, Image | BigcountError]  #: each file's plane, or why it cannot be read


def read_slices(folder: Path, slices: Slices) -> list[Scene]:
    groups, plates, scenes, assumed = sequences(slices), plate_prefixes(slices), [], []
    for stray in sorted(slices.keys() - {name.path for group in groups for name in group}):
        logger.warning("Passed over: %s is not named like the slices beside it.", stray)
    for group in groups:
        letters, depth = read_axes(group, plates)
        if depth is not None:
            assumed.append(group[0].spell({depth: "#"}) + group[0].path.suffix)
        axes = {column: letter for column, letter in letters.items() if letter != "m"}
        stacks = defaultdict(list)
        for name in group:
            stacks[tuple(int(name.numbers[column]) for column in letters if column not in axes)].append(name)
        for stack in stacks.values():
            label = stack[0].spell(dict.fromkeys(axes, "#"), "#")
            scenes.append(Scene(functools.partial(_stack, folder, slices, axes, stack), label))
    if assumed:
        first = folder / assumed[0]
        more = f" and {len(assumed) - 1} more sequences" if assumed[1:] else ""
        logger.warning("The number # in %s%s is taken as depth, unless --axes says otherwise.", first, more)
    return scenes


def _stack(folder: Path, slices: Slices, axes: dict[int, str], stack: list[Name]) -> Image:
    words = list(dict.fromkeys(name.channel for name in stack))
    paths: dict[tuple[int, ...], Path] = {}
    for name in stack:
        position = tuple(int(name.numbers[column]) if column >= 0 else words.index(name.channel) for column in axes)
        if paths.setdefault(position, name.path) != name.path:
            raise BigcountError(f"{paths[position]} and {name.path.name} have the same number; remove one of them.")
    grid = [_numbers({position[i] for position in paths}, letter) for i, letter in enumerate(axes.values())]
    if missing := next((position for position in itertools.product(*grid) if position not in paths), None):
        at = dict(zip(axes, missing, strict=True))
        word, width = words[at.pop(-1, 0)], {column: min(len(name.numbers[column]) for name in stack) for column in at}
        lost = stack[0].spell({column: str(at[column]).zfill(width[column]) for column in at}, word)
        raise BigcountError(
            f"{folder} has a gap in its slices, where {lost}{stack[0].path.suffix} should be; "
            "add it, or renumber the rest."
        )

    ordered = [paths[position] for position in itertools.product(*grid)]
    planes = [_plane(slices[path]) for path in ordered]
    arrays = [plane.levels[0].array for plane in planes]
    kinds = [f"{show(array.shape)} {array.dtype}" for array in arrays]
    usual = max(dict.fromkeys(kinds), key=kinds.count)
    for path, kind in zip(ordered, kinds, strict=True):
        if kind != usual:
            raise BigcountError(f"{path} is {kind}, where the other slices are {usual}; make them equal, or remove it.")

    first, sizes = arrays[0], tuple(map(len, grid))
    pages = np.stack([np.add(array.pages, (file, 0)) for file, array in enumerate(arrays)])
    array = PagedTiff(
        shape=sizes + first.shape,
        dtype=first.dtype,
        chunks=(1,) * len(sizes) + tuple(np.max([array.chunks for array in arrays], axis=0).tolist()),
        paths=tuple(str(folder.resolve() / path.name) for path in ordered),
        pages=pages.reshape(sizes + first.pages.shape),
        start=(0,) * len(sizes) + first.start,
    )
    letters = "".join(axes.values()).lower().replace("m", "?")
    channels = [] if "c" in letters else planes[0].channels
    if letters.count("c") == 1:  # named, since files count from 1 as often as from 0
        channels = words if -1 in axes else [f"c{number}" for number in grid[letters.index("c")]]
    return Image([Level(array, planes[0].levels[0].steps)], letters + planes[0].axes, channels)


def _numbers(present: set[int], letter: str) -> Sequence[int]:
    """Return the numbers that an axis should have. Those that count depth or time rise in equal steps."""
    ordered = sorted(present)
    if letter not in "zt?" or not ordered[1:]:
        return ordered
    return range(ordered[0], ordered[-1] + 1, int(np.gcd.reduce(np.diff(np.array(ordered, object)))))


def _plane(found: Image | BigcountError) -> Image:
    if isinstance(found, BigcountError):
        raise found
    return found
