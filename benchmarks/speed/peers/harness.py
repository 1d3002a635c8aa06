"""What every peer's script shares. It runs in the peer's environment, so it needs only NumPy and zarr."""

import argparse
import importlib.metadata
import json
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import zarr


def arguments(description: str, *variants: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("volume", type=lambda path: zarr.open_array(path, mode="r"))
    parser.add_argument("--crop", type=int, nargs=3, required=True, help="the voxels from the first corner")
    parser.add_argument("--diameter", type=float, required=True)
    parser.add_argument("--cores", type=int, required=True)
    parser.add_argument("--repeats", type=int, required=True)
    parser.add_argument("--points", required=True, help="the .npy file for the centres found")
    if variants:
        parser.add_argument("--variant", choices=variants, required=True)
    args = parser.parse_args()
    args.box, args.start_up = tuple(map(slice, args.crop)), _cpu_seconds()
    return args


def report(
    args: argparse.Namespace,
    work: Callable[[], Any],
    packages: list[str],
    centres: Callable[[Any], np.ndarray] | None = None,
) -> None:
    """Time ``work``, and print the figures as the last line. Taking ``centres`` from its result is not timed."""
    wall, cpu = [], []
    for _ in range(args.repeats):
        result = None  # or two would be held at once
        start, before = time.perf_counter(), _cpu_seconds()
        result = work()
        wall.append(round(time.perf_counter() - start, 3))
        cpu.append(round(_cpu_seconds() - before, 3))
    if centres:
        np.save(args.points, centres(result))
    versions = {name: importlib.metadata.version(name) for name in packages}
    times = {"start_up_cpu_seconds": round(args.start_up, 3), "crop_seconds": wall, "crop_cpu_seconds": cpu}
    print(json.dumps(times | {"versions": versions}))


def centroids(labels: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Average the (n, 3) ``voxels`` by their ``labels``."""
    sizes = np.bincount(labels)
    return np.column_stack([np.bincount(labels, axis)[sizes > 0] for axis in voxels.T]) / sizes[sizes > 0, None]


def _cpu_seconds() -> float:
    """Of this process and of its children that have ended."""
    return time.process_time() + sum(os.times()[2:4])
