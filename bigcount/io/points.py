"""Tables of points: CSV as spreadsheets and napari save it, and the XML of Fiji's Cell Counter."""

import csv
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Lengths

_DELIMITERS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_COLUMN = re.compile(r"([zyx]|axis[-_ ]?\d)(?:[\s_(\[]+(?:(px|pixels?|vox|voxels?)|([uµμ]m|microns?))[)\]]?)?")
_NAPARI = {"0": "z", "1": "y", "2": "x"}
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")
# A thousands separator that cannot be a decimal mark: a space, or one mark with the other after it.
_THOUSANDS = re.compile(r"(?<=\d)(?:\s(?=\d{3}\b)|,(?=\d{3}\.)|\.(?=\d{3},))")
_STATISTICS = {"total", "totals", "sum", "mean", "average", "median", "sd", "min", "max"}
logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Points:
    name: str
    zyx: NDArray[np.float64]  #: (n, 3), in the order of the rows: voxels from 0, unless ``in_um``
    in_um: bool = False

    def voxels(self, spacing_um: Lengths | None) -> NDArray[np.float64]:
        if not self.in_um:
            return self.zyx
        if spacing_um is None:
            raise BigcountError(f"{self.name} is in µm and the voxel size is unknown; pass --spacing Z,Y,X in µm.")
        return self.zyx / np.array(spacing_um, np.float64)


def read_points(path: Path, marker_channels: int = 1) -> Points:
    """Read a file of points. ``marker_channels`` is the number of channels of a stack marked in Cell Counter."""
    if not path.exists():
        raise BigcountError(f"{path} does not exist; check the path.")
    if path.suffix.lower() == ".xml":
        return _read_markers(path, marker_channels)
    # Coordinates are ASCII, so a note in another encoding does no harm.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = file.readlines()
    try:
        return _read_table(str(path), lines)
    except csv.Error as error:
        raise BigcountError(f"{path} is not a table ({error}); save it as CSV UTF-8.") from error


def as_points(name: str, table: Any) -> Points:
    """Take a DataFrame with the columns that a file would have, or rows of z, y, x."""
    in_um = False
    if isinstance(table, pd.DataFrame):
        if not (columns := _find_columns(name, table.columns)):
            raise BigcountError(f"{name} lacks the columns z, y and x; name its coordinates so.")
        places, in_um = columns
        table = table.iloc[:, places]
    try:
        zyx = np.asarray(table, float) if len(table) else np.empty((0, 3))
    except (TypeError, ValueError):
        zyx = np.empty(0)
    if zyx.shape[1:] != (3,) or not np.isfinite(zyx).all():
        raise BigcountError(f"{name} is not rows of three finite numbers; give z, y and x for every point.")
    return Points(name, zyx, in_um)


def _find_columns(name: str, header: Sequence[object]) -> tuple[list[int], bool] | None:
    """Return the places of z, y and x, and whether they are in µm. Voxels win where a table has both."""
    matches = {i: match for i, cell in enumerate(header) if (match := _COLUMN.fullmatch(str(cell).strip("# ").lower()))}
    if any(match[1].endswith("3") for match in matches.values()):
        raise BigcountError(
            f"{name} has more than three axes; rename the three spatial ones z, y, x and drop the rest."
        )
    for in_um in (False, True):
        axes = {i: _NAPARI.get(match[1][-1], match[1]) for i, match in matches.items() if bool(match[3]) == in_um}
        if set(axes.values()) == set("zyx"):
            if len(axes) > 3:
                raise BigcountError(f"{name} has two columns for one of z, y and x; rename or remove one.")
            return sorted(axes, key=axes.__getitem__, reverse=True), in_um
    return None


def _read_table(name: str, lines: list[str]) -> Points:
    for start, delimiter in itertools.product(range(min(len(lines), _HEADER_WITHIN)), _DELIMITERS):
        header = next(csv.reader([lines[start].strip("# ")], delimiter=delimiter, skipinitialspace=True))
        # A title may speak of x, y and z too, but a header with spaces has as many words as the line below.
        below = next(filter(None, map(str.split, itertools.islice(lines, start + 1, None))), header)
        is_title = delimiter == " " and len(header) != len(below)
        if not is_title and (columns := _find_columns(name, header)):
            break
    else:
        raise BigcountError(f"{name} has no header with the columns z, y and x; name them so, and save as CSV UTF-8.")
    places, in_um = columns
    z, y, x = places
    cells: list[str] = []
    line_numbers = []
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if not "".join(row).strip() or (row[0].startswith("#") and not any(row[1:])):
            continue
        line = start + 1 + reader.line_num
        # Spreadsheets name such a row in its first cell, and Fiji in its second.
        if any(cell.strip(" :").lower() in _STATISTICS for cell in row[:2]):
            logger.warning("Line %d of %s is a statistic and not a point, so it is skipped.", line, name)
            continue
        if len(row) <= max(places) or any(map(str.strip, row[len(header) :])):
            raise BigcountError(
                f"Line {line} of {name} has {len(row)} cells and the header has {len(header)}; "
                "correct or remove that line."
            )
        line_numbers.append(line)
        cells += row[z], row[y], row[x]
    return Points(name, _parse(name, cells, line_numbers, delimiter), in_um)


def _parse(name: str, cells: list[str], line_numbers: list[int], delimiter: str) -> NDArray[np.float64]:
    def refuse(index: int, problem: str) -> BigcountError:
        where = f"Line {line_numbers[index // 3]} of {name}"
        return BigcountError(f"{where} has {'zyx'[index % 3]} = {cells[index][:40]!r}, which {problem}.")

    text = "|".join(cells)
    if _THOUSANDS.search(text):
        cells = [_THOUSANDS.sub("", cell) for cell in cells]
        text = "|".join(cells)
    commas = "," in text and "." not in text
    if commas or (delimiter == ";" and "." in text):
        marked = [i for i, cell in enumerate(cells) if "," in cell or "." in cell]
        if all(_MAY_BE_THOUSANDS.fullmatch(cells[i].strip()) for i in marked):
            raise refuse(marked[0], "may be a fraction or thousands; save with two decimals and no thousands separator")
    values = np.fromiter(map(_number, (cell.replace(",", ".") for cell in cells) if commas else cells), float)
    if not (valid := np.isfinite(values)).all():
        raise refuse(int(valid.argmin()), "is not a plain number; correct or remove that line")
    return values.reshape(-1, 3)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _read_markers(path: Path, channels: int) -> Points:
    if channels < 1:
        raise BigcountError(f"--marker-channels must be 1 or more, not {channels}.")
    try:
        data = ElementTree.parse(path).find("{*}Marker_Data")
    except ElementTree.ParseError as error:
        raise BigcountError(f"{path} is not valid XML ({error}); save the markers again.") from error
    if data is None:
        raise BigcountError(f"{path} is not a marker file of Fiji's Cell Counter; give one, or a CSV of z, y, x.")
    used = [kind.findtext("{*}Type", "?") for kind in data if kind.find("{*}Marker") is not None]
    if len(used) > 1:
        logger.warning("%s has markers of types %s; all are taken as nuclei.", path, ", ".join(used))
    rows = [[marker.findtext(f"{{*}}Marker{axis}") for axis in "ZYX"] for marker in data.iterfind(".//{*}Marker")]
    points = as_points(str(path), rows)
    # X and Y start at 0. Z is the image's place in the stack, from 1, where each channel of a plane is an image.
    points.zyx[:, 0] = (points.zyx[:, 0] - 1) // channels
    return points
