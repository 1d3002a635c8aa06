"""Folders of TIFF slices, whose axes are the numbers in their names, as in ``img_t001_z003_c2.tif``."""

import functools
import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bigcount.errors import BigcountError, for_caller
from bigcount.io.image import Image, Level, Scene, axis_letter
from bigcount.io.readers.tiff import PagedTiff
from bigcount.io.selection import is_nuclear
from bigcount.text import show

Slices = Mapping[Path, Image | BigcountError]  #: each file's plane, or why it cannot be read

_CHANNEL = "\0"  # stands in a name for the word that names its channel
_LETTER_OF_WORD = {
    **dict.fromkeys(["tp", "tm", "timepoints"], "t"),
    **dict.fromkeys(["w", "wave", "wavelength", "chn", "chan", "cy", "alexa"], "c"),
    **dict.fromkeys(["section", "sec"], "z"),
    **dict.fromkeys(["pos", "position", "series", "scene", "field", "fov", "site", "tile", "xy", "well", "m"], "m"),
}
#: Patterns for a name in which the digits of one number are written as #. These overrule the word before it.
_SCHEMES = {
    r"^img_#{9}_.+_\d{3}$": "t",  # Micro-Manager 1.4
    r"^img_\d{9}_.+_#{3}$": "z",
    r"^img_\d{9}_.*#.*_\d{3}$": "c",
    r"r#+c\d+f\d|r\d+c#+f\d|r\d+c\d+f#": "m",  # Opera and Operetta
    r"c\d+f\d+p#": "z",
    r"\dsk#": "t",
    r"[A-Z]\d\df#+d\d": "m",  # EVOS
    r"[A-Z]\d\df\d+d#": "c",
    r"_p#+_\d+_[A-Z]\d\df": "t",
    r"_w\d.*_s#": "m",  # MetaMorph
    r"(?i)well[ _-]?[a-p]#": "m",
}
#: These apply where the word before says nothing. A capital marks a quantity, which need not rise in equal steps.
_HINTS = {
    r"(?i)#[ _-]?(?:min(?:ute)?s?|hrs?|hours?|[hd]p[fi]|days?|weeks?)(?![a-z])|#h(?![a-z])": "T",
    r"(?i)#(?:s|secs?|d)(?![a-z\d])|^\D*#+ms(?![a-z])|(?<![a-z])(?:day|hour|hr|week|div)[ _-]?#": "T",
    r"(?i)(?<!#)###[ _-]?nm(?![a-z])": "C",
    r"(?<![A-Za-z\d])(?:[A-P]|[sS])##?(?!#)": "m",  # a well or a stage position, where s001 is a section
    r"^(?:MAX|AVG|SUM|MIN|STD|MED)_|(?i:(?<![a-z])(?:mip|(?:max_?)?proj(?:ection)?)(?![a-z]))": "m",
}
_LASER_LINES_NM = {405, 445, 458, 470, 488, 514, 515, 532, 543, 552, 555, 561, 568, 594, 633, 637, 638, 640, 647}
_WELL = re.compile(r"(?<![a-z\d])([a-p])(?:\d\d?|##?)(?![\d#])", re.IGNORECASE)

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Name:
    """A file's name, split at its numbers."""

    path: Path
    texts: tuple[str, ...]  #: before, between and after the numbers
    numbers: tuple[str, ...]
    channel: str = ""  #: the word that names its channel, if a word does

    def spell(self, numbers: Mapping[int, str], channel: str | None = None) -> str:
        """Return the name with some of its numbers, or its channel, replaced."""
        spelt = [numbers.get(column, number) for column, number in enumerate([*self.numbers, ""])]
        return "".join(map(str.__add__, self.texts, spelt)).replace(_CHANNEL, channel or self.channel)


def read_slices(folder: Path, slices: Slices) -> list[Scene]:
    """Stack a folder's slices into a scene for each sequence of names, and for each position within it."""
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
        logger.warning(for_caller("The number # in %s%s is taken as depth, unless --axes says otherwise."), first, more)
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
    planes = []
    for path in ordered:
        if isinstance(plane := slices[path], BigcountError):
            raise plane
        planes.append(plane)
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


def sequences(paths: Iterable[Path]) -> list[list[Name]]:
    """Group the files whose names differ only in their numbers and channel, and leave out those that are alone."""
    stems = {path: path.stem if re.fullmatch(r"\.[A-Za-z]\w*", path.suffix) else path.name for path in paths}
    channels, groups = _channel_words(stems), defaultdict(list)
    for path, stem in stems.items():
        word = channels.get(path)
        pieces = re.split(r"([0-9]+)", stem[: word.start(1)] + _CHANNEL + stem[word.end(1) :] if word else stem)
        name = Name(path, tuple(pieces[::2]), tuple(pieces[1::2]), word[1] if word else "")
        groups[tuple(text.casefold().removesuffix("-") for text in name.texts)].append(name)
    return [_with_signs(group) for group in groups.values() if group[1:]]


