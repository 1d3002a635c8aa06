"""Tables of points: CSV as spreadsheets and napari save it, and the XML of Fiji's Cell Counter and BrainGlobe."""

import contextlib
import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow.csv
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.geometry import Lengths
from bigcount.io.tables import is_statistic, read_sheet

#: BrainGlobe borrows Cell Counter's layout, but numbers planes from 0. This image name tells its files apart.
BRAINGLOBE_IMAGE = "placeholder.tif"
BRAINGLOBE_CELL = "2"  #: the type of its accepted cells; rejected and unclassified candidates are of type 1
#: What bigcount adds to a marker file, since Cell Counter does not say how the stack's images are ordered.
STACK_CHANNELS, STACK_PLANES = "Stack_Channels", "Stack_Planes"

_COLUMN = re.compile(r"([zyx]|axis[-_ ]?\d)(?:[\s_(\[]+(?:(px|pixels?|vox|voxels?)|([uµμ]m|microns?))[)\]]?)?")
_NAPARI = {"0": "z", "1": "y", "2": "x"}
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d?[.,]\d{3}")
# A thousands separator that cannot be a decimal mark: a space, or one mark with the other after it.
_THOUSANDS = re.compile(r"(?<=\d)(?:\s(?=\d{3}\b)|,(?=\d{3}\.)|\.(?=\d{3},))")
logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Points:
    """Coordinates from a file or a table, with a name for messages."""

    name: str
    zyx: NDArray[np.float64]  #: (n, 3), in the order of the rows: voxels from 0, unless ``in_um``
    in_um: bool = False

    def voxels(self, spacing_um: Lengths | None) -> NDArray[np.float64]:
        """Return the (n, 3) coordinates in voxels, and refuse those in µm if the spacing is unknown."""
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
    return _read_plain(path) or _read_table(path)


def read_point_table(path: Path) -> pd.DataFrame:
    """Read a whole table of points: z, y and x as numbers, and the other columns as the text that they hold.

    An empty y or x is NaN.
    """
    if not path.is_file():
        raise BigcountError(f"{path} is not a file; check the path.")
    cells: list[str] = []  # a list for each row would keep the garbage collector busy
    points = _read_table(path, cells)
    rows = np.array(cells, object).reshape(len(points.zyx) + 1, -1)
    table = pd.DataFrame(rows[1:], columns=pd.Index(rows[0], dtype=object), dtype=object)
    for place, values in zip(coordinate_columns(points.name, table)[0], points.zyx.T, strict=True):
        table.isetitem(place, values)
    return table


def coordinate_columns(name: str, table: pd.DataFrame) -> tuple[list[int], bool]:
    """Return the places of z, y and x, and whether they are in µm."""
    if not (columns := _find_columns(name, table.columns)):
        raise BigcountError(f"{name} lacks the columns z, y and x; name its coordinates so.")
    return columns


def as_points(name: str, table: Any) -> Points:
    """Return the points of a DataFrame with the columns that a file would have, or of rows of z, y, x."""
    in_um = False
    if isinstance(table, pd.DataFrame):
        places, in_um = coordinate_columns(name, table)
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


def _read_table(path: Path, kept: list[str] | None = None) -> Points:
    """Read the points, and add the cells of the header and of their rows to ``kept``."""
    name = str(path)
    # Coordinates are ASCII, so a note in another encoding does no harm.
    sheet = read_sheet(path, functools.partial(_find_columns, name), "z, y and x", errors="surrogateescape")
    places, in_um = sheet.columns
    z, y, x = places
    cells: list[str] = []
    line_numbers, padding = [], [""] * len(sheet.header)
    if kept is not None:
        kept += sheet.header
    for line, row in sheet.rows():
        if is_statistic(row):
            logger.warning("Line %d of %s is a statistic and not a point, so it is skipped.", line, name)
            continue
        sheet.require_cells(line, row, max(places) + 1)
        line_numbers.append(line)
        cells += row[z], row[y], row[x]
        if kept is not None:
            kept += (row + padding)[: len(padding)]
    return Points(name, _parse(name, cells, line_numbers, sheet.delimiter, may_lack=kept is not None), in_um)


