"""A real stack with no known answer: how smooth it becomes, and what a long one costs."""

import argparse
import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from matplotlib.figure import Figure
from scipy import ndimage

from benchmarks.common.timing import Run
from benchmarks.registration.common import Table, read_grey, register, shared

_SPACING_UM = (20, 58.88, 58.88)
_LUMA = (0.299, 0.587, 0.114)


def nissl(folder: Path, args: argparse.Namespace) -> list[Table]:
    source = shared("mouse-nissl")
    run = register(source, folder / "out", args, "--spacing", ",".join(map(str, _SPACING_UM)))
    planes = pd.read_csv(folder / "out/sections.csv").dropna(subset="file")
    colours = zarr.open_array(folder / "out/volume.ome.zarr/0", mode="r")[:]
    after = np.tensordot(np.float32(_LUMA), colours, 1)
    before = np.full_like(after, np.nan)
    for plane in planes.itertuples():
        before[plane.z] = _centre(read_grey(source / plane.file), after.shape[1:])
    stacks = {"centred only": before, "registered": after}
    _draw(stacks, picture := args.out / "nissl-side-views.png")
    rows = [{"Stack": name, **_roughness(stack, planes.z.to_numpy())} for name, stack in stacks.items()]
    return [
        Table(f"mouse-nissl: roughness along the stack, with side views in {picture}", rows),
        Table("mouse-nissl: the whole command", [_cost(run, folder / "out")]),
    ]


def long(folder: Path, args: argparse.Namespace) -> list[Table]:
    """Go to and fro through mouse-nissl until the stack is long enough."""
    paths = sorted(shared("mouse-nissl").glob("*.jpg"))
    (sections := folder / "sections").mkdir()
    for z, path in enumerate(itertools.islice(itertools.cycle(paths + paths[-2:0:-1]), args.length)):
        shutil.copyfile(path, sections / f"{z:04}.jpg")
    run = register(sections, folder / "out", args)
    return [Table("A long stack: the whole command", [_cost(run, folder / "out")])]


def _cost(run: Run, out: Path) -> dict:
    planes = pd.read_csv(out / "sections.csv").dropna(subset="file")
    return {
        "Sections": len(planes),
        "Flagged": int(planes.flag.count()),
        "Seconds": run.seconds,
        "Core-seconds a section": run.cpu_seconds / len(planes),
        "Peak GiB": run.peak_bytes / 2**30,
    }


def _centre(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    offset = np.subtract(image.shape, shape) // 2
    return ndimage.affine_transform(image, np.eye(2), offset, shape, order=0, cval=np.percentile(image, 90))


def _roughness(stack: np.ndarray, present: np.ndarray) -> dict[str, float]:
    """Compare each section with the two beside it, where neither of them is missing."""
    inner = present[np.isin(present - 1, present) & np.isin(present + 1, present)]
    tissue, stain = np.zeros(stack.shape, bool), np.zeros_like(stack)
    for z in present:
        # Resampling smooths noise, and the blur keeps that from passing for alignment.
        plane = ndimage.gaussian_filter(stack[z], 1)
        darkness = np.percentile(plane, 90) - plane
        tissue[z] = darkness > 0.25 * np.percentile(darkness, 95)
        stain[z] = darkness / darkness[tissue[z]].mean()
    bend = stain[inner] - (stain[inner - 1] + stain[inner + 1]) / 2
    alone = (tissue[inner] != tissue[inner - 1]) & (tissue[inner] != tissue[inner + 1])
    return {
        "RMS difference from the neighbours' mean, % of the stain": float(
            100 * np.sqrt(np.square(bend[tissue[inner]]).mean())
        ),
        "Mask unlike both neighbours, % of the tissue": float(100 * alone.sum() / tissue[inner].sum()),
    }


def _draw(stacks: dict[str, np.ndarray], path: Path) -> None:
    cuts = [(axis, share) for axis in (1, 2) for share in (0.4, 0.55)]
    figure = Figure((16, 14), layout="constrained")
    for column, (name, stack) in zip(figure.subplots(len(cuts), len(stacks)).T, stacks.items(), strict=True):
        for axes, (axis, share) in zip(column, cuts, strict=True):
            place = int(share * stack.shape[axis])
            axes.imshow(stack.take(place, axis), "gray", vmin=0, vmax=255, aspect="auto", interpolation="nearest")
            axes.set(title=f"{name}, {'zyx'[axis]} = {place}", ylabel="z")
    figure.savefig(path, dpi=100)
