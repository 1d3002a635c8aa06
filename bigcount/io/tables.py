"""Write tables as CSV or Parquet, and read small ones as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow
import pyarrow.csv
from numpy.typing import NDArray

from bigcount.errors import BigcountError

Columns = dict[str, NDArray[Any]]
Found = TypeVar("Found")

_TYPES = {"id": "int64", "volume_voxels": "int64", "region": "uint64", "touches_face": "bool"}  # others are floats
# Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon.
_FORMULA = re.compile(r"""(^|[;\t\r\n])([\s"]*[=+@-])""")
_DEFUSED = re.compile(r"""(^|[;\t\r\n])'([\s"]*[=+@-])""")
_DELIMITERS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_STATISTICS = {"total", "totals", "sum", "mean", "average", "median", "sd", "min", "max"}


def write_csv(path: Path, parts: Iterable[Columns]) -> None:
    """Write the parts of a table, which all have the same columns of numbers, as CSV."""
    with path.open("wb") as file:
        for index, part in enumerate(parts):
            if not index:  # pyarrow would put the names in quotes
                file.write(f"{','.join(part)}\n".encode())
            pyarrow.csv.write_csv(_table(part), file, pyarrow.csv.WriteOptions(include_header=False))


def write_parquet(path: Path, parts: Iterable[Columns]) -> None:
    """Write the parts of a table, of which there must be at least one, as Parquet."""
    from pyarrow import parquet

    tables = map(_table, parts)
    first = next(tables)
    with path.open("wb") as file, parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _table(part: Columns) -> pyarrow.Table:
    """Wrap columns for Arrow. Given them as they are, it would import pandas, which costs as much as 200,000 rows."""

    def column(values: NDArray[Any]) -> pyarrow.Array:
        if values.dtype.kind not in "biuf":
            return pyarrow.array(values)
        data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
        return pyarrow.Array.from_buffers(
            pyarrow.from_numpy_dtype(values.dtype), len(values), [None, pyarrow.py_buffer(data)]
        )

    return pyarrow.Table.from_arrays(list(map(column, part.values())), list(part))


def read_parts(path: Path, columns: Sequence[str] = ()) -> Iterator[Columns]:
    """Yield some or all columns of a table of nuclei that either writer wrote, part by part and at least once."""
    if path.suffix == ".parquet":
        from pyarrow import parquet

        file = parquet.ParquetFile(path)
        schema, batches = file.schema_arrow, file.iter_batches(columns=list(columns) or None)
    else:
        with path.open(encoding="utf-8") as text:
            columns = columns or text.readline().strip().split(",")
        types = {name: _TYPES.get(name, "float64") for name in columns}
        batches = pyarrow.csv.open_csv(
            path, convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=columns)
        )
        schema = batches.schema
    for batch in itertools.chain([next(batches, None) or schema.empty_table()], batches):
        yield {name: batch[name].to_numpy(zero_copy_only=False) for name in columns or schema.names}


WRITERS = {"csv": write_csv, "parquet": write_parquet}


def write_sheet(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write a small table for spreadsheets, in which no text can become a formula."""

    def as_text(value: Any) -> Any:
        return _FORMULA.sub(r"\1'\2", value) if isinstance(value, str) else value

    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([rows[0], *(map(as_text, row.values()) for row in rows)])


def read_written_sheet(path: Path) -> list[dict[str, str]]:
    """Return the cells that ``write_sheet`` wrote, without the marks that keep text from becoming a formula."""
    with path.open(encoding="utf-8", newline="") as file:
        return [{name: _DEFUSED.sub(r"\1\2", cell) for name, cell in row.items()} for row in csv.DictReader(file)]


@dataclass(frozen=True, eq=False)
class Sheet(Generic[Found]):
    """A table of text that ``read_sheet`` has opened at its header."""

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
        """Refuse a row with fewer than ``least`` cells, or with text beyond the header's last column."""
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
