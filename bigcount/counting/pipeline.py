"""The main job, from a source to a result."""

import functools
import logging
import math
import numbers
import os
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from distributed import Client
from tqdm import tqdm

from bigcount.backend import Device, choose_device, get_backend
from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import Reader, Runner
from bigcount.blockwise.tiling import Tiling, plan_tiling
from bigcount.counting.calibrate import Calibration, calibrate
from bigcount.counting.components import NO_CORES, BlockCores, Cores
from bigcount.counting.gan import plan_gan
from bigcount.counting.merge import merge_cores
from bigcount.counting.objects import plan_objects
from bigcount.counting.plan import (
    Finder,
    Plan,
    check_diameter,
    check_method,
    check_threshold,
    choose_spacing,
    uses_model,
)
from bigcount.counting.table import tabulate
from bigcount.counting.watershed import plan_watershed
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, as_shape, per_axis, show
from bigcount.io.results import FORMAT_VERSION, check_output, write_results
from bigcount.io.sources import open_volume
from bigcount.io.volume import Volume
from bigcount.networks.weights import SHIPPED, load_model

_MAX_WORKERS = 1024
logger = logging.getLogger("bigcount")


@dataclass(frozen=True, eq=False)
class Result:
    count: int
    nuclei: pd.DataFrame = field(repr=False)  #: the content of ``nuclei.csv``
    summary: dict[str, Any] = field(repr=False)  #: the content of ``summary.json``


def count(
    source: Any,
    *,
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    channel: str | int | None = None,
    out: str | os.PathLike[str] | None = None,
    method: str = "gan",
    model: str | os.PathLike[str] | None = None,
    threshold: float | None = None,
    block: PerAxis | None = None,
    device: str = "auto",
    workers: int | None = None,
    client: Client | None = None,
    progress: bool = False,
) -> Result:
    """Count the nuclei in a 3D fluorescence volume.

    Parameters
    ----------
    source
        The path of a zarr array, an OME-Zarr image or a TIFF stack; or a (z, y, x) NumPy, zarr or dask array.
    diameter
        The width of a typical nucleus, one number or (z, y, x): in µm where the spacing is known, and in
        voxels where it is not. By default it is estimated. ``"objects"`` needs none.
    spacing
        The voxel size in µm, (z, y, x). By default it is read from the file.
    channel
        The name or index of the nuclear stain, where there are several channels.
    out
        A folder for ``nuclei.csv`` and ``summary.json``. By default nothing is written.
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
        The number of threads, or of GPUs. By default, all of them.
    client
        A dask client to run on, in place of a local cluster.
    progress
        Whether to show progress bars on standard error.

    Raises
    ------
    BigcountError
        If the input or an option cannot be used. Nothing is written then.

    Examples
    --------
    >>> import numpy as np
    >>> z, y, x = np.ogrid[:32, :48, :48]
    >>> ball = (z - 16) ** 2 + (y - 20) ** 2 + (x - 30) ** 2 < 25
    >>> count(100 + 900 * ball, diameter=10, device="cpu")
    Result(count=1)
    """
    volume = open_volume(source, channel)
    check_method(method, has_model=model is not None, has_diameter=diameter is not None)
    weights = load_model(SHIPPED if model is None else Path(model))
    spacing_um = choose_spacing(volume, spacing)
    threshold = check_threshold(method, threshold)
    given_voxels = None if diameter is None else check_diameter(volume, spacing_um, diameter)[1]
    asked_block = None if block is None else as_shape(map(math.ceil, per_axis("--block", block)))
    if workers is not None and client is not None:
        raise BigcountError("A client brings its own workers; pass either workers or client.")
    if workers is not None and not (isinstance(workers, numbers.Integral) and 1 <= workers <= _MAX_WORKERS):
        raise BigcountError(f"--workers must be a whole number from 1 to {_MAX_WORKERS}, not {workers}.")
    if out is not None:
        check_output(Path(out), volume.path)
    chosen = client.submit(choose_device, device, pure=False).result() if client else choose_device(device)
    _announce(volume, spacing_um, chosen)

    with Cluster(device, workers, None, client).start() as runner:
        if method == "objects":
            calibration, plan = None, plan_objects(runner, volume, threshold, given_voxels, progress=progress)
        else:
            calibration = calibrate(runner, volume, weights, spacing_um, diameter, progress=progress)
            if method == "watershed":
                plan = plan_watershed(runner, volume, calibration, threshold)
            else:
                plan = plan_gan(volume, calibration, weights, threshold)
        scale = plan.scale
        tiling = plan_tiling(scale.model_shape, plan.tile, scale.step, asked_block or plan.usual_block, runner.slots)
        cores = _map_cores(runner, volume, plan.finder, tiling, chosen, progress) if plan.finder else NO_CORES

    nuclei = tabulate(cores, scale, spacing_um, calibration.diameter_voxels if calibration else None)
    summary = _summarise(len(nuclei), volume, spacing_um, calibration, method, plan, tiling, chosen)
    summary["diameter_estimated"] = calibration is not None and diameter is None
    used = uses_model(method, has_diameter=diameter is not None)
    summary["model"] = {"path": model and os.fspath(model), "sha256": weights.sha256} if used else None
    if out is not None:
        write_results(Path(out), nuclei, summary)
    return Result(len(nuclei), nuclei, summary)


