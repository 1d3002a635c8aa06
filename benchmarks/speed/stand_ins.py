"""Time each piece of hand-written code beside the library call that it replaces, and check that both agree.

A ratio above 1 is what the library call would cost. Times are the best of some turns, after one that is not timed.
"""

import argparse
import functools
import operator
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import zarr
from scipy import ndimage
from scipy.spatial import KDTree

import bigcount
from benchmarks.common.doc_tables import figure, table
from bigcount.backend import cpu
from bigcount.geometry import Box
from bigcount.io import ome_zarr, tables
from bigcount.io.readers.zarr_direct import DirectArray
from bigcount.registration import warp
from bigcount.resample import Resampling
from bigcount.text import show

_DIAMETER, _CORE_RADIUS, _REACH = 9, 2, 4  # in voxels, as the shipped model has them
_WRITE_CSV = """
import sys, numpy, pyarrow.csv
from bigcount.io import tables
pyarrow.csv.write_csv({}(dict(id=numpy.arange(1000), z=numpy.arange(1000) / 8)), sys.stdout.buffer)
"""


@dataclass(frozen=True)
class Pair:
    """Two calls that must give the same values."""

    name: str
    library: str
    work: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    agree: Callable[[Any, Any], bool] = np.array_equal


@dataclass(frozen=True)
class Inputs:
    """Dense simulated tissue, and a folder to write in."""

    image: np.ndarray  #: a cube of uint16
    bodies: np.ndarray  #: marks its nuclei
    cores: np.ndarray  #: marks a ball at the centre of each
    folder: Path

    @classmethod
    def simulate(cls, side: int, folder: Path) -> "Inputs":
        scene = bigcount.simulate(np.random.default_rng(0), (side,) * 3, _DIAMETER)
        beside = np.ones(scene.labels.shape, bool)
        beside[*np.rint(scene.centres).astype(int).clip(0, side - 1).T] = False
        return cls(scene.as_uint16(), scene.labels > 0, ndimage.distance_transform_edt(beside) <= _CORE_RADIUS, folder)


def label(given: Inputs) -> Iterator[Pair]:
    mask = np.tile(given.cores, (2, 2, 2))
    flat = np.flatnonzero(mask)
    yield Pair(
        "`backend.cpu.label`",
        "`ndimage.label`",
        f"Cores in {show(mask.shape)}",
        lambda: cpu.label(mask, flat)[0],
        lambda: ndimage.label(mask, np.ones((3, 3, 3)))[0].ravel()[flat] - 1,
    )


def nearest(given: Inputs) -> Iterator[Pair]:
    ids, flat = ndimage.label(given.cores, output=np.uint32)[0], np.flatnonzero(given.bodies)

    def by_scipy() -> np.ndarray:
        indices = ndimage.distance_transform_edt(ids == 0, return_distances=False, return_indices=True)
        found = indices.reshape(3, -1)[:, flat]
        return ids[*found] * (np.square(found - np.unravel_index(flat, ids.shape)).sum(axis=0) <= _REACH**2)

    def are_equally_near(*choices: np.ndarray) -> bool:
        """A voxel midway between two cores may go to either. The id is a fourth axis, too long to step along."""
        tree, differ = KDTree(np.column_stack([np.argwhere(ids), 1000.0 * ids[ids > 0]])), np.not_equal(*choices)
        voxels = np.unravel_index(flat[differ], ids.shape)
        ours, theirs = (tree.query(np.column_stack([*voxels, 1000.0 * each[differ]]))[0] for each in choices)
        return np.array_equal(ours, theirs)

    work = f"Nuclei in {show(ids.shape)}"
    ours = functools.partial(cpu.nearest, ids, flat, _REACH)
    yield Pair("`backend.cpu.nearest`", "`ndimage.distance_transform_edt`", work, ours, by_scipy, are_equally_near)


