"""Paired synthetic volumes (Han et al., section 2.1): binary ellipsoids, their distance map and their image."""

from __future__ import annotations

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import zarr
from numpy.typing import NDArray

from bigcount.backend import Backend, choose_device, get_backend
from bigcount.blockwise.task import usable_cores, usable_memory
from bigcount.errors import BigcountError
from bigcount.geometry import PerAxis, Shape, as_shape, per_axis
from bigcount.io.output import replacing, require_new, summary_text
from bigcount.io.volume import unreadable
from bigcount.synthetic.nuclei import Packing, draw, place, place_up_to
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.scene import as_uint16
from bigcount.synthetic.stain import Stain, stain
from bigcount.text import Progress, show, tracked

if TYPE_CHECKING:
    from bigcount.training.spcyclegan import Painter

FORMAT_VERSION = 1
_INDEX = "synth.json"
_MOST_VOXELS, _MOST_VOLUMES = 256**3, 10_000
_DIAMETERS = (6, 64)
_BYTES_A_VOXEL = 250  # twice what a volume takes while it is made


@dataclass(frozen=True)
class Pair:
    """A synthetic image and its truth, all (z, y, x)."""

    image: NDArray[np.uint16]
    binary: NDArray[np.uint8]  #: nuclei, with a seam of background where two of them touch
    distance: NDArray[np.float32]  #: Euclidean, in voxels, to the background of ``binary``
    labels: NDArray[np.int32]