def _map_cores(runner: Runner, volume: Volume, finder: Finder, tiling: Tiling, device: Device, progress: bool) -> Cores:
    work = functools.partial(_block_cores, finder, device)
    pieces = ((box, [finder.source(box)]) for box in tiling.blocks())
    finished = runner.map(volume, work, pieces)
    # Workers finish in bursts, so the time left comes from the mean rate and not from the latest.
    with tqdm(finished, "Counting", tiling.block_count, unit=" blocks", smoothing=0, disable=not progress) as bar:
        return finder.accept(merge_cores([cores for _, cores in bar], tiling.shape))


def _block_cores(finder: Finder, device: Device, block: Box, read: Reader) -> BlockCores:
    return finder.find(get_backend(device), block, read)


def _announce(volume: Volume, spacing_um: Lengths | None, device: Device) -> None:
    channel = f", channel {volume.channel}" if volume.channel else ""
    logger.info("Volume    %s voxels (z, y, x) of %s%s", show(volume.shape), volume.dtype.name, channel)
    logger.info("Spacing   %s", f"{show(spacing_um)} µm" if spacing_um else "unknown: lengths are voxels")
    logger.info("Device    %s", device)


def _summarise(
    found: int,
    volume: Volume,
    spacing_um: Lengths | None,
    calibration: Calibration | None,
    method: str,
    plan: Plan,
    tiling: Tiling,
    device: Device,
) -> dict[str, Any]:
    voxels = math.prod(volume.shape)
    volume_mm3 = voxels * math.prod(spacing_um) / 1e9 if spacing_um else None
    return {
        "format_version": FORMAT_VERSION,
        "count": found,
        "volume_mm3": volume_mm3,
        "density_per_mm3": found / volume_mm3 if volume_mm3 else None,
        "density_per_megavoxel": found / voxels * 1e6,
        "input": volume.name,
        "shape": list(volume.shape),
        "dtype": volume.dtype.name,
        "channel": volume.channel,
        "spacing_um": spacing_um and list(spacing_um),
        "diameter": calibration and list(calibration.diameter),
        "diameter_voxels": calibration and list(calibration.diameter_voxels),
        "method": method,
        "threshold": plan.threshold,
        "intensity": plan.intensity and asdict(plan.intensity),
        "device": device,
        "blocks": tiling.block_count,
        "blocks_reused": 0,
        "block": [round(side * step) for side, step in zip(tiling.block, plan.scale.step, strict=True)],
        "versions": {name: version(name) for name in ("bigcount", "torch", "numpy", "scipy", "dask", "zarr")},
    }
