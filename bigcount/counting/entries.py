"""List the volumes that some sources hold, and give each a folder of its own."""

import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from bigcount.counting.options import Options
from bigcount.errors import BigcountError
from bigcount.geometry import Lengths
from bigcount.io.remote import is_url, without_credentials
from bigcount.io.sources import Refused, Selection, find_sources, try_volumes
from bigcount.io.volume import Volume

_LONGEST_NAME = 200  # bytes; file systems allow 255
_EXTENSION = re.compile(r"(\.ome|\.companion)*(\.zarr)?\.[a-z][a-z\d]{1,4}$", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """A row of a batch: a volume that suits the options, or the reason why there is none."""

    source: str
    well: str | None = None
    scene: str | None = None
    timepoint: int | None = None
    volume: Volume | None = None
    spacing_um: Lengths | None = None
    error: BigcountError | None = None

    def require(self) -> Volume:
        if not self.volume:
            raise self.error or AssertionError
        return self.volume


def list_entries(sources: Sequence[Any], selection: Selection, options: Options) -> list[Entry]:
    entries: list[Entry] = []
    for named, group in itertools.groupby(sources, lambda source: isinstance(source, str | os.PathLike)):
        for source in find_sources(list(group)) if named else group:
            name = without_credentials(os.fspath(source)) if named else f"array {len(entries)}"
            entries += _open(source, name, selection, options)
    if not entries:
        raise BigcountError("There is nothing to count; give at least one image, or a folder that holds some.")
    return entries


def _open(source: Any, name: str, selection: Selection, options: Options) -> Iterator[Entry]:
    try:
        found = try_volumes(source, selection)
    except BigcountError as error:
        found = [Refused(None, None, error)]
    for each in found:
        if isinstance(each, Refused):
            yield Entry(name, each.well, each.scene, error=each.error)
            continue
        try:
            yield Entry(name, each.well, each.scene, each.timepoint, each, options.check(each))
        except BigcountError as error:
            yield Entry(name, each.well, each.scene, each.timepoint, error=error)


def name_folders(entries: list[Entry], out: Path | None = None) -> list[str]:
    """Name each after its file, with as much of the path as it takes to tell them apart, even without letter case."""
    choices = [list(_names(entry)) for entry in entries]
    uses = Counter(name.casefold() for names in choices for name in set(names))
    # Where OUT is the folder of the inputs, their names are taken.
    inputs = {entry.volume.path for entry in entries if entry.volume and entry.volume.path}
    uses.update(path.name.casefold() for path in inputs if out and path.parent == out.resolve())
    folders = [next((name for name in names if uses[name.casefold()] == 1), names[0]) for names in choices]
    repeats: Counter[str] = Counter()
    for index, name in enumerate(folders):
        if uses[name.casefold()] > 1:
            repeats[name.casefold()] += 1
            folders[index] = f"{name}~{repeats[name.casefold()]}"
    return folders


def _names(entry: Entry) -> Iterator[str]:
    *parents, file = (PurePath(entry.source) if is_url(entry.source) else Path(os.path.abspath(entry.source))).parts  # noqa: PTH100
    within = [entry.well, entry.scene, None if entry.timepoint is None else f"t{entry.timepoint:04}"]
    for depth in range(max(len(parents), 1)):
        # With its dot, a file called summary.json would name a folder that takes a result's place.
        for last in (_EXTENSION.sub("", file), file):
            text = "_".join(filter(None, [*parents[len(parents) - depth :], last, *within]))
            plain = re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", text)).strip("_-") or "volume"
            yield plain.encode()[-_LONGEST_NAME:].decode(errors="ignore")
