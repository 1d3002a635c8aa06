"""Folders of TIFF slices, whose axes are the numbers in their names, as in ``img_t001_z003_c2.tif``."""

import functools
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from bigcount.errors import BigcountError
from bigcount.geometry import show
from bigcount.io.image import Image, Level, Scene, axis_letter
from bigcount.io.tiff_pages import PagedTiff

logger = logging.getLogger(__name__)

Slices = Mapping[Path, Image | BigcountError]  #: each file's plane, or why it cannot be read

_LETTER_OF_WORD = {
    **dict.fromkeys(["tp", "tm", "timepoints"], "t"),
    **dict.fromkeys(["w", "wave", "wavelength", "chn", "chan"], "c"),
    **dict.fromkeys(["section", "sec"], "z"),
    **dict.fromkeys(["pos", "position", "series", "scene", "field", "fov", "tile", "xy", "well", "m"], "m"),
}


def sequences(paths: Iterable[Path]) -> list[list[Path]]:
    """Group the files whose names differ only in their numbers, and leave out those that are alone."""
    groups = defaultdict(list)
    for path in paths:
        groups[tuple(word.casefold() for word in _pieces(path)[::2])].append(path)
    return [group for group in groups.values() if group[1:]]


def read_slices(folder: Path, slices: Slices) -> list[Scene]:
    groups, scenes = sequences(slices), []
    for stray in sorted(slices.keys() - itertools.chain(*groups)):
        logger.warning("Passed over: %s is not named like the slices beside it.", stray)
    for group in groups:
        numbers = np.array([list(map(int, _pieces(path)[1::2])) for path in group], object)
        letters = _letters(_pieces(group[0])[:-1:2], numbers)
        axes = {column: letter for column, letter in letters.items() if letter != "m"}
        stacks = defaultdict(list)
        for path, row in zip(group, numbers, strict=True):
            stacks[tuple(row[c] for c in letters if c not in axes)].append((tuple(row[list(axes)]), path))
        for stack in stacks.values():
            name = _pattern(stack[0][1], dict.fromkeys(axes, "#"))
            scenes.append(Scene(functools.partial(_stack, folder, slices, axes, stack), name))
    return scenes


def _pieces(path: Path) -> list[str]:
    """Split a name into text and numbers by turns, with text at both ends."""
    return re.split(r"([0-9]+)", path.stem if re.fullmatch(r"\.[A-Za-z]\w*", path.suffix) else path.name)


def _pattern(path: Path, replaced: Mapping[int, object]) -> str:
    pieces = _pieces(path)
    for column, number in replaced.items():
        pieces[2 * column + 1] = str(number).zfill(len(pieces[2 * column + 1]) if number != "#" else 1)
    return "".join(pieces)


def _letters(words: Sequence[str], numbers: np.ndarray) -> dict[int, str]:
    """Return the axis that each varying number counts, with m for those that tell scenes apart."""
    letters = {column: _letter(word) for column, word in enumerate(words) if len(set(numbers[:, column])) > 1}

    def distinct(columns: Iterable[int]) -> int:
        return len(set(map(tuple, numbers[:, list(columns)])))

    # A counter, a time stamp or a stage coordinate only repeats what the other numbers say.
    for column in sorted(letters, key=lambda column: (letters[column] != "?", -column)):
        others = {other: letter for other, letter in letters.items() if other != column}
        if letters[column] in ("?", *others.values()) and distinct(others) == distinct(letters):
            letters = others
    unnamed = [column for column, letter in letters.items() if letter == "?"]
    if "z" in letters.values():  # after a point, a number may be the rest of a depth
        return letters | {column: "m" for column in unnamed if words[column] != "."}
    return letters | ({unnamed[0]: "z"} if len(unnamed) == 1 else {})


def _letter(text: str) -> str:
    last = re.search(r"([A-Z]?[a-z]+|[A-Z]+)[ _=-]?$", text)
    word = last[1].lower() if last else ""
    letter = _LETTER_OF_WORD.get(word) or axis_letter(word)
    return "m" if letter in "yx" else letter  # the row or column of a tile


def _stack(folder: Path, slices: Slices, axes: dict[int, str], stack: list[tuple[tuple[int, ...], Path]]) -> Image:
    paths: dict[tuple[int, ...], Path] = {}
    for position, path in stack:
        if paths.setdefault(position, path) != path:
            raise BigcountError(f"{paths[position]} and {path.name} have the same number; remove one of them.")
    grid = [_numbers({position[i] for position in paths}, letter) for i, letter in enumerate(axes.values())]
    if missing := next((position for position in itertools.product(*grid) if position not in paths), None):
        name = _pattern(stack[0][1], dict(zip(axes, missing, strict=True))) + stack[0][1].suffix
        raise BigcountError(f"{folder} has a gap in its slices, where {name} should be; add it, or renumber the rest.")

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
    letters = "".join(axes.values())
    channels = [] if "c" in letters else planes[0].channels
    if letters.count("c") == 1:  # named, since files count from 1 as often as from 0
        channels = [f"c{number}" for number in grid[letters.index("c")]]
    return Image([Level(array, planes[0].levels[0].steps)], letters + planes[0].axes, channels)


def _numbers(present: set[int], letter: str) -> Sequence[int]:
    """Return the numbers that an axis should have. They rise in equal steps, unless they are channels'."""
    ordered = sorted(present)
    if letter == "c" or not ordered[1:]:
        return ordered
    return range(ordered[0], ordered[-1] + 1, int(np.gcd.reduce(np.diff(np.array(ordered, object)))))


def _plane(found: Image | BigcountError) -> Image:
    if isinstance(found, BigcountError):
        raise found
    return found
