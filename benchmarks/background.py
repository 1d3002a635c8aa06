"""What blocks of plain background cost, beside reading them and beside blocks of tissue."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr
from timing import run_parts
from volumes import write_dense_volume

from bigcount.blockwise.checkpoint import map_blocks
from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.tiling import plan_tiling
from bigcount.counting import old_methods as methods
from bigcount.counting.count import find_in_block
from bigcount.counting.options import Options
from bigcount.geometry import Box
from bigcount.io.sources import open_volume
from bigcount.registration.saved import Saved

_SHAPE, _DIAMETER = (512, 512, 512), 10
_VOXELS = (_DIAMETER,) * 3


def background(folder: Path, args: argparse.Namespace) -> dict:
    """Blocks of camera noise, saved as in a real run, against reading them and against tissue."""
    write_dense_volume(folder / "tissue", _SHAPE, _DIAMETER)
    tissue = zarr.open_array(folder / "tissue")
    noise = zarr.create_array(folder / "noise", shape=_SHAPE, chunks=tissue.chunks, dtype=tissue.dtype)
    rng, options = np.random.default_rng(0), Options(diameter=_DIAMETER)
    for box in Box.of(_SHAPE).split((128, 128, 128)):
        noise[box.slices] = rng.poisson(100, box.shape)
    noise[:128, :128, :128] = tissue[:128, :128, :128]

    with Cluster("cpu").start() as runner:
        volumes = {name: open_volume(folder / name) for name in ("noise", "tissue")}
        measures = {name: methods.measure(runner, volume, options, _VOXELS) for name, volume in volumes.items()}
        noise[:128, :128, :128] = noise[-128:, :128, :128]  # the survey needed nuclei, but no block may hold any

        def seconds(name: str, *, only_read: bool = False) -> float:
            plan = methods.plan(_SHAPE, options, _VOXELS, measures[name])
            tiling = plan_tiling(plan.scale.model_shape, plan.tile, plan.scale.step, None, runner.slots)
            source, work = plan.finder.source, functools.partial(find_in_block, plan.finder, "cpu")
            with tempfile.TemporaryDirectory() as out:
                start, saved = time.perf_counter(), None if only_read else Saved(Path(out), "", None)
                task = (lambda block, read: read(source(block)).size) if only_read else work
                list(map_blocks(runner, lambda: volumes[name], tiling, task, source, saved))
                return time.perf_counter() - start

        turns = [(seconds("noise", only_read=True), seconds("noise"), seconds("tissue")) for _ in range(args.repeats)]
    reading, counting, dense = np.median(turns, axis=0).round(2).tolist()
    return {"reading": reading, "background": counting, "tissue": dense, "times_reading": round(counting / reading, 2)}


if __name__ == "__main__":
    run_parts((background,), argparse.ArgumentParser(description=__doc__))
