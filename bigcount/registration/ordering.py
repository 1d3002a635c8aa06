"""Read from the sections' file names their order, which are missing, and which reference belongs to which."""

import itertools
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

from bigcount.errors import BigcountError
from bigcount.io.folders import natural_order
from bigcount.io.readers.slices import read_axes, sequences
from bigcount.text import few

LONGEST_GAP = 50
_MARKER = re.compile(r"(?i)(?<![a-z])(?:cd|ck|krt|il-?)$")  # CD3, CD4 and CD8 are stains, and no series
logger = logging.getLogger("bigcount")

Places = Sequence[Path | None]  #: a file for each plane, or None where it is missing


def series_numbers(paths: Sequence[Path]) -> dict[Path, int]:
    """Return the numbers of the files whose names differ in one number alone, if those are most of the files."""
    group = max(sequences(paths), key=len, default=[])
    if 2 * len(group) <= len(paths) or len({name.channel for name in group}) > 1:
        return {}
    columns = zip(*(map(int, name.numbers) for name in group), strict=True)
    varying = [column for column, numbers in enumerate(columns) if len(set(numbers)) > 1]
    if len(varying) != 1 or _MARKER.search(group[0].texts[varying[0]]):
        return {}
    return {name.path: int(name.numbers[varying[0]]) for name in group}


def put_in_order(paths: Sequence[Path]) -> list[Path]:
    """Sort files by name, and refuse two for one place."""
    if any("c" in read_axes(group, set())[0].values() for group in sequences(paths)):
        logger.warning(
            "The names in %s seem to tell channels apart, but each file is taken as a section; if they do, "
            "register one channel's files, and give the others to `bigcount warp`.",
            paths[0].parent,
        )
    numbers = series_numbers(paths)
    ordered = sorted(paths, key=numbers.__getitem__ if len(numbers) == len(paths) else _by_stem)
    for before, after in itertools.pairwise(ordered):
        if numbers.get(before, stem(before.name)) == numbers.get(after, stem(after.name)):
            raise BigcountError(f"{before} and {after.name} are named as the same section; remove one of them.")
    return ordered


def with_gaps(ordered: Sequence[Path]) -> list[Path | None]:
    """Leave a place for each number that a series lacks.

    >>> [path and path.name for path in with_gaps([Path(f"s{number}.png") for number in (5, 10, 20)])]
    ['s5.png', 's10.png', None, 's20.png']
    """
    numbers = series_numbers(ordered)
    rises = {b: numbers[b] - numbers[a] for a, b in itertools.pairwise(ordered) if a in numbers and b in numbers}
    longest = min(len(numbers), LONGEST_GAP)
    least = min(rises.values(), default=1)
    step = math.gcd(*(rise for rise in rises.values() if rise <= (longest + 1) * least))
    gaps = {path: rise // step - 1 for path, rise in rises.items() if rise > step > 0}
    kept = {path: gap for path, gap in gaps.items() if gap <= longest}
    if sum(kept.values()) > len(numbers):
        kept = {}
    if closed := [path.name for path in gaps if path not in kept]:
        logger.warning("The numbers jump too far before %s to be of missing sections, so no gap is left.", few(closed))
    return [place for path in ordered for place in [*[None] * kept.get(path, 0), path]]


def pair_references(sections: Places, references: Sequence[Path]) -> list[Path | None]:
    """Return the reference of each plane: by name, by number, or by order where two whole series share no number."""
    present = [path for path in sections if path]
    ours, theirs = series_numbers(present), series_numbers(references)
    by_name = {stem(path.name): path for path in references}
    by_number = {number: path for path, number in theirs.items()}
    numbers = _plane_numbers(sections, ours)
    paired = [
        (path and by_name.pop(stem(path.name), None)) or (None if number is None else by_number.get(number))
        for path, number in zip(sections, numbers, strict=True)
    ]
    used = set(paired)
    if not any(paired) and len(ours) == len(sections) == len(theirs) == len(references) and all(with_gaps(references)):
        logger.warning("References are paired by their order, as %s with %s.", references[0].name, present[0].name)
        return list(references)
    alone = [path.name for path, reference in zip(sections, paired, strict=True) if path and not reference]
    spare = [path.name for path in references if path not in used]
    problems = [f"no reference for {few(alone)}"] * bool(alone) + [f"no section for {few(spare)}"] * bool(spare)
    if problems:
        raise BigcountError(
            f"The references cannot be paired with the sections, since there is {' and '.join(problems)}; "
            "give each section one reference of the same name or number."
        )
    return paired


def stem(name: str) -> str:
    """Return a file's name in lower case, without its extension."""
    return re.sub(r"(?:\.ome)?\.[a-z]\w*$", "", name.casefold())


def _plane_numbers(sections: Places, numbers: dict[Path, int]) -> list[int | None]:
    """Number the missing planes too."""
    found = [numbers.get(path) if path else None for path in sections]
    for first, last in itertools.pairwise(z for z, path in enumerate(sections) if path):
        if (low := found[first]) is not None and (high := found[last]) is not None:
            found[first:last] = [low + (high - low) // (last - first) * i for i in range(last - first)]
    return found


def _by_stem(path: Path) -> tuple[list[str | int], str]:
    return natural_order(stem(path.name))
