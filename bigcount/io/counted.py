"""Open the folder of a finished count."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bigcount.errors import BigcountError
from bigcount.io.results import COUNTS, FORMAT_VERSION, SUMMARY, TABLES
from bigcount.io.tables import Columns, read_parts

_ESSENTIAL = ("count", "shape", "box", "spacing_um", "diameter_voxels")


@dataclass(frozen=True, eq=False)
class Counted:
    folder: Path
    summary: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Counted:
        if not (folder / SUMMARY).is_file():
            remedy = "give one of its folders" if (folder / COUNTS).is_file() else "give the OUT of a finished count"
            raise BigcountError(f"{folder} has no {SUMMARY}; {remedy}.")
        try:
            summary = json.loads((folder / SUMMARY).read_bytes())
            if summary["format_version"] > FORMAT_VERSION:
                raise BigcountError(f"{folder} was written by a newer bigcount; upgrade bigcount to use it.")
            if summary["table"] not in TABLES.values() or not set(_ESSENTIAL) <= set(summary):
                raise KeyError("table")
        except (KeyError, TypeError, ValueError) as error:
            raise BigcountError(f"{folder / SUMMARY} is not a summary of bigcount count; count again.") from error
        return cls(folder, summary)

    @property
    def table(self) -> Path:
        return self.folder / str(self.summary["table"])

    def parts(self, *columns: str) -> Iterator[Columns]:
        """Yield some columns of the table, part by part. It must still have the summary's number of rows."""
        rows = 0
        try:
            for part in read_parts(self.table, list(columns)):
                rows += len(part[columns[0]])
                yield part
        except (KeyError, OSError, ValueError) as error:
            raise self._changed() from error
        if rows != self.summary["count"]:
            raise self._changed()

    def _changed(self) -> BigcountError:
        return BigcountError(f"{self.table} is missing or was edited; move it away, and run the same count again.")
