"""The library's three ways in: count one volume, count many, or only plan. Each opens the input and the cluster."""

import contextlib
import inspect
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from distributed import Client

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import WAIT_SECONDS, Runner
from bigcount.counting.batch import Batch, count_batch, list_volumes
from bigcount.counting.count import count_volume
from bigcount.counting.forecast import forecast_volumes
from bigcount.counting.options import Options
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis
from bigcount.io.output import COUNTS, OutputFolder, local_path
from bigcount.io.selection import Selection
from bigcount.io.sources import Failure, require_opened
from bigcount.io.volume import Volume
from bigcount.results.result import Result
from bigcount.text import Progress

Folder = str | os.PathLike[str]
Unstarted = contextlib.AbstractContextManager[Runner]  #: a cluster, which starts when it is entered
Function = TypeVar("Function", bound=Callable[..., Any])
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
    progress: Progress = False,
) -> Result:
    """Count the nuclei in a 3D fluorescence volume.

    Parameters
    ----------
    source
        The path or URL of an image, a ``Volume``, or a (z, y, x) array: NumPy, zarr, dask, xarray, or any other with
        a shape, a dtype and slicing.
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
        True for progress bars on standard error, or a function ``progress(step, done, total)``. It gets the step's
        name, and None for a total that is not known.

    Returns
    -------
    Result
        The count, the table of nuclei, and any ``warnings`` that it may be wrong.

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
    keywords = {name: value for name, value in locals().items() if name != "source"}
    volumes, options, cluster, folder = _open([source], **keywords)
    if len(volumes) > 1:
        raise BigcountError(
            f"{volumes[0].listed_as} is one of {len(volumes)} volumes; choose one by its path, --scene or --time, "
            "or call bigcount.count_all."
        )
    return _count_one(volumes[0], options, cluster, folder)


def _with_options_of_count(function: Function) -> Function:
    """Show the keywords of ``count`` in a function's signature, in place of its ``**options``."""
    own, shared = inspect.signature(function), list(inspect.signature(count).parameters.values())[1:]
    function.__signature__ = own.replace(parameters=[own.parameters["sources"], *shared])  # type: ignore[attr-defined]
    return function


@_with_options_of_count
def count_all(*sources: Any, **options: Any) -> Batch:
    """Count every volume in some files, folders or arrays, on one cluster.

    Parameters
    ----------
    *sources
        Anything that ``count`` takes, or folders of images, plates and time series.
    **options
        Those of ``count``. ``out`` gets a folder for each volume, ``counts.csv`` and an overview.

    Returns
    -------
    Batch
        A row for each volume. One that cannot be counted gets the reason, and the rest go on.
    """
    return _count_many(*_open(sources, **options))


@_with_options_of_count
def forecast(*sources: Any, **options: Any) -> dict[str, Any]:
    """Plan what ``count`` or ``count_all`` would do with the same arguments, and write nothing.

    Returns
    -------
    dict
        The number of ``blocks`` and their shape, ``block``, in voxels. Also ``worker_bytes``, ``output_bytes``,
        ``seconds`` and others, which hold if the volumes are full of dense tissue.
    """
    volumes, checked, cluster, folder = _open(sources, **options)
    if not any(isinstance(volume, Volume) for volume in volumes):
        require_opened(volumes[0])
    with cluster as runner:
        return forecast_volumes(runner, volumes, checked, folder)


def count_one_or_all(*sources: Any, **options: Any) -> Result | Batch:
    """Do as ``count`` if the sources hold one volume, and otherwise as ``count_all``."""
    volumes, checked, cluster, folder = _open(sources, **options)
    if len(volumes) == 1:
        return _count_one(volumes[0], checked, cluster, folder)
    return _count_many(volumes, checked, cluster, folder)


def _open(
    sources: Sequence[Any], out: Folder | None = None, **keywords: Any
) -> tuple[list[Volume | Failure], Options, Unstarted, OutputFolder | None]:
    """Open the volumes, and make every check that needs no worker."""
    inspect.signature(count).bind(sources, **keywords)  # which refuses an unknown keyword as Python would

    def take(kind: Any) -> Any:
        return kind(**{each.name: keywords.pop(each.name) for each in fields(kind) if each.name in keywords})

    selection, cluster = take(Selection), take(Cluster)
    options = Options.load(**keywords)
    volumes = list_volumes(sources, selection, options)
    if folder := None if out is None else OutputFolder(local_path(out)):
        inputs = {volume.path for volume in volumes if isinstance(volume, Volume)}
        folder.check(*inputs, options.atlas.labels.path if options.atlas else None)
    preload = "bigcount.networks.torch_runtime" if options.model else None
    return volumes, options, cluster.start(preload=preload), folder


def _count_one(found: Volume | Failure, options: Options, cluster: Unstarted, folder: OutputFolder | None) -> Result:
    volume = require_opened(found)
    if folder and (table := folder.path.parent / COUNTS).is_file():
        logger.warning("%s will not show this count until its batch is run again.", table)
    with cluster as runner:
        return count_volume(runner, volume, options, folder)


def _count_many(
    volumes: list[Volume | Failure], options: Options, cluster: Unstarted, folder: OutputFolder | None
) -> Batch:
    with cluster as runner:
        return count_batch(runner, volumes, options, folder)
