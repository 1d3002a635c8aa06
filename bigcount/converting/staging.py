"""Decode a volume once before it is counted, where reading it in boxes would decode it many times over."""

import contextlib
import hashlib
import logging
import math
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bigcount.blockwise.run import Runner
from bigcount.blockwise.task import release
from bigcount.converting.pieces import read_from, run_jobs
from bigcount.converting.scratch import discard, filling, is_shared, plan_scratch
from bigcount.geometry import Box
from bigcount.io.volume import StoredVoxels, Volume

_BLOCK_SIDE, _WINDOW_SIDE, _WINDOWS = 300, 64, 100  # what a count reads, roughly
_TOLERATED_DECODES = 4
_SMALL_BYTES = 2**24
_SPARE_BYTES = 2**28  # for the results
_PREFIX = ".bigcount-staged-"
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class _StagedVoxels(StoredVoxels):
    """Reads come from the copy, while the array and the view, and so the stamp, stay those of the source."""

    copy: StoredVoxels

    def __getitem__(self, box: tuple[slice, ...]) -> NDArray[Any]:
        return self.copy[box]


def staging_bytes(volume: Volume) -> int:
    """Return the size of the scratch copy that ``staged`` makes, or 0 where the volume needs none."""
    voxels, itemsize = math.prod(volume.shape), volume.dtype.itemsize
    cubic = max(volume.chunks) <= min(_BLOCK_SIDE, 4 * min(volume.chunks))
    # A narrow box of wide planes costs as much to decode as the planes.
    small = math.prod(map(max, volume.shape, volume.chunks)) * itemsize < _SMALL_BYTES
    if cubic or small or isinstance(volume.voxels, _StagedVoxels):
        return 0
    sampled = min(_WINDOWS * _WINDOW_SIDE**3 / voxels, 1)
    decodes = _waste(volume, _BLOCK_SIDE) + sampled * _waste(volume, _WINDOW_SIDE)
    return voxels * itemsize if decodes > _TOLERATED_DECODES else 0


def _waste(volume: Volume, side: int) -> float:
    """Return how many voxels are decoded for each one of a cube that lies anywhere."""
    decoded = np.minimum(np.add(volume.chunks, side - 1), volume.shape)
    return float((decoded / np.minimum(side, volume.shape)).prod())


@contextlib.contextmanager
def staged(runner: Runner, volume: Volume, folder: Path, *, progress: bool = False) -> Iterator[Volume]:
    """Yield the volume, reading from a scratch copy under ``folder`` if it needs one and can have one.

    The copy is removed on leaving. Of one that a killed run left, the whole pieces are used if the volume's stamp is
    the same, and otherwise it is removed. The caller must keep other runs out of ``folder`` meanwhile.
    """
    needed = staging_bytes(volume)
    stamp = volume.stamp() if needed else None
    key = hashlib.sha256(f"{stamp or uuid.uuid4()} {release()}".encode()).hexdigest()[:32]
    # The name is new for each run, which shuts out tasks that survive from the killed one.
    place = folder.absolute() / f"{_PREFIX}{key}-{uuid.uuid4().hex[:8]}"
    try:
        for left in sorted(folder.glob(f"{_PREFIX}*")):
            left.rename(place) if left.name.startswith(_PREFIX + key) and not place.exists() else discard(left)
        yield _stage(runner, volume, place, needed, progress) if needed else volume
    finally:
        discard(place)


def _stage(runner: Runner, volume: Volume, place: Path, needed: int, progress: bool) -> Volume:
    (copy,) = plan_scratch(volume, place)
    try:
        place.mkdir(parents=True, exist_ok=True)
        kept = sum(file.stat().st_size for file in place.iterdir())
        if shutil.disk_usage(place).free < needed - kept + _SPARE_BYTES:
            return _go_without(volume, place, f"a copy needs {tqdm.format_sizeof(needed, 'B')} free")
        if not is_shared(runner, place):
            return _go_without(volume, place, "not all workers can reach a copy")
        size = volume.dtype.itemsize
        with tqdm(desc="Decoding", total=needed, unit="B", unit_scale=True, smoothing=0, disable=not progress) as bar:
            for voxels in run_jobs(runner, filling(volume, [copy], copy.grid.covering(Box.of(volume.shape)))):
                bar.update(voxels * size)
    except OSError as error:  # a quota, or a disk that something else has filled meanwhile
        return _go_without(volume, place, f"a copy cannot be written ({error.strerror})")
    stored = read_from(copy, volume).voxels
    source = volume.voxels if isinstance(volume.voxels, StoredVoxels) else stored
    return replace(volume, voxels=_StagedVoxels(source.name, source.array, source.view, stored))


def _go_without(volume: Volume, place: Path, reason: str) -> Volume:
    discard(place)
    logger.warning("%s is decoded again for each block, which is slower: %s in %s.", volume.name, reason, place.parent)
    return volume
