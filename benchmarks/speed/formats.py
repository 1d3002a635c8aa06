"""Time `bigcount count` on TIFF: beside the same volume as zarr, on one large stack, and on many small ones."""

import argparse
import functools
import itertools
import shutil
from pathlib import Path

import numpy as np
import tifffile
import zarr

from benchmarks.common import timing
from benchmarks.common.volumes import write_dense_volume
from bigcount.blockwise.task import usable_cores
from bigcount.geometry import Box

_SLAB, _STACK = 64, (32, 128, 128)


def write_tiff(path: Path, volume: Path, shape: list[int], compression: str) -> Path:
    """Write a zarr as a TIFF stack a plane at a time, repeating it until it fills ``shape``."""
    array = zarr.open_array(volume, mode="r")
    repeats = [-(-size // side) for size, side in zip(shape[1:], array.shape[1:], strict=True)]
    starts = (z % array.shape[0] for z in range(0, shape[0], _SLAB))
    slabs = (array[z : z + _SLAB] for z in starts)
    planes = (np.tile(plane, repeats)[: shape[1], : shape[2]] for slab in slabs for plane in slab)
    compressing = {} if compression == "raw" else {"compression": compression, "maxworkers": usable_cores()}
    tifffile.imwrite(path, planes, shape=shape, dtype=array.dtype, bigtiff=True, **compressing)
    return path


def count(source: Path, args: argparse.Namespace) -> timing.Run:
    return timing.count(source, "--diameter", args.diameter, "--device", args.device, folder=args.folder)


def against_zarr(folder: Path, args: argparse.Namespace) -> dict:
    volume = _write_volume(folder, args)
    inputs = {"zarr": volume}
    inputs |= {c: write_tiff(volume.with_name(f"{c}.tif"), volume, args.shape, c) for c in args.compressions}
    report = timing.in_turns(
        {name: functools.partial(count, path, args) for name, path in inputs.items()}, args.repeats
    )
    return report | {"times_zarr": {name: timing.ratio(report, name, "zarr") for name in args.compressions}}


def large(folder: Path, args: argparse.Namespace) -> dict:
    volume = _write_volume(folder, args)
    report, store = {}, volume.with_name("large.ome.zarr")
    for compression in args.compressions:
        stack = write_tiff(volume.with_name("large.tif"), volume, args.large_shape, compression)
        runs = {"convert": timing.bigcount("convert", stack, store), "count": count(stack, args)}
        report[compression] = {name: timing.summarise(run) for name, run in runs.items()}
        shutil.rmtree(store)
    return report


def batch(folder: Path, args: argparse.Namespace) -> dict:
    """Small stacks in one command, against one command each."""
    array, stacks = zarr.open_array(_write_volume(folder, args), mode="r"), folder / "stacks"
    stacks.mkdir()
    for index, box in enumerate(itertools.islice(itertools.cycle(Box.of(array.shape).split(_STACK)), args.stacks)):
        tifffile.imwrite(stacks / f"{index}.tif", array[box.slices])
    together = count(stacks, args).seconds
    apart = sum(count(stack, args).seconds for stack in stacks.iterdir())
    return {"together": round(together, 1), "apart": round(apart, 1), "share": round(together / apart, 3)}


def _write_volume(folder: Path, args: argparse.Namespace) -> Path:
    write_dense_volume(folder / "volume.zarr", tuple(args.shape), args.diameter)
    return folder / "volume.zarr"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[512] * 3, help="multiples of 128")
    parser.add_argument("--large-shape", type=int, nargs=3, default=[512, 2048, 2048], help="z a multiple of 64")
    parser.add_argument("--compressions", nargs="+", choices=["raw", "zlib", "lzw"], default=["raw", "zlib"])
    parser.add_argument("--diameter", type=float, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--stacks", type=int, default=100)
    timing.run_parts((against_zarr, large, batch), parser)
