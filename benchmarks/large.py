"""How the time and memory of `bigcount count` grow with the volume; what background, labels and the report cost."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from timing import bigcount, count, in_turns, ratio, run_parts, summarise
from volumes import write_dense_volume

from bigcount.blockwise.cluster import Cluster
from bigcount.blockwise.resume import Saved, map_blocks
from bigcount.blockwise.tiling import plan_tiling
from bigcount.counting import api, methods, pipeline
from bigcount.counting.options import Options
from bigcount.counting.steps import find_in_block
from bigcount.geometry import Box
from bigcount.io.sources import open_volume

_SMALL, _LARGE, _DIAMETER = (512, 512, 512), (1024, 1024, 1280), 10
_REPORT_STEPS = ("gather", "sensitivity", "render_report")
_VOXELS = (_DIAMETER,) * 3


def size(folder: Path, args: argparse.Namespace) -> dict:
    """Ten times the voxels, and then the same command again."""
    true = {
        name: write_dense_volume(folder / name, shape, _DIAMETER)
        for name, shape in {"small": _SMALL, "large": _LARGE}.items()
    }
    report = in_turns({"small": lambda: count(folder / "small", "--diameter", _DIAMETER)}, args.repeats)
    large = ("count", folder / "large", "--diameter", _DIAMETER, "-o", folder / "out")
    forecast = api.forecast(folder / "large", diameter=_DIAMETER)
    report |= {name: summarise(bigcount(*large)) for name in ("large", "again")}
    return report | {
        "true_counts": true,
        "times_the_time": ratio(report, "large", "small"),
        "times_the_memory": ratio(report, "large", "small", "peak_gib"),
        "forecast": {"seconds": round(forecast["seconds"], 1), "gib": round(forecast["worker_bytes"] / 2**30, 2)},
    }


def background(folder: Path, args: argparse.Namespace) -> dict:
    """Blocks of camera noise, saved as in a real run, against reading them and against tissue."""
    write_dense_volume(folder / "tissue", _SMALL, _DIAMETER)
    tissue = zarr.open_array(folder / "tissue")
    noise = zarr.create_array(folder / "noise", shape=_SMALL, chunks=tissue.chunks, dtype=tissue.dtype)
    rng, options = np.random.default_rng(0), Options(diameter=_DIAMETER)
    for box in Box.of(_SMALL).split((128, 128, 128)):
        noise[box.slices] = rng.poisson(100, box.shape)
    noise[:128, :128, :128] = tissue[:128, :128, :128]

    with Cluster("cpu").start() as runner:
        volumes = {name: open_volume(folder / name) for name in ("noise", "tissue")}
        measures = {name: methods.measure(runner, volume, options, _VOXELS) for name, volume in volumes.items()}
        noise[:128, :128, :128] = noise[-128:, :128, :128]  # the survey needed nuclei, but no block may hold any

        def seconds(name: str, *, only_read: bool = False) -> float:
            plan = methods.plan(_SMALL, options, _VOXELS, measures[name])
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


def extras(folder: Path, args: argparse.Namespace) -> dict:
    """What labels and the report add."""
    write_dense_volume(folder / "in", _SMALL, _DIAMETER)
    given = (folder / "in", "--diameter", _DIAMETER)
    report = in_turns({"plain": lambda: count(*given), "labels": lambda: count(*given, "--labels")}, args.repeats)
    # No option leaves the report out, so its steps are timed inside a count.
    spent: list[float] = []
    with mock.patch.multiple(pipeline, **{name: _timed(getattr(pipeline, name), spent) for name in _REPORT_STEPS}):
        api.count(folder / "in", diameter=_DIAMETER, out=folder / "out")
    share = sum(spent) / (report["plain"]["median_seconds"] - sum(spent))
    return report | {"labels_times": ratio(report, "labels", "plain"), "report_adds": round(share, 3)}


def _timed(step: Callable, spent: list[float]) -> Callable:
    def run(*arguments: object) -> object:
        start, result = time.perf_counter(), step(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    return run


if __name__ == "__main__":
    run_parts((size, background, extras), argparse.ArgumentParser(description=__doc__))
