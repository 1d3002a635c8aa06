"""The result of a count, as ``count`` returns it and ``load`` reads it back."""

from __future__ import annotations

import functools
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError, for_caller
from bigcount.io.output import COUNTS, FORMAT_VERSION, LABELS, REGIONS, SUMMARY, TABLES, OutputFolder
from bigcount.io.remote import is_url
from bigcount.io.tables import Columns, read_parts, read_written_sheet
from bigcount.results.table import Table, points_of
from bigcount.text import show

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd
    import zarr

    from bigcount.io.volume import Volume

Summary = dict[str, Any]
_ESSENTIAL = ("count", "shape", "box", "spacing_um", "diameter_voxels")
_BLOCKS = dict.fromkeys(("blocks", "blocks_reused", "block"))  # which a rerun may change, though never the answer
_REGION_TYPES = {"id": int, "name": str, "count": int, "voxels": int}  # other columns are floats, or empty


@dataclass(frozen=True)
class MethodInfo:
    """What options and reports need to know of a counting method."""

    title: str
    #: For a paper's methods. It may hold ``{threshold}`` and ``{weights}``.
    description: str
    runs_network: bool = False
    needs_diameter: bool = True
    has_scores: bool = True  #: whether ``score`` ranks its detections, whose cores are smaller than nuclei


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The nuclei of one volume. Whatever takes the folder of a count takes this too.

    Attributes
    ----------
    summary : dict
        The content of ``summary.json``.
    path : Path or None
        The folder that holds the result, if it was written to one.
    """

    summary: Summary
    path: Path | None = None
    # What is None here is read from the folder.
    _table: Table | None = None
    _regions: list[dict[str, Any]] | None = None
    _labels: zarr.Array[Any] | None = None
    _absolute: Path | None = field(init=False)  # the path, for after a change of the working directory

    def __post_init__(self) -> None:
        object.__setattr__(self, "_absolute", self.path and self.path.absolute())

    def __repr__(self) -> str:
        return f"Result(count={self.count}{f', warnings={self.warnings}' if self.warnings else ''})"

    def __fspath__(self) -> str:
        return os.fspath(self.folder.path)

    @property
    def count(self) -> int:
        """The number of nuclei."""
        return int(self.summary["count"])

    @property
    def warnings(self) -> list[str]:
        """Why the count may be wrong, each with a remedy. It is empty where no doubt was found."""
        return [for_caller(warning) for warning in self.summary.get("warnings", ())]

    @functools.cached_property
    def nuclei(self) -> pd.DataFrame:
        """The content of ``nuclei.csv``, one row a nucleus. It is made on first use, since it may be large."""
        import pandas as pd

        table = pd.concat(map(pd.DataFrame, self.parts()), ignore_index=True)
        is_signed = "region" in table and table["region"].to_numpy().max(initial=0) < 2**63
        return table.astype({"region": np.int64}) if is_signed else table

    @property
    def points(self) -> NDArray[np.float64]:
        """The centres as an (n, 3) array of z, y and x, in voxels of ``image``."""
        return np.concatenate([points_of(part, (0, 0, 0)) for part in self.parts(*"zyx")])

    @property
    def regions(self) -> pd.DataFrame | None:
        """The content of ``regions.csv``, or None if no regions were given."""
        import pandas as pd

        if not self.summary.get("regions"):
            return None
        return pd.DataFrame(self._regions or _read_regions(self._stored(REGIONS)))

    @property
    def labels(self) -> da.Array | None:
        """The (z, y, x) label volume of the counted box, read lazily; or None without ``labels=True``."""
        import dask.array as da

        if not self.summary.get("labels"):
            return None
        labels = self._labels if self._labels is not None and not self.path else open_labels_array(self._stored(LABELS))
        lazy: da.Array = da.from_array(labels, labels.shards, name=False)
        return lazy

    @property
    def image(self) -> Volume:
        """The image that was counted, opened again from its file. It is whole, even if only a box was counted."""
        return self.open_image()

    @property
    def folder(self) -> OutputFolder:
        """The output folder. A result that was never written has none, which is an error."""
        if not (self.path and self._absolute):
            raise BigcountError("This result is in no folder; count again, and give one with -o.")
        return OutputFolder(self.path if self.path.absolute() == self._absolute else self._absolute)

    def parts(self, *columns: str) -> Iterator[Columns]:
        """Yield some or all columns of the table as NumPy arrays, part by part, for one that is too large to hold."""
        if self._table is not None:
            yield from ({name: part[name] for name in columns or part} for part in self._table.parts())
            return
        path, rows = self._stored(self.summary["table"]), 0
        changed = BigcountError(f"{path} is missing or was edited; move it away, and run the same count again.")
        try:
            for part in read_parts(path, columns):
                rows += len(part[columns[0] if columns else "z"])
                yield part
        except (KeyError, OSError, ValueError) as error:
            raise changed from error
        if rows != self.count:
            raise changed

    def open_image(self, source: Any = None, *, boxed: bool = False) -> Volume:
        """Open the channel, scene, time point and level that were counted.

        Parameters
        ----------
        source
            The image, if it has moved or was an array. It must have the shape and type of the counted one.
        boxed
            Whether to open only the box that was counted.
        """
        # The readers take longer to load than most exports take.
        from bigcount.io.selection import Selection
        from bigcount.io.sources import open_volumes

        summary = self.summary
        if source is None:
            source = summary.get("input_path") or summary["input"]
            if not (is_url(source) or summary.get("input_path")):
                raise BigcountError(
                    f"{self.path or 'The result'} does not say where its image is; give the file, or in Python the "
                    "array, with --input."
                )
            if not (is_url(source) or Path(source).exists()):
                raise BigcountError(f"The counted image is no longer at {source}; give its new place with --input.")
        scene = "/".join(name for name in (summary["well"], summary["scene"]) if name is not None)
        times = None if summary["timepoint"] is None else [summary["timepoint"]]
        chosen = Selection(
            summary["channel"], [scene] if scene else None, times, None, summary["level"], summary["axes"]
        )
        if boxed:
            return open_volumes(source, replace(chosen, box=summary["box"]))[0]
        # An array of z, y and x stands for the channel and time point that were counted.
        is_opened = hasattr(source, "voxels")
        is_chosen = is_opened or (len(getattr(source, "shape", ())) == 3 and len(summary["axes"] or "") != 3)
        volume, *others = open_volumes(source, None if is_chosen else chosen)
        if others or (list(volume.shape), volume.dtype.name) != (summary["shape"], summary["dtype"]):
            held = f"{len(others) + 1} volumes" if others else f"{show(volume.shape)} voxels of {volume.dtype.name}"
            raise BigcountError(
                f"{volume.source} holds {held}, but the count was of {show(summary['shape'])} voxels of "
                f"{summary['dtype']}; give the counted image, without any box, with --input."
            )
        return volume.with_spacing(summary["spacing_um"]) if summary["spacing_um"] else volume

    def _stored(self, name: str) -> Path:
        """Return one of the result's files, unless a later count has taken its folder."""
        stored = load(self.folder.path)
        if json.dumps(stored.summary | _BLOCKS) != json.dumps(self.summary | _BLOCKS):
            raise _recounted(self)
        return stored.folder.path / name


