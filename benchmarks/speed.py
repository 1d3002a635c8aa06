"""Time the whole `bigcount count` command beside a scikit-image watershed, on the same volume and cores."""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from dask.system import CPU_COUNT
from volumes import write_dense_volume


def run(command: list[str]) -> tuple[float, int, int]:
    """Return a command's wall time, the peak resident bytes of all its processes together, and its count."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    return seconds, peak, int(process.stdout.read().split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[512] * 3, help="multiples of 128")
    parser.add_argument("--diameter", type=float, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave the watershed out")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        volume = f"{folder}/volume.zarr"
        true = write_dense_volume(Path(volume), tuple(args.shape), args.diameter)
        commands = {"bigcount": ["-m", "bigcount_cli", "count", "-o", f"{folder}/out", "--device", args.device]}
        if not args.no_peer:
            commands["watershed"] = [str(Path(__file__).with_name("watershed.py")), f"--workers={CPU_COUNT}"]
        runs = {name: [] for name in commands}
        for _ in range(args.repeats):  # in turns, so that a change in the machine's load hits both
            for name, command in commands.items():
                runs[name].append(run([sys.executable, *command, volume, f"--diameter={args.diameter}"]))

    report = {**vars(args), "cores": CPU_COUNT, "true_count": true}
    for name, results in runs.items():
        seconds, peaks, counts = zip(*results, strict=True)
        report[name] = {
            "median_seconds": round(statistics.median(seconds), 2),
            "seconds": [round(each, 2) for each in seconds],
            "megavoxels_per_second": round(math.prod(args.shape) / statistics.median(seconds) / 1e6, 1),
            "peak_gib": round(max(peaks) / 2**30, 2),
            "count": counts[0],
        }
    if not args.no_peer:
        report["times_faster"] = round(report["watershed"]["median_seconds"] / report["bigcount"]["median_seconds"], 2)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