def _parse(name: str, cells: list[str], line_numbers: list[int], delimiter: str, may_lack: bool) -> NDArray[np.float64]:
    def refuse(index: int, problem: str) -> BigcountError:
        where = f"Line {line_numbers[index // 3]} of {name}"
        return BigcountError(f"{where} has {'zyx'[index % 3]} = {cells[index][:40]!r}, which {problem}.")

    text = "|".join(cells)
    if re.search(r"[\s,]", text) and _THOUSANDS.search(text):  # the first search is much quicker
        cells = [_THOUSANDS.sub("", cell) for cell in cells]
        text = "|".join(cells)
    commas = "," in text and "." not in text
    if commas or (delimiter == ";" and "." in text):
        marked = [i for i, cell in enumerate(cells) if "," in cell or "." in cell]
        if all(_MAY_BE_THOUSANDS.fullmatch(cells[i].strip()) for i in marked):
            raise refuse(marked[0], "may be a fraction or thousands; save with two decimals and no thousands separator")
    values = np.fromiter(map(_number, (cell.replace(",", ".") for cell in cells) if commas else cells), float)
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        if not (may_lack and index % 3 and not cells[index].strip()):
            raise refuse(index, "is not a plain number; correct or remove that line")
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
        tree = ElementTree.parse(path)
    except ElementTree.ParseError as error:
        raise BigcountError(f"{path} is not valid XML ({error}); save the markers again.") from error
    if (data := tree.find("{*}Marker_Data")) is None:
        raise BigcountError(f"{path} is not a marker file of Fiji's Cell Counter; give one, or a CSV of z, y, x.")
    is_brainglobe = tree.findtext(".//{*}Image_Filename") == BRAINGLOBE_IMAGE
    kinds = [(kind.findtext("{*}Type", "?"), kind) for kind in data if kind.find("{*}Marker") is not None]
    if len(kinds) > 1:
        if is_brainglobe:
            logger.warning("%s is BrainGlobe's; only its accepted cells are taken as nuclei.", path)
            kinds = [(number, kind) for number, kind in kinds if number == BRAINGLOBE_CELL]
        else:
            logger.warning("%s has markers of types %s; all are taken as nuclei.", path, ", ".join(dict(kinds)))
    markers = (marker for _, kind in kinds for marker in kind.iterfind("{*}Marker"))
    points = as_points(str(path), [[marker.findtext(f"{{*}}Marker{axis}") for axis in "ZYX"] for marker in markers])
    if not is_brainglobe:
        # X and Y start at 0. Z is the image's place in the stack, from 1, where each channel of a plane is an image.
        points.zyx[:, 0] = (points.zyx[:, 0] - 1) // (_stated(path, tree, STACK_CHANNELS) or channels)
        if planes := _stated(path, tree, STACK_PLANES):
            points.zyx[:, 0] %= planes
    return points


def _stated(path: Path, tree: Any, tag: str) -> int:
    """Return a size of the stack, or 0 where the file states none."""
    if not (text := tree.findtext(f"{{*}}Image_Properties/{{*}}{tag}", "0").strip()).isdecimal():
        raise BigcountError(f"{path} has {tag} = {text[:40]!r}, which is no whole number; export it again.")
    return int(text)


def _read_plain(path: Path) -> Points | None:
    """Read a CSV of nothing but a header and numbers, many times faster than one that a spreadsheet has touched."""
    with contextlib.suppress(BigcountError, OSError, ValueError):  # the slower reader says what is wrong
        if path.suffix.lower() == ".csv" and path.is_file():
            table = pyarrow.csv.read_csv(path)
            if set(table.schema.types) <= {pyarrow.int64(), pyarrow.float64(), pyarrow.bool_()}:
                return as_points(str(path), table.to_pandas().select_dtypes("number"))
    return None
