"""Read small tables as spreadsheets save them: any delimiter, titles above the header, empty rows and notes."""

import csv
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from bigcount.errors import BigcountError

Found = TypeVar("Found")

_DELIMITERS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_STATISTICS = {"total", "totals", "sum", "mean", "average", "median", "sd", "min", "max"}


@dataclass(frozen=True, eq=False)
class Sheet(Generic[Found]):
    path: Path
    columns: Found  #: what was recognised in the header
    delimiter: str
    header: list[str]
    header_line: int  #: from 1
    body: list[str]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that is neither empty nor a note, with its line number."""
        reader = csv.reader(self.body, delimiter=self.delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if "".join(row).strip() and not (row[0].startswith("#") and not any(row[1:])):
                    yield self.header_line + reader.line_num, row
        except csv.Error as error:
            raise _no_table(self.path, error) from error

    def require_cells(self, line: int, row: list[str], least: int) -> None:
        if len(row) < least or any(map(str.strip, row[len(self.header) :])):
            raise BigcountError(
                f"Line {line} of {self.path} has {len(row)} cells and the header has {len(self.header)}; "
                "correct or remove that line."
            )


def read_sheet(
    path: Path, recognise: Callable[[list[str]], Found | None], wanted: str, *, errors: str = "strict"
) -> Sheet[Found]:
    """Open a table at the first line that ``recognise`` takes for a header with the columns ``wanted``."""
    try:
        with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
            lines = file.readlines()
        for start, delimiter in itertools.product(range(min(len(lines), _HEADER_WITHIN)), _DELIMITERS):
            header = next(csv.reader([lines[start].strip("# ")], delimiter=delimiter, skipinitialspace=True))
            # A title may speak of the columns too, but a header with spaces has as many words as the line below.
            below = next(filter(None, map(str.split, itertools.islice(lines, start + 1, None))), header)
            is_title = delimiter == " " and len(header) != len(below)
            if not is_title and (columns := recognise(header)):
                return Sheet(path, columns, delimiter, header, start + 1, lines[start + 1 :])
    except (csv.Error, UnicodeDecodeError) as error:
        raise _no_table(path, error) from error
    raise BigcountError(f"{path} has no header with the columns {wanted}; name them so, and save as CSV UTF-8.")


def is_statistic(row: list[str]) -> bool:
    """Tell a row of totals or the like. Spreadsheets name it in its first cell, and Fiji in its second."""
    return row[0].strip(" :").lower() in _STATISTICS or (len(row) > 1 and row[1].strip(" :").lower() in _STATISTICS)


def _no_table(path: Path, error: Exception) -> BigcountError:
    return BigcountError(f"{path} is not a table ({error}); save it as CSV UTF-8.")
