"""What two workers on one scheduler lose against two runs of their own, and what one block costs to hand out."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import zarr
from distributed import Client
from timing import count, run_parts
from volumes import write_dense_volume

import bigcount

_DIAMETER = 10


@contextlib.contextmanager
def cluster(folder: Path, workers: int) -> Iterator[tuple[Path, psutil.Process]]:
    """Start ``dask scheduler`` and single-threaded workers on loopback, and yield the scheduler's file and process."""
    file, dask = folder / "scheduler.json", [sys.executable, "-m", "dask"]
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--memory-limit", "4GiB"]] * workers]
    processes = [psutil.Popen([*dask, *command, *common], stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(scheduler_file=file) as client:
            client.wait_for_workers(workers)
        yield file, processes[0]
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()


def throughput(folder: Path, args: argparse.Namespace) -> dict:
    """Two one-worker runs count half a volume each, side by side. Two new workers count the whole."""
    depth, *plane = args.shape
    write_dense_volume(folder / "whole", (depth, *plane), _DIAMETER)
    write_dense_volume(folder / "half", (depth // 2, *plane), _DIAMETER)

    def apart() -> float:
        with ThreadPoolExecutor(2) as pool:
            runs = pool.map(lambda _: count(folder / "half", "--diameter", _DIAMETER, "--workers", 1), range(2))
            return max(run.seconds for run in runs)

    def on_scheduler() -> float:
        with cluster(folder, 2) as (file, _):
            return count(folder / "whole", "--diameter", _DIAMETER, "--scheduler", file).seconds

    def threads() -> float:
        return count(folder / "whole", "--diameter", _DIAMETER, "--workers", 2).seconds

    ways = (apart, on_scheduler, threads)
    turns = [[round(way(), 2) for way in ways] for _ in range(args.repeats)]
    report = {way.__name__: list(seconds) for way, seconds in zip(ways, zip(*turns, strict=True), strict=True)}
    medians = {name: statistics.median(seconds) for name, seconds in report.items()}
    return report | {
        f"{name}_share": round(medians["apart"] / medians[name], 3) for name in ("on_scheduler", "threads")
    }


def cost(folder: Path, args: argparse.Namespace) -> dict:
    """Count 30,720 blocks that hold nothing, and charge all processor time of the scheduler and the client to them."""
    zarr.create_array(folder / "empty", shape=(480, 512, 512), chunks=(16, 16, 16), dtype="uint16")
    call, client = bigcount.count, psutil.Process()
    with cluster(folder, 2) as (file, scheduler):
        before, start = [sum(process.cpu_times()[:2]) for process in (scheduler, client)], time.perf_counter()
        result = call(folder / "empty", out=folder / "out", method="objects", threshold=1, block=16, scheduler=file)
        after, seconds = [sum(process.cpu_times()[:2]) for process in (scheduler, client)], time.perf_counter() - start
    blocks = result.summary["blocks"]
    scheduler_ms, client_ms = (round(1000 * (b - a) / blocks, 2) for a, b in zip(before, after, strict=True))
    return {"blocks": blocks, "seconds": round(seconds, 1), "scheduler_ms": scheduler_ms, "client_ms": client_ms}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[1024, 1024, 512], help="z a multiple of 256")
    run_parts((throughput, cost), parser)
