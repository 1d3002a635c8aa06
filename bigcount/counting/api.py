"""The library's three ways in: count one volume, count many, or only plan."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from distributed import Client

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import WAIT_SECONDS
from bigcount.counting.batch import Batch, count_batch
from bigcount.counting.entries import Entry, list_entries
from bigcount.counting.forecast import forecast_entries
from bigcount.counting.options import Options
from bigcount.counting.pipeline import Result, count_volume
from bigcount.counting.workforce import Workforce
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis
from bigcount.io.results import COUNTS, check_output
from bigcount.io.sources import Selection

Folder = str | os.PathLike[str]
logger = logging.getLogger("bigcount")


def count(
    source: Any,
    *,
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    channel: str | int | None = None,
    scenes: Sequence[str | int] | str | int | None = None,
    timepoints: Sequence[int] | int | None = None,
    box: Sequence[tuple[int | None, int | None]] | None = None,
    level: int | None = None,
    axes: str | None = None,
    out: Folder | None = None,
    table: str = "csv",
    labels: bool = False,
    regions: Any = None,
    region_names: Any = None,
    method: str = "gan",
    model: Folder | None = None,
    threshold: float | None = None,
    block: PerAxis | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: Folder | None = None,
    client: Client | None = None,
    wait: float = WAIT_SECONDS,
    progress: bool = False,
) -> Result:
    """Count the nuclei in a 3D fluorescence volume.

    Parameters
    ----------
    source
        The path or URL of an image, or a (z, y, x) NumPy, zarr or dask array.
    diameter
        The width of a typical nucleus, one number or (z, y, x): in µm where the spacing is known, and in
        voxels where it is not. By default it is estimated, and one that is a little off is corrected.
        ``"objects"`` needs none.
    spacing
        The voxel size in µm, (z, y, x). By default it is read from the file.
    channel
        The name or index of the nuclear stain, where there are several channels and no name tells.
    scenes, timepoints
        Which scenes or wells, by name or index, and which time points. By default, all.
    box
        Start and stop along z, y and x of the part to count.
    level
        Of a pyramid. By default, the full resolution.
    axes
        Such as ``"czyx"``, where the source names none or the wrong ones.
    out
        A folder for the table and ``summary.json``, and for the finished blocks that a second call reuses.
        By default nothing is written.
    table
        ``"csv"`` or ``"parquet"``.
    labels
        Whether to grow whole nuclei, measure them, and give their label volume.
    regions, region_names
        A label volume at any resolution to count within, as a path or an array; and a table or a mapping of names.
    method
        ``"gan"``, or one of the classical baselines: ``"watershed"`` or ``"objects"``.
    model
        A weight file from ``bigcount train counter``, in place of the shipped one. ``"watershed"`` takes one
        only to estimate the diameter, and ``"objects"`` takes none.
    threshold
        For ``"gan"``, the level of the distance map above which cores lie, between 0 and 1; by default, the
        model's own. For the baselines, the least intensity of the foreground; by default, Otsu's.
    block
        Input voxels in a task, rounded to whole tiles. It changes memory and speed, never the answer.
    device
        ``"auto"``, ``"cpu"`` or ``"cuda"``.
    workers
        The number of threads, or of GPUs. By default, all that the job may use.
    scheduler, client
        A dask scheduler's address or file, or a client, to run on in place of a local cluster.
    wait
        Seconds to wait for a scheduler, and for a worker whenever there is none.
    progress
        Whether to show progress bars on standard error.

    Raises
    ------
    BigcountError
        If the input or an option cannot be used, or the run cannot go on. No result is written then.

    Examples
    --------
    >>> import numpy as np
    >>> z, y, x = np.ogrid[:32, :48, :48]
    >>> ball = (z - 16) ** 2 + (y - 20) ** 2 + (x - 30) ** 2 < 25
    >>> count(100 + 900 * ball, diameter=10, device="cpu")
    Result(count=1)
    """
    keywords = {name: value for name, value in locals().items() if name not in ("source", "out")}
    job = Job.prepare([source], out, keywords)
    if len(job.entries) > 1:
        raise BigcountError(
            f"{job.entries[0].source} is one of {len(job.entries)} volumes; choose one by its path, scenes= or "
            "timepoints=, or call bigcount.count_all."
        )
    return job.count_one()


def count_all(*sources: Any, out: Folder | None = None, **options: Any) -> Batch:
    """Count every volume in some files, folders or arrays, on one cluster. The options are those of ``count``.

    A volume that cannot be counted gets a row with the reason, and the rest go on.
    """
    return Job.prepare(sources, out, options).count_each()


def forecast(*sources: Any, out: Folder | None = None, **options: Any) -> dict[str, Any]:
    """Plan what ``count`` or ``count_all`` would do with these arguments, and write nothing."""
    return Job.prepare(sources, out, options).forecast()


@dataclass(frozen=True)
class Job:
    """Volumes and options that have passed every check that needs no worker."""

    entries: list[Entry]
    options: Options
    cluster: Cluster
    out: Path | None

    @classmethod
    def prepare(cls, sources: Sequence[Any], out: Folder | None, keywords: dict[str, Any]) -> "Job":
        rest = dict(keywords)

        def take(kind: Any) -> Any:
            return kind(**{each.name: rest.pop(each.name) for each in fields(kind) if each.name in rest})

        selection, cluster = take(Selection), take(Cluster)
        options = Options(**rest)
        entries = list_entries(sources, selection, options)
        folder = None if out is None else Path(out)
        if folder:
            inputs = {entry.volume.path for entry in entries if entry.volume}
            check_output(folder, *inputs, options.atlas.labels.path if options.atlas else None)
        return cls(entries, options, cluster, folder)

    def count_one(self) -> Result:
        volume = self.entries[0].require()
        if self.out and (table := self.out.parent / COUNTS).is_file():
            logger.warning("%s will not show this count until its batch is run again.", table)
        with self._workforce() as force:
            return count_volume(force, volume, self.options, self.out)

    def count_each(self) -> Batch:
        with self._workforce() as force:
            return count_batch(force, self.entries, self.options, self.out)

    def forecast(self) -> dict[str, Any]:
        if not any(entry.volume for entry in self.entries):
            self.entries[0].require()
        with self._workforce() as force:
            return forecast_entries(force, self.entries, self.options, self.out)

    @contextlib.contextmanager
    def _workforce(self) -> Iterator[Workforce]:
        with self.cluster.start() as runner:
            yield Workforce.meet(runner, self.cluster.device)