def synthesise(
    out: str | Path,
    *,
    volumes: int = 10,
    shape: PerAxis = 128,
    diameter: float = 12,
    nuclei: int | None = None,
    spcyclegan: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = False,
) -> list[int]:
    """Write a folder of synthetic volumes, each with its mask, distance map, labels and centres.

    Parameters
    ----------
    out
        The folder, which must not exist. It appears only once it is whole.
    volumes, shape
        How many volumes to make, and the voxels along each side or along (z, y, x).
    diameter, nuclei
        The width of a typical nucleus in voxels, and their number in each volume. By default they are dense tissue.
    spcyclegan
        A weight file from ``train_spcyclegan`` that paints the images. By default the simulator makes them.
    seed
        Of all random choices.
    device, progress
        As for ``count``.

    Returns
    -------
    list of int
        The number of nuclei in each volume.
    """
    out, backend = Path(out), get_backend(choose_device(device))
    require_new(out)
    sides = as_shape(per_axis("--shape", shape))
    painter = None
    if spcyclegan is not None:
        from bigcount.training.spcyclegan import Painter

        painter = Painter.load(Path(spcyclegan)).to(backend.device)
    _check(volumes, sides, diameter, nuclei, seed)
    diameter, seed = np.asarray(diameter).item(), np.asarray(seed).item()  # JSON lacks NumPy's numbers

    def write(folder: Path, index: int) -> int:
        pair, centres = make_pair(np.random.default_rng([seed, index]), backend, sides, diameter, nuclei, painter)
        for field in fields(pair):
            path, voxels = _array_path(folder, index, field.name), getattr(pair, field.name)
            zarr.create_array(path, data=voxels, chunks=(64, 64, 64), dimension_names=("z", "y", "x"))
        centres.round(2).to_csv(path.with_name("centres.csv"), lineterminator="\n")
        return len(centres)

    room = max(usable_memory() // (_BYTES_A_VOXEL * math.prod(sides)), 1)
    threads = 1 if painter or backend.device == "cuda" else min(usable_cores(), room)  # torch has its own
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        pool = ThreadPoolExecutor(threads)
        try:
            written = pool.map(write, [partial] * volumes, range(volumes))
            counts = list(tracked(written, progress, "Synthesising", volumes, " volumes"))
        finally:
            pool.shutdown(cancel_futures=True)
        described = {"diameter": diameter, "seed": seed, "spcyclegan": spcyclegan and str(spcyclegan), "counts": counts}
        (partial / _INDEX).write_text(summary_text({"format_version": FORMAT_VERSION, **described}))
    return counts


def make_pair(
    rng: np.random.Generator,
    backend: Backend,
    shape: Shape,
    diameter: float,
    number: int | None = None,
    painter: Painter | None = None,
) -> tuple[Pair, pd.DataFrame]:
    """Simulate a pair with ``number`` nuclei, or with dense tissue, and return it with their centres by label."""
    packing = Packing(separation=0.95, size_spread=0.1, elongation=0.15, wobble=0)
    ellipsoids = place_up_to(rng, shape, diameter, packing, number) if number else place(rng, shape, diameter, packing)
    ellipsoids = ellipsoids[ellipsoids.inside(shape)]  # as in the paper, so that the true count is beyond dispute
    if len(ellipsoids.centres) < (number or 1):
        raise BigcountError(
            f"Only about {len(ellipsoids.centres)} nuclei of {diameter:g} voxels fit in {show(shape)}; "
            "give fewer --nuclei, a smaller --diameter or a larger --shape."
        )
    nuclei = draw(rng, shape, diameter, ellipsoids, packing)
    if painter:
        image = painter.photograph(rng, nuclei, diameter)
    else:
        image = photograph(rng, stain(rng, nuclei, diameter, Stain()), diameter, Optics())
    labels = nuclei.labels()
    binary = _separated_mask(labels)
    distance = backend.to_host(backend.distance(backend.xp.asarray(binary))).astype(np.float32)
    centres = pd.DataFrame(ellipsoids.centres, pd.RangeIndex(1, len(ellipsoids.centres) + 1, name="id"), list("zyx"))
    return Pair(as_uint16(image), binary.astype(np.uint8), distance, labels), centres


def read_pairs(folder: Path) -> tuple[list[Pair], float]:
    """Return the pairs that ``synthesise`` wrote, and their diameter."""
    if not (folder / _INDEX).is_file():
        raise BigcountError(f"{folder} has no {_INDEX}; name a folder that `bigcount synth` wrote.")
    try:
        described: dict[str, Any] = json.loads((folder / _INDEX).read_text())
        if described["format_version"] > FORMAT_VERSION:
            raise BigcountError(f"{folder} was written by a newer bigcount; upgrade bigcount to use it.")
        paths = ([_array_path(folder, i, f.name) for f in fields(Pair)] for i in range(len(described["counts"])))
        pairs = [Pair(*(np.asarray(zarr.open_array(path, mode="r")) for path in four)) for four in paths]
        return pairs, float(described["diameter"])
    except (KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise unreadable(str(folder), error) from error


def _array_path(folder: Path, index: int, name: str) -> Path:
    return folder / f"{index:03}" / f"{name}.zarr"


def _separated_mask(labels: NDArray[np.int32]) -> NDArray[np.bool_]:
    binary = labels > 0
    for axis in range(3):
        ordered = labels.swapaxes(0, axis)
        binary.swapaxes(0, axis)[:-1] &= (ordered[1:] == ordered[:-1]) | (ordered[1:] == 0)
    return binary


def _check(volumes: int, shape: Shape, diameter: float, nuclei: int | None, seed: int) -> None:
    if not 1 <= volumes <= _MOST_VOLUMES or seed < 0 or (nuclei is not None and nuclei < 1):
        raise BigcountError(f"Give 1 to {_MOST_VOLUMES} --volumes, at least 1 for --nuclei, and no negative --seed.")
    if not _DIAMETERS[0] <= diameter <= _DIAMETERS[1]:
        raise BigcountError(f"--diameter must be {_DIAMETERS[0]} to {_DIAMETERS[1]} voxels, not {diameter:g}.")
    if min(shape) < 2 * diameter:
        raise BigcountError(f"{show(shape)} is under two nuclei wide; give a larger --shape.")
    if math.prod(shape) > _MOST_VOXELS:
        raise BigcountError(f"{show(shape)} is over the limit of {_MOST_VOXELS:,} voxels; make more, smaller volumes.")