def interpolator(given: Inputs) -> Iterator[Pair]:
    """Enlarge a volume. SciPy has nothing that shrinks one with the same kernel."""
    image = given.image.astype(np.float32)
    grid = Resampling(image.shape, tuple(side * 9 // 8 for side in image.shape))

    def by_taps() -> np.ndarray:
        voxels = image
        for axis in (1, 2, 0):
            voxels = cpu.interpolator(*grid.taps(axis, Box.of(grid.model_shape)), axis)(voxels)
        return voxels

    yield Pair(
        "`backend.cpu.interpolator`",
        "`ndimage.zoom`",
        f"{show(image.shape)} to {show(grid.model_shape)}",
        by_taps,
        lambda: ndimage.zoom(image, np.reciprocal(grid.step), order=1, mode="nearest", grid_mode=True),
        np.allclose,
    )


def zarr_reader(given: Inputs) -> Iterator[Pair]:
    voxels, side = np.tile(given.image, (2, 2, 2)), len(given.image)
    for layout, shards in {"chunks": None, "shards": voxels.shape}.items():
        path = given.folder / layout
        array = zarr.create_array(path, data=voxels, chunks=(side // 2,) * 3, shards=shards)
        for box in (Box.of(voxels.shape).grow(-4), Box((side,) * 3, (side,) * 3).grow(side // 6)):
            ours, theirs = (
                functools.partial(each.__getitem__, box.slices) for each in (DirectArray.of(path, array), array)
            )
            yield Pair(
                "`io.readers.zarr_direct`", "`zarr.Array[box]`", f"{show(box.shape)} from {layout}", ours, theirs
            )


def shard_writer(given: Inputs) -> Iterator[Pair]:
    voxels = np.tile(given.image, (2, 2, 2))
    levels = ome_zarr.plan_levels(voxels.shape, (1, 1, 1))[:1]
    pyramids = [ome_zarr.Pyramid(given.folder / name, voxels.dtype, levels) for name in ("ours", "theirs")]
    for pyramid in pyramids:
        ome_zarr.create_levels(pyramid)
    ours, theirs = (zarr.open_array(pyramid.folder / "0") for pyramid in pyramids)
    yield Pair(
        "`io.ome_zarr.write_shards`",
        "`zarr.Array[box] =`",
        show(voxels.shape),
        lambda: ome_zarr.write_shards(pyramids[0], 0, (), Box.of(voxels.shape), voxels),
        lambda: theirs.set_basic_selection(..., voxels),
        lambda *_: np.array_equal(ours[:], voxels) and np.array_equal(theirs[:], voxels),
    )


def arrow_table(given: Inputs) -> Iterator[Pair]:
    """The gain is the import of pandas, which only a fresh process shows."""
    names, rng, rows = ("`io.tables._table`", "`pyarrow.table`"), np.random.default_rng(0), given.image.size // 8
    part = {"id": np.arange(rows), **{axis: rng.random(rows) for axis in "zyx"}, "touches_face": rng.random(rows) < 0.1}
    calls = (functools.partial(make, part) for make in (tables._table, pyarrow.table))
    yield Pair(*names, f"{rows:,} rows, with pandas loaded", *calls, operator.eq)
    commands = ([sys.executable, "-c", _WRITE_CSV.format(make)] for make in ("tables._table", "pyarrow.table"))
    calls = (functools.partial(subprocess.check_output, command) for command in commands)
    yield Pair(*names, "A fresh process that writes 1,000 rows", *calls, operator.eq)


def section_resampler(given: Inputs) -> Iterator[Pair]:
    """Sample a turned tile of a colour section. Linear values may differ by 1, where a half is rounded."""
    side = 2 * len(given.image)
    section = np.tile(given.image[:3] * (255 / given.image.max()), (1, 4, 4)).astype(np.uint8)
    points = np.tensordot([[0.995, -0.1], [0.1, 0.995]], np.indices((side, side)), 1) + side / 3 + 1e-4

    def by_scipy(order: int) -> np.ndarray:
        return np.array([ndimage.map_coordinates(channel, points, order=order, mode="nearest") for channel in section])

    for order, sample in enumerate((warp._nearest, warp._linear)):
        yield Pair(
            f"`{sample.__module__.removeprefix('bigcount.')}.{sample.__name__}`",
            "`ndimage.map_coordinates`",
            f"{show((side, side))} pixels in colour",
            functools.partial(sample, section, *points),
            functools.partial(by_scipy, order),
            functools.partial(np.allclose, rtol=0, atol=order),
        )


PARTS = (label, nearest, interpolator, zarr_reader, shard_writer, arrow_table, section_resampler)


def compare(pair: Pair, repeats: int) -> list[str]:
    """Return a pair's row of the table, or exit if its values differ."""
    if not pair.agree(pair.ours(), pair.theirs()):
        sys.exit(f"{pair.name} and {pair.library} give different values.")
    ours, theirs = np.min([[_seconds(pair.ours), _seconds(pair.theirs)] for _ in range(repeats)], axis=0)
    return [pair.name, pair.library, pair.work, *map(figure, (1000 * ours[0], 1000 * theirs[0], *theirs / ours))]


def _seconds(call: Callable[[], object]) -> np.ndarray:
    """Return the time on the clock, and that of all threads and child processes together."""

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time() + sum(os.times()[2:4])])

    start = now()
    call()
    return now() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="of the simulated tissue; a multiple of 8")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        given = Inputs.simulate(args.side, Path(folder))
        rows = [compare(pair, args.repeats) for part in PARTS for pair in part(given)]
    print(table(("Stand-in", "Library call", "Work", "Ours, ms", "Library, ms", "Ratio", "In core-seconds"), rows))


if __name__ == "__main__":
    main()