def load(out: Result | str | os.PathLike[str]) -> Result:
    """Open the folder of a finished count. The table and the labels are read only when they are used.

    Raises
    ------
    BigcountError
        If the folder holds no finished count of one volume.

    Examples
    --------
    >>> load("results").nuclei.head()  # doctest: +SKIP
    """
    if isinstance(out, Result):
        return out
    if not ((folder := Path(out)) / SUMMARY).is_file():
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
    return Result(summary, folder)


def load_stored(out: Result | str | os.PathLike[str]) -> Result:
    """Load a count for code that adds to its folder, and refuse a ``Result`` that the folder no longer holds."""
    if not isinstance(out, Result):
        return load(out)
    stored = load(out._stored(SUMMARY).parent)
    # Another image may give the very same summary.
    if out._table is not None and _checksum(out) != _checksum(stored):
        raise _recounted(out)
    return stored


def _checksum(result: Result) -> int:
    return functools.reduce(lambda crc, part: zlib.crc32(points_of(part, (0, 0, 0)).data, crc), result.parts(*"zyx"), 0)


def _recounted(result: Result) -> BigcountError:
    return BigcountError(f"{result.path} now holds another count than this result; give that folder, or count again.")


def open_labels_array(store: Path) -> zarr.Array[Any]:
    """Open the full resolution of a label store."""
    import zarr

    if not store.is_dir():
        raise BigcountError(f"{store} is missing; put it back, or run the same count again.")
    return zarr.open_array(store.absolute() / "0", mode="r")


def _read_regions(path: Path) -> list[dict[str, Any]]:
    def parse(name: str, cell: str) -> Any:
        return _REGION_TYPES[name](cell) if name in _REGION_TYPES else float(cell) if cell else None

    try:
        return [{name: parse(name, cell) for name, cell in row.items()} for row in read_written_sheet(path)]
    except (OSError, TypeError, ValueError) as error:
        raise BigcountError(f"{path} is missing or was edited; move it away, and run the same count again.") from error
