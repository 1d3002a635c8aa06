"""The output folder of a registration: results that appear whole, and none that replace a user's file."""

import os
from collections.abc import Mapping
from pathlib import Path

from bigcount.converting.scratch import discard
from bigcount.errors import BigcountError
from bigcount.io.atomic import require_outside, require_writable
from bigcount.io.remote import is_url
from bigcount.io.results import REPORT, SUMMARY, WORK, Ledger, Output, digest_of
from bigcount.registration.saved import TRANSFORMS

VOLUME, TABLE = "volume.ome.zarr", "sections.csv"
_RESULTS = (VOLUME, TRANSFORMS, TABLE, REPORT, SUMMARY)  # in the order in which they appear
_LEDGER = "registered"


def as_local(out: str | os.PathLike[str]) -> Path:
    if is_url(out):
        raise BigcountError("The output cannot be a URL; write to a disk, and upload the result.")
    return Path(out)


def check_folder(out: Path, sources: tuple[Path, ...]) -> None:
    for source in sources:
        require_outside(out, source)
        if any(source.resolve().is_relative_to(out.resolve() / name) for name in (*_RESULTS, WORK)):
            raise BigcountError(f"{source} would be replaced by this run; move it, or choose another folder with -o.")
    require_writable(out / WORK / _LEDGER)
    _own_results(out)


def publish(output: Output, drafts: Mapping[str, Path]) -> None:
    """Replace an earlier run's results. The summary goes first and comes last, so it only stands by a whole set."""
    earlier = _own_results(output.path)
    Ledger(output.work / _LEDGER).add(*map(digest_of, drafts.values()))
    for name in reversed(earlier):
        path = output.path / name
        discard(path.replace(output.work / f"old-{name}.partial")) if path.is_dir() else path.unlink()
    for name in _RESULTS:
        drafts[name].replace(output.path / name)


def _own_results(out: Path) -> list[str]:
    found = [name for name in _RESULTS if os.path.lexists(out / name)]
    for name in found:
        if digest_of(out / name) not in Ledger(out / WORK / _LEDGER):
            raise BigcountError(
                f"{out / name} was edited or was not written by `bigcount register`; "
                "move it, or choose another folder with -o."
            )
    return found
