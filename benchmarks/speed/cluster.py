"""Start an outside scheduler, and measure what one block costs to hand out."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import zarr
from distributed import Client

import bigcount


@contextlib.contextmanager
def cluster(folder: Path, workers: int) -> Iterator[tuple[Path, list[psutil.Process]]]:
    """Start ``dask scheduler`` and single-threaded workers on loopback, and yield its file and them, itself first."""
    file, dask = folder / "scheduler.json", [sys.executable, "-m", "dask"]
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--memory-limit", "4GiB"]] * workers]
    processes = [psutil.Popen([*dask, *command, *common], stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(scheduler_file=file) as client:
            client.wait_for_workers(workers)
        yield file, processes
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()
        file.unlink(missing_ok=True)


def cost(folder: Path) -> dict:
    """Count 30,720 blocks that hold nothing, and charge all processor time of the scheduler and the client to them."""
    zarr.create_array(folder / "empty", shape=(480, 512, 512), chunks=(16, 16, 16), dtype="uint16")
    call, client = bigcount.count, psutil.Process()
    with cluster(folder, 2) as (file, (scheduler, *_)):
        before, start = [sum(process.cpu_times()[:2]) for process in (scheduler, client)], time.perf_counter()
        result = call(folder / "empty", out=folder / "out", method="objects", threshold=1, block=16, scheduler=file)
        after, seconds = [sum(process.cpu_times()[:2]) for process in (scheduler, client)], time.perf_counter() - start
    blocks = result.summary["blocks"]
    scheduler_ms, client_ms = (round(1000 * (b - a) / blocks, 2) for a, b in zip(before, after, strict=True))
    return {"blocks": blocks, "seconds": round(seconds, 1), "scheduler_ms": scheduler_ms, "client_ms": client_ms}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(cost(Path(temporary)), indent=2))
