"""The names of regions, from a table, from BrainGlobe's ``structures.json``, or from a mapping."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from bigcount.errors import BigcountError
from bigcount.io.sheets import is_statistic, read_sheet

Names = str | os.PathLike[str] | Mapping[int, str]
_Entry = tuple[str, object, object]  # where it stands, its id and its name

# Headings without their spaces and marks, the surest first. "label" and "region" serve for whichever is missing.
_IDS = ("annotationvalue", "id", "regionid", "labelid", "structureid", "value", "label", "region", "index")
_NAMES = ("name", "regionname", "labelname", "structurename", "region", "structure", "label", "acronym")
# Digits, perhaps in thousands and with a fraction of zeros. "1.000" could be either, so it does not match.
_WHOLE = re.compile(r"(?!\d{1,3}[.,]000$)(\d{1,20}|\d{1,3}([.,\s'])\d{3}(?:\2\d{3}){0,5})(?:[.,]0+)?")
logger = logging.getLogger("bigcount")


def read_names(given: Names) -> dict[int, str]:
    if isinstance(given, Mapping):
        return _collect("region_names", ((f"key {key!r}", key, name) for key, name in given.items()))
    if not isinstance(given, str | os.PathLike):
        raise BigcountError(f"region_names is a {type(given).__name__}; give a path, or a mapping from id to name.")
    if not (path := Path(given)).is_file():
        raise BigcountError(f"{path} is no file; give --region-names a table with the columns id and name.")
    return _collect(str(path), _structures(path) if path.suffix.lower() == ".json" else _rows(path))


def _collect(source: str, entries: Iterable[_Entry]) -> dict[int, str]:
    names: dict[int, str] = {}
    places: dict[int, str] = {}
    for place, cell, text in entries:
        if (region := _whole(cell)) is None:
            raise BigcountError(
                f"{source} has the id {str(cell)[:40]!r} at {place}; write it as a whole number, in plain digits."
            )
        name = " ".join(str(text).split())
        if region in names:
            twice = f"{source} has the id {region} at {places[region]} and at {place}"
            if name != names[region]:
                raise BigcountError(f"{twice}, as {names[region]!r} and as {name!r}; keep one.")
            logger.warning("%s, with the same name.", twice)
        names[region], places[region] = name, place
    if not names:
        raise BigcountError(f"{source} names no region; give an id and a name for each, or leave it out.")
    return names


def _whole(cell: object) -> int | None:
    match = _WHOLE.fullmatch(str(cell).strip())
    return int(re.sub(r"\D", "", match[1])) if match else None


def _structures(path: Path) -> list[_Entry]:
    try:
        return [(f"entry {n}", each["id"], each["name"]) for n, each in enumerate(json.loads(path.read_bytes()), 1)]
    except (KeyError, TypeError, ValueError) as error:
        raise BigcountError(
            f"{path} is not a list of objects with an id and a name; give BrainGlobe's structures.json, or a CSV."
        ) from error


def _rows(path: Path) -> Iterator[_Entry]:
    def find_columns(header: list[str]) -> tuple[int, int] | None:
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
        pairs = ((a, b) for a in _IDS for b in _NAMES if a != b and a in headings and b in headings)
        if not (pair := next(pairs, None)):
            return None
        if repeated := [heading for heading in pair if headings.count(heading) > 1]:
            raise BigcountError(f"{path} has two columns called {repeated[0]}; rename or remove one.")
        return headings.index(pair[0]), headings.index(pair[1])

    sheet = read_sheet(path, find_columns, "id and name")
    ids, names = sheet.columns
    for line, row in sheet.rows():
        sheet.require_cells(line, row, ids + 1)
        # A region may be called "Median", but then it has an id beside that name.
        if is_statistic(row) and (_whole(row[ids]) is None or (ids and names and is_statistic(row[:1]))):
            logger.warning("Line %d of %s is a statistic and not a region, so it is skipped.", line, path)
        else:
            yield f"line {line}", row[ids], row[names] if names < len(row) else ""