def plate_prefixes(paths: Iterable[Path]) -> set[str]:
    """Return what comes before the wells in some names. After the same text, C02 is a well too, and no channel."""
    return {path.name[: well.start()] for path in paths for well in _WELL.finditer(path.name) if well[1] not in "cC"}


def read_axes(group: Sequence[Name], plates: set[str]) -> tuple[dict[int, str], int | None]:
    """Return the axis that each varying number counts, and the number that is only assumed to be depth, if any.

    The letter m tells scenes apart. Column -1 is the word that names the channel.
    """
    rows = [(*map(int, name.numbers), name.channel) for name in group]

    def distinct(columns: Iterable[int]) -> int:
        return len({tuple(row[column] for column in columns) for row in rows})

    varying = [column for column in range(-1, len(group[0].numbers)) if distinct([column]) > 1]
    letters = {column: _letter(group, column, plates) if column >= 0 else "c" for column in varying}
    # A counter, a time stamp or a stage coordinate only repeats what the other numbers say.
    for column in sorted(letters, key=lambda column: (letters[column] != "?", -column)):
        others = {other: letter for other, letter in letters.items() if other != column}
        if letters[column] in ("?", "T", "C", *others.values()) and distinct(others) == distinct(letters):
            letters = others
    unnamed = [column for column, letter in letters.items() if letter == "?"]
    if "z" in letters.values():  # after a point, a number may be the rest of a depth
        return letters | {column: "m" for column in unnamed if group[0].texts[column] != "."}, None
    if len(unnamed) == 1:
        return letters | {unnamed[0]: "z"}, unnamed[0]
    # With no depth, what would tell scenes apart stays an axis, so that --axes can name it.
    return (letters if unnamed else {column: letter.replace("m", "M") for column, letter in letters.items()}), None


def _letter(group: Sequence[Name], column: int, plates: set[str]) -> str:
    def masked() -> Iterator[str]:
        return (name.spell({column: "#" * len(name.numbers[column].lstrip("-"))}) for name in group)

    def look_up(patterns: Mapping[str, str]) -> str | None:
        return next((axis for rule, axis in patterns.items() if all(re.search(rule, each) for each in masked())), None)

    numbers = {int(name.numbers[column]) for name in group}
    last = re.search(r"([A-Z]?[a-z]+|[A-Z]+)[ _=-]?$", group[0].texts[column])
    word = last[1].lower() if last else ""
    for well in _WELL.finditer(first := next(masked())):
        # Channels count from 0 or 1, and a plate's outer wells are often left empty.
        if well[0] == "C##" and min(numbers) > 1:
            return "m"
        if well[0].lower() in ("c#", "c##") and first[: well.start()] in plates:
            return "m"
    letter = look_up(_SCHEMES) or _LETTER_OF_WORD.get(word) or axis_letter(word)
    if letter == "?":
        return look_up(_HINTS) or ("C" if numbers <= _LASER_LINES_NM else "?")
    return "m" if letter in "yx" else letter  # the row or column of a tile


def _with_signs(group: list[Name]) -> list[Name]:
    """Read a hyphen as a minus sign where only some of the names have it."""
    columns = range(len(group[0].numbers))
    signed = [len({name.texts[column].endswith("-") for name in group}) > 1 for column in columns]

    def sign(name: Name) -> Name:
        texts, numbers = list(name.texts), list(name.numbers)
        for column in columns:
            if signed[column] and texts[column].endswith("-"):
                texts[column], numbers[column] = texts[column][:-1], f"-{numbers[column]}"
        return replace(name, texts=tuple(texts), numbers=tuple(numbers))

    return list(map(sign, group))


def _channel_words(stems: Mapping[Path, str]) -> dict[Path, re.Match[str]]:
    """Find the word by which names differ, wherever exactly one of its values is a nuclear stain."""

    def any_numbers(text: str) -> str:
        return "-?[0-9]+".join(map(re.escape, re.split(r"-?[0-9]+", text)))

    templates = dict.fromkeys(
        f"{any_numbers(stem[: word.start()])}([^_]+?){any_numbers(stem[word.end() :])}"
        for kind in (r"[^_ ]+", r"[^\W_]+", r"[^\W\d_]+")  # as H2B-GFP, w1DAPI, and the dapi of dapi003
        for stem in stems.values()
        for word in re.finditer(kind, stem)
        if is_nuclear(word[0]) and stem[: word.start()] + stem[word.end() :]
    )
    found: dict[Path, re.Match[str]] = {}
    for template in templates:
        matches = {path: match for path, stem in stems.items() if (match := re.fullmatch(template, stem))}
        words = {word for word, uses in Counter(match[1] for match in matches.values()).items() if uses > 1}
        if len(words) > 1 and sum(map(is_nuclear, words)) == 1:
            found = {path: match for path, match in matches.items() if match[1] in words} | found
    return found
