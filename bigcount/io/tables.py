"""Write tables: long ones of numbers part by part, as CSV or as Parquet, and short ones for spreadsheets."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]
# Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon.
_FORMULA = re.compile(r"""(^|[;\t\r\n])([\s"]*[=+@-])""")


def write_csv(path: Path, parts: Iterable[Columns]) -> None:
    with path.open("wb") as file:
        for index, part in enumerate(parts):
            if not index:  # pyarrow would put the names in quotes
                file.write(f"{','.join(part)}\n".encode())
            pyarrow.csv.write_csv(_table(part), file, pyarrow.csv.WriteOptions(include_header=False))


def write_parquet(path: Path, parts: Iterable[Columns]) -> None:
    from pyarrow import parquet

    tables = map(_table, parts)
    first = next(tables)
    with path.open("wb") as file, parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _table(part: Columns) -> pyarrow.Table:
    """Given NumPy's arrays, pyarrow would import pandas, which takes longer than writing 200,000 rows."""

    def column(values: NDArray[Any]) -> pyarrow.Array:
        if values.dtype.kind not in "biuf":
            return pyarrow.array(values)
        data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
        return pyarrow.Array.from_buffers(
            pyarrow.from_numpy_dtype(values.dtype), len(values), [None, pyarrow.py_buffer(data)]
        )

    return pyarrow.Table.from_arrays(list(map(column, part.values())), list(part))


def read_parts(path: Path, columns: list[str]) -> Iterator[Columns]:
    """Read columns of numbers from what either writer wrote."""
    if path.suffix == ".parquet":
        from pyarrow import parquet

        batches = parquet.ParquetFile(path).iter_batches(columns=columns)
    else:
        types = {name: pyarrow.float64() for name in columns if name not in ("id", "region", "touches_face")}
        options = pyarrow.csv.ConvertOptions(column_types=types, include_columns=columns)
        batches = pyarrow.csv.open_csv(path, convert_options=options)
    for batch in batches:
        yield {name: batch[name].to_numpy(zero_copy_only=False) for name in columns}


WRITERS = {"csv": write_csv, "parquet": write_parquet}


def write_sheet(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write a small table for spreadsheets, in which no text can become a formula."""

    def as_text(value: Any) -> Any:
        return _FORMULA.sub(r"\1'\2", value) if isinstance(value, str) else value

    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([rows[0], *(map(as_text, row.values()) for row in rows)])
