"""From any source to an OME-Zarr store."""

import glob
import logging
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client
from tqdm import tqdm

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import WAIT_SECONDS, Runner
from bigcount.converting.collection import Collection, arrange
from bigcount.converting.copying import write_coarser_levels, write_full_resolution
from bigcount.converting.display import Window, omero
from bigcount.converting.images import Bundle, FullImage, gather_images
from bigcount.converting.pyramid import plan_levels
from bigcount.converting.scratch import discard, is_shared
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis, per_axis, show
from bigcount.io.atomic import replacing, require_new, require_outside
from bigcount.io.ome_writer import Pyramid, create_levels, multiscales, write_group
from bigcount.io.remote import is_url
from bigcount.io.sources import Selection, open_source

_IMAGES_SHOWN = 5
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Conversion:
    path: Path
    images: tuple[Path, ...]  #: ``path`` itself, or each image of the series or plate


def convert(
    source: Any,
    out: str | os.PathLike[str],
    *,
    spacing: PerAxis | None = None,
    channel: str | int | None = None,
    scenes: Sequence[str | int] | None = None,
    timepoints: Sequence[int] | None = None,
    box: Sequence[tuple[int | None, int | None]] | None = None,
    level: int | None = None,
    axes: str | None = None,
    workers: int | None = None,
    scheduler: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    wait: float = WAIT_SECONDS,
    progress: bool = False,
) -> Conversion:
    """Copy a source's voxels, spacing and channel names to chunked, multiscale OME-Zarr 0.5.

    Parameters
    ----------
    source
        A path or URL of anything that ``count`` reads, or a NumPy, zarr or dask array.
    out
        The folder to make. It must not exist, and it appears only once it is whole.
    spacing
        The voxel size in µm, (z, y, x). By default, as much of it as the source states.
    channel, scenes, timepoints
        The one channel, and the scenes or wells and the time points, to keep. By default, all.
    box
        The start and stop to keep in z, y and x.
    level
        The level of a pyramid to start from.
    axes
        The source's axes, such as ``"czyx"``, where it names none or the wrong ones.
    workers, scheduler, client
        The number of threads, or else a dask cluster whose workers all reach the folder that will hold ``out``.
    wait
        How many seconds to wait for that cluster.
    progress
        Whether to show a progress bar on standard error.

    Raises
    ------
    BigcountError
        If the source, an option or the disk cannot be used. Nothing is left behind then.

    Examples
    --------
    >>> import numpy as np, tempfile, zarr
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     store = convert(np.ones((20, 100, 100), "uint8"), f"{folder}/a.ome.zarr", spacing=(2, 0.5, 0.5)).path
    ...     [zarr.open_group(store)[level].shape for level in "01"]
    [(20, 100, 100), (20, 50, 50)]
    """
    cluster = Cluster("cpu", workers, scheduler, client, wait)
    spacing_um = None if spacing is None else per_axis("--spacing", spacing)
    if is_url(out):
        raise BigcountError("The output cannot be a URL; convert to a disk, and upload the result.")
    path, opened = Path(out), open_source(source)
    require_outside(path, opened.path)
    require_new(path)
    images = gather_images(opened, Selection(channel, scenes, timepoints, box, level, axes), spacing_um)
    collection = arrange([image.first for image in images])
    _announce(images, path)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with cluster.start() as runner, replacing(path.absolute()) as partial:
            try:
                _write_store(runner, images, collection, partial, progress)
                require_new(path)
            except BaseException:
                discard(partial)
                raise
    except OSError as error:
        raise BigcountError(
            f"Cannot write {path} ({error.strerror or error}); make room for it, or choose another place."
        ) from error
    return Conversion(path, tuple(path / inner for inner in collection.paths))


def _write_store(runner: Runner, images: list[FullImage], collection: Collection, root: Path, progress: bool) -> None:
    root.mkdir()
    if not is_shared(runner, root):
        raise BigcountError(f"Not all workers can write to {root.parent}; choose an output on a disk that they share.")
    pyramids = {_plan(image, root / inner): image for image, inner in zip(images, collection.paths, strict=True)}
    for pyramid in pyramids:
        create_levels(pyramid)
    bundles = [(pyramid, bundle) for pyramid, image in pyramids.items() for bundle in _with_content(image)]
    windows: dict[tuple[Path, int], Window] = defaultdict(Window)
    total = sum(len(bundle.frames) * math.prod(bundle.volume.shape) for _, bundle in bundles)
    with tqdm(
        desc="Converting", total=total, unit=" voxels", unit_scale=True, smoothing=0, disable=not progress
    ) as bar:
        for done in write_full_resolution(runner, bundles, root / ".scratch"):
            bar.update(done.share)
            for folder, channel, window in done.windows:
                windows[folder, channel] |= window
        write_coarser_levels(runner, bundles)

    # The groups come last, so that what a killed run leaves is no image to any reader.
    for pyramid, image in pyramids.items():
        name = image.first.scene or image.first.well or Path(image.first.source).name
        shown = omero(image.channels, [windows[pyramid.folder, c] for c in range(len(image.channels))], pyramid.dtype)
        write_group(pyramid.folder, multiscales(pyramid, image.placement, name, "local mean") | shown)
    for inner, ome in collection.groups.items():
        write_group(root / inner, ome)


def _plan(image: FullImage, folder: Path) -> Pyramid:
    placement, sizes = image.placement, {"t": image.timepoints, "c": len(image.channels)}
    comparable = len(set(placement.in_um)) == 1
    levels = plan_levels(image.first.shape, placement.scale if comparable else (1.0, 1.0, 1.0))
    return Pyramid(folder, image.first.dtype, levels, tuple((axis, size) for axis, size in sizes.items() if size > 1))


def _with_content(image: FullImage) -> list[Bundle]:
    """Leave out what stores no chunk and reads as zeros, as it will in the output without being read."""
    corner = (slice(0, 1),) * 3
    kept = [b for b in image.bundles if not b.volume.is_blank() or any(b.volume.voxels[corner].tobytes())]
    if not kept:
        logger.warning("%s stores no chunks, so it is all zeros; check that it was copied whole.", image.first.name)
    return kept


def _announce(images: list[FullImage], out: Path) -> None:
    for image in images[:_IMAGES_SHOWN]:
        first, placement = image.first, image.placement
        steps = (f"{size:.4g}" if known else "?" for size, known in zip(placement.scale, placement.in_um, strict=True))
        logger.info("Image     %s", " ".join(filter(None, (first.source, first.well, first.scene))))
        logger.info("Volume    %s voxels (z, y, x) of %s", show(first.shape), first.dtype.name)
        logger.info("Spacing   %s", f"{' × '.join(steps)} µm" if any(placement.in_um) else "unknown")
        times = f", at {image.timepoints} time points" if image.timepoints > 1 else ""
        logger.info("Channels  %s%s", ", ".join(name or "one" for name in image.channels), times)
    if len(images) > _IMAGES_SHOWN:
        logger.info("and %d more images", len(images) - _IMAGES_SHOWN)
    for left in out.parent.glob(f".{glob.escape(out.name)}.*.partial*"):
        logger.warning("%s is from a conversion that was killed or still runs; once none runs, remove it.", left)
