"""The output folder: results appear whole, and replace only what bigcount itself wrote."""

import hashlib
import json
from pathlib import Path
from typing import Any

import pandas as pd

from bigcount.errors import BigcountError
from bigcount.io.atomic import replacing, require_outside, require_writable

FORMAT_VERSION = 1
TABLE, SUMMARY = "nuclei.csv", "summary.json"
_LEDGER = ".bigcount-files"  # the SHA-256 of each file that bigcount wrote here, one a line


def check_output(out: Path, source: Path | None = None) -> None:
    """Refuse a folder that cannot take a result, or where one would harm the input or the user's own files."""
    require_outside(out, source)
    require_writable(out / SUMMARY)
    ours = (out / _LEDGER).read_text().split() if (out / _LEDGER).is_file() else []
    for path in (out / TABLE, out / SUMMARY):
        if path.exists() and not (path.is_file() and _digest(path) in ours):
            raise BigcountError(
                f"{path} was edited or was not written by bigcount; move it, or choose another folder with -o."
            )


def write_results(out: Path, nuclei: pd.DataFrame, summary: dict[str, Any]) -> None:
    """Write both files. The summary goes first and comes last, so it never describes another run's table."""
    check_output(out)
    out.mkdir(parents=True, exist_ok=True)
    with replacing(out / SUMMARY) as new_summary, replacing(out / TABLE) as new_table:
        nuclei.to_csv(new_table, index=False, lineterminator="\n")
        new_summary.write_text(summary_text(summary))
        with (out / _LEDGER).open("a") as ledger:
            ledger.write(f"{_digest(new_table)}\n{_digest(new_summary)}\n")
        (out / SUMMARY).unlink(missing_ok=True)


def summary_text(summary: dict[str, Any]) -> str:
    return json.dumps(summary, indent=2) + "\n"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
