"""What blocks of plain background cost, beside reading them and beside blocks of tissue."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from benchmarks.common.timing import run_parts
from benchmarks.common.volumes import write_dense_volume
from bigcount import Volume, open_volume
from bigcount.blockwise.checkpoint import Checkpoint, map_blocks
from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.run import Runner
from bigcount.counting.calibration.diameter import sampler_for
from bigcount.counting.count import find_in_block
from bigcount.counting.options import Options
from bigcount.counting.plan import Plan, make_plan
from bigcount.geometry import Box

_DIAMETER = 10


def background(folder: Path, args: argparse.Namespace) -> dict:
    """Blocks of camera noise, saved as in a real run, against reading them and against tissue."""
    shape, rng = (args.side,) * 3, np.random.default_rng(0)
    write_dense_volume(folder / "tissue", shape, _DIAMETER)
    tissue = zarr.open_array(folder / "tissue")
    noise = zarr.create_array(folder / "noise", shape=shape, chunks=tissue.chunks, dtype=tissue.dtype)
    for box in Box.of(shape).split((128, 128, 128)):
        noise[box.slices] = rng.poisson(100, box.shape)
    first, noise[:128, :128, :128] = noise[:128, :128, :128], tissue[:128, :128, :128]

    with Cluster("cpu").start() as runner:
        volumes = {name: open_volume(folder / name) for name in ("noise", "tissue")}
        plans = {name: _plan(runner, volume) for name, volume in volumes.items()}
        noise[:128, :128, :128] = first  # the calibration needed nuclei, but no block may hold any

        def seconds(name: str, *, only_read: bool = False) -> float:
            method, tiling = plans[name].method, plans[name].tiling
            source, work = method.source, functools.partial(find_in_block, method, "cpu")
            with tempfile.TemporaryDirectory() as out:
                start, checkpoint = time.perf_counter(), None if only_read else Checkpoint(Path(out), "", None)
                task = (lambda block, read: {"size": np.array([read(source(block)).size])}) if only_read else work
                list(map_blocks(runner, lambda: volumes[name], tiling, task, source, checkpoint))
                return time.perf_counter() - start

        turns = [(seconds("noise", only_read=True), seconds("noise"), seconds("tissue")) for _ in range(args.repeats)]
    reading, counting, dense = np.median(turns, axis=0).round(2).tolist()
    return {"reading": reading, "background": counting, "tissue": dense, "times_reading": round(counting / reading, 2)}


def _plan(runner: Runner, volume: Volume) -> Plan:
    """Calibrate and plan as a count does."""
    options, diameter = Options.load(diameter=_DIAMETER), (_DIAMETER,) * 3
    sampler = sampler_for(runner, volume, options.calibrating_model)
    calibration = options.method.calibrate(runner, volume, options, diameter, lambda: sampler)
    return make_plan(runner, volume, options.method.fit(volume.shape, calibration, options), diameter, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="of the volumes; a multiple of 128")
    run_parts((background,), parser)
