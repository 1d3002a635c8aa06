"""The main job, from a source to a result."""

import contextlib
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
from bigcount.blockwise.cluster import local_client
from bigcount.blockwise.run import Reader, count_slots, map_pieces
from bigcount.blockwise.tiling import Tiling, plan_tiling
from bigcount.counting.calibrate import calibrate
from bigcount.counting.components import NO_CORES, BlockCores, Cores, find_cores
from bigcount.counting.intensity import Intensity
from bigcount.counting.merge import merge_cores
from bigcount.counting.plan import PerAxis, Plan, check_diameter, choose_spacing, choose_threshold, make_plan, per_axis
from bigcount.counting.predict import predict, seen_from
from bigcount.counting.table import tabulate
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, as_shape, show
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
        voxels where it is not. By default it is estimated.
    spacing
        The voxel size in µm, (z, y, x). By default it is read from the file.
    channel
        The name or index of the nuclear stain, where there are several channels.
    out
        A folder for ``nuclei.csv`` and ``summary.json``. By default nothing is written.
    model
        A weight file from ``bigcount train counter``, in place of the shipped one.
    threshold
        The level of the distance map above which cores lie, between 0 and 1. By default, the model's own.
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
    weights = load_model(SHIPPED if model is None else Path(model))
    spacing_um = choose_spacing(volume, spacing)
    level = choose_threshold(weights, threshold)
    if diameter is not None:
        check_diameter(volume, spacing_um, diameter)
    asked_block = None if block is None else as_shape(map(math.ceil, per_axis("--block", block)))
    if workers is not None and client is not None:
        raise BigcountError("A client brings its own workers; pass either workers or client.")
    if workers is not None and not (isinstance(workers, numbers.Integral) and 1 <= workers <= _MAX_WORKERS):
        raise BigcountError(f"--workers must be a whole number from 1 to {_MAX_WORKERS}, not {workers}.")
    if out is not None:
        check_output(Path(out), volume.path)
    chosen = client.submit(choose_device, device, pure=False).result() if client else choose_device(device)
    _announce(volume, spacing_um, chosen)

    with contextlib.nullcontext(client) if client else local_client(chosen, workers) as runner:
        found = calibrate(runner, volume, weights, spacing_um, diameter, progress=progress)
        plan, intensity = make_plan(volume, weights, spacing_um, level, found.diameter), found.intensity
        tiling = plan_tiling(plan.scale.model_shape, plan.tile, plan.scale.step, asked_block, count_slots(runner))
        cores = _map_cores(runner, volume, plan, tiling, intensity, chosen, progress) if intensity else NO_CORES

    nuclei = tabulate(cores, plan)
    summary = _summarise(len(nuclei), volume, plan, tiling, intensity, chosen)
    summary["diameter_estimated"] = diameter is None
    summary["model"] = {"path": model and os.fspath(model), "sha256": weights.sha256}
    if out is not None:
        write_results(Path(out), nuclei, summary)
    return Result(len(nuclei), nuclei, summary)


def _map_cores(
    client: Client, volume: Volume, plan: Plan, tiling: Tiling, intensity: Intensity, device: Device, progress: bool
) -> Cores:
    work = functools.partial(_block_cores, plan, intensity, device)
    pieces = ((box, [plan.scale.source(seen_from(box, plan.model, plan.scale))]) for box in tiling.blocks())
    finished = map_pieces(client, volume, work, pieces)
    # Workers finish in bursts, so the time left comes from the mean rate and not from the latest.
    with tqdm(finished, "Counting", tiling.block_count, unit=" blocks", smoothing=0, disable=not progress) as bar:
        return merge_cores([cores for _, cores in bar], tiling.shape)


def _block_cores(plan: Plan, intensity: Intensity, device: Device, block: Box, read: Reader) -> BlockCores:
    backend = get_backend(device)
    distance = predict(backend, read, block, model=plan.model, scale=plan.scale, intensity=intensity, tile=plan.tile)
    return find_cores(backend, distance, int(plan.threshold * 255), block, plan.scale.model_shape)


def _announce(volume: Volume, spacing_um: Lengths | None, device: Device) -> None:
    channel = f", channel {volume.channel}" if volume.channel else ""
    logger.info("Volume    %s voxels (z, y, x) of %s%s", show(volume.shape), volume.dtype.name, channel)
    logger.info("Spacing   %s", f"{show(spacing_um)} µm" if spacing_um else "unknown: lengths are voxels")
    logger.info("Device    %s", device)


def _summarise(
    found: int, volume: Volume, plan: Plan, tiling: Tiling, intensity: Intensity | None, device: Device
) -> dict[str, Any]:
    voxels = math.prod(volume.shape)
    volume_mm3 = voxels * math.prod(plan.spacing_um) / 1e9 if plan.spacing_um else None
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
        "spacing_um": plan.spacing_um and list(plan.spacing_um),
        "diameter": list(plan.diameter),
        "diameter_voxels": list(plan.diameter_voxels),
        "method": "gan",
        "threshold": plan.threshold,
        "intensity": intensity and asdict(intensity),
        "device": device,
        "blocks": tiling.block_count,
        "blocks_reused": 0,
        "block": [round(side * step) for side, step in zip(tiling.block, plan.scale.step, strict=True)],
        "versions": {name: version(name) for name in ("bigcount", "torch", "numpy", "scipy", "dask", "zarr")},
    }
