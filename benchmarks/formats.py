"""Time `bigcount count` on TIFF stacks beside the same volume as zarr, then convert and count one large stack."""

import argparse
import json
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import zarr
from dask.system import CPU_COUNT
from speed import run
from volumes import write_dense_volume

_SLAB = 64


def write_tiff(path: Path, volume: Path, shape: list[int], compression: str) -> Path:
    """Write a zarr as a TIFF stack a plane at a time, repeating it until it fills ``shape``."""
    array = zarr.open_array(volume, mode="r")
    repeats = [-(-size // side) for size, side in zip(shape[1:], array.shape[1:], strict=True)]
    starts = (z % array.shape[0] for z in range(0, shape[0], _SLAB))
    slabs = (array[z : z + _SLAB] for z in starts)
    planes = (np.tile(plane, repeats)[: shape[1], : shape[2]] for slab in slabs for plane in slab)
    compressing = {} if compression == "raw" else {"compression": compression, "maxworkers": CPU_COUNT}
    tifffile.imwrite(path, planes, shape=shape, dtype=array.dtype, bigtiff=True, **compressing)
    return path


def bigcount(*arguments: object) -> tuple[float, int, int]:
    return run([sys.executable, "-m", "bigcount_cli", *map(str, arguments)])


def count(volume: Path, args: argparse.Namespace) -> tuple[float, int, int]:
    with tempfile.TemporaryDirectory(dir=volume.parent) as out:  # a new one, or finished blocks would be reused
        return bigcount("count", volume, "-o", out, "--diameter", args.diameter, "--device", args.device)


def summarise(results: list[tuple[float, int, int]]) -> dict[str, object]:
    seconds, peaks, _ = zip(*results, strict=True)
    return {
        "median_seconds": round(statistics.median(seconds), 2),
        "seconds": [round(each, 2) for each in seconds],
        "peak_gib": round(max(peaks) / 2**30, 2),
    }


def compare(volume: Path, args: argparse.Namespace) -> dict[str, object]:
    inputs = {"zarr": volume}
    inputs |= {c: write_tiff(volume.with_name(f"{c}.tif"), volume, args.shape, c) for c in args.compressions}
    # In turns, so that a change in the machine's load hits all.
    turns = [[count(path, args) for path in inputs.values()] for _ in range(args.repeats)]
    runs = dict(zip(inputs, zip(*turns, strict=True), strict=True))
    report = {name: summarise(results) | {"count": results[0][2]} for name, results in runs.items()}
    for name in args.compressions:
        report[name]["times_zarr"] = round(report[name]["median_seconds"] / report["zarr"]["median_seconds"], 2)
    return report


def measure_large(volume: Path, compression: str, args: argparse.Namespace) -> dict[str, object]:
    stack = write_tiff(volume.with_name("large.tif"), volume, args.large_shape, compression)
    store = volume.with_name("large.ome.zarr")
    report = {"convert": summarise([bigcount("convert", stack, store)])}
    for name, path in {"count_converted": store, "count_tiff": stack}.items():
        result = count(path, args)
        report[name] = summarise([result]) | {"count": result[2]}
    shutil.rmtree(store)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[512] * 3, help="multiples of 128")
    parser.add_argument("--large-shape", type=int, nargs=3, default=[512, 2048, 2048], help="z a multiple of 64")
    parser.add_argument("--compressions", nargs="+", choices=["raw", "zlib", "lzw"], default=["raw", "zlib"])
    parser.add_argument("--diameter", type=float, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3, help="of the comparison with zarr; 0 leaves it out")
    parser.add_argument("--no-large", action="store_true", help="leave the large stack out")
    parser.add_argument("--folder", help="a disk with room for three times the large stack")
    args = parser.parse_args()

    report = {**vars(args), "cores": CPU_COUNT, "large_gib": round(2 * math.prod(args.large_shape) / 2**30, 2)}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        volume = Path(folder) / "volume.zarr"
        report["true_count"] = write_dense_volume(volume, tuple(args.shape), args.diameter)
        if args.repeats:
            report["against_zarr"] = compare(volume, args)
        if not args.no_large:
            report["large"] = {each: measure_large(volume, each, args) for each in args.compressions}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
