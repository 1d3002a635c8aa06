"""Problems whose true displacements are known: the phantom, and distorted slices of a real volume."""

import argparse
import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

import bigcount
from benchmarks.registration import recipes
from benchmarks.registration.common import Table, register, shared
from benchmarks.registration.elastix import Recipe, register_pairs
from benchmarks.registration.phantom import write_phantom
from benchmarks.registration.scores import angular_error, endpoint_error, interpolation_errors, warp
from bigcount.registration.transforms import load_transforms

_METHODS = ("references", "consecutive", "sequential", "simultaneous")
_CURVE_SECTIONS, _BOW_PIXELS = 40, 12


def phantom(folder: Path, args: argparse.Namespace) -> list[Table]:
    """The paper's table. Every method is given the references, as far as it uses them."""
    scores = defaultdict(list)
    for seed in args.seeds:
        write_phantom(problem := folder / str(seed), seed)
        fields = {"initial": np.zeros_like(np.load(problem / "truth.npy"))}
        options = {"reference": problem / "references", "device": args.device, "workers": args.cores}
        for method in _METHODS:
            done = bigcount.register(problem / "sections", problem / "out" / method, method=method, **options)
            fields[method] = displacements(done.path, fields["initial"].shape[2:])
        if args.elastix:
            fields["elastix, tuned"] = by_elastix(problem, recipes.PHANTOM[0], args)[0]
        for name, field in fields.items():
            scores[name].append(_score(problem, field))
    means = {name: pd.DataFrame(each).mean() for name, each in scores.items()}
    rows = [
        {
            "Method": name,
            **mean.to_dict(),
            "EE cut, %": 100 * (1 - mean.EE / means["initial"].EE),
            "EE by seed": ", ".join(f"{each['EE']:.2f}" for each in scores[name]),
        }
        for name, mean in means.items()
    ]
    return [Table(f"The phantom, over its tissue: means of seeds {', '.join(map(str, args.seeds))}", rows)]


def _score(problem: Path, found: np.ndarray) -> dict[str, float]:
    """IE and NE are taken on sections without their noise, so that they measure the geometry alone."""
    truth, tissue, noiseless, undeformed = (
        np.load(problem / f"{name}.npy") for name in ("truth", "tissue", "noiseless", "undeformed")
    )
    plain, normalised = interpolation_errors(warp(noiseless, found), undeformed, tissue)
    angle, distance = (float(error(found, truth)[tissue].mean()) for error in (angular_error, endpoint_error))
    return {"AE": angle, "EE": distance, "IE": plain, "NE": normalised}


def curve(folder: Path, args: argparse.Namespace) -> list[Table]:
    """A bowed phantom without its references."""
    bow = _BOW_PIXELS * (np.sin(np.linspace(0, np.pi, _CURVE_SECTIONS)) - 0.5)
    write_phantom(folder, args.seeds[0], sections=len(bow), centres=np.outer(bow, [1, 0]))
    true = np.argwhere(np.load(folder / "tissue.npy")[:, ::4, ::4]) * [1, 4, 4]
    cut = true.astype(float)
    cut[:, 1:] += np.load(folder / "truth.npy")[true[:, 0], :, true[:, 1], true[:, 2]]
    rows = [{"Method": "initial", **_shape_errors(true, cut[:, 1:], bow)}]
    for method in ("affine", "simultaneous"):
        register(folder / "sections", folder / method, args, "--method", method)
        found = bigcount.map_points(folder / method, cut, to="volume")[["y", "x"]].to_numpy()
        rows.append({"Method": method, **_shape_errors(true, found, bow)})
    return [Table(f"A phantom bowed by {_BOW_PIXELS} px over {len(bow)} sections, without references", rows)]


def _shape_errors(true: np.ndarray, found: np.ndarray, bow: np.ndarray) -> dict[str, float]:
    """Compare where points (z, y, x) belong with where they were put (y, x). Drifts run from end to end."""
    planes = [true[:, 0] == z for z in range(len(bow))]
    goal, found = true[:, 1:] @ [1, 1j], found @ [1, 1j]  # as complex numbers, a factor turns and scales
    factors = np.array([np.polyfit(goal[plane], found[plane], 1)[0] for plane in planes])
    # Nothing fixes the volume's frame, so one turn, scale and shift of the whole stack is no error.
    errors = found / factors.mean() - goal
    errors -= errors.mean()
    shifts = np.array([errors[plane].mean() for plane in planes])
    along = np.linspace(0, 1, len(bow))
    bowing, drift, _ = np.linalg.lstsq(np.column_stack([bow, along, np.ones_like(bow)]), shifts)[0]
    twist = np.polyfit(along, np.log(factors / factors.mean()), 1)[0]
    return {
        "Bow kept, %": float(100 * (1 + bowing.real)),
        "Drift, px": float(abs(drift)),
        "Twist, degrees": float(np.degrees(abs(twist.imag))),
        "Taper, %": float(100 * abs(twist.real)),
        "EE": float(np.abs(errors).mean()),
    }


def fibsem(folder: Path, args: argparse.Namespace) -> list[Table]:
    """bigcount's seconds are the whole command's: starting, estimating, the volume and the report."""
    distort_fibsem(folder, args.seeds[0])
    truth = np.load(folder / "truth.npy")
    run = register(folder / "sections", folder / "out", args, "--reference", folder / "references")
    results = {"bigcount": (displacements(folder / "out", truth.shape[2:]), run.cpu_seconds / len(truth))}
    if args.elastix:
        for name, recipe in (("elastix, plain", recipes.PLAIN), ("elastix, tuned", recipes.FIBSEM[0])):
            results[name] = by_elastix(folder, recipe, args)
    rows = [{"Method": "initial", "EE": float(endpoint_error(0, truth).mean())}] + [
        {"Method": name, "EE": float(endpoint_error(found, truth).mean()), "Core-seconds a section": seconds}
        for name, (found, seconds) in results.items()
    ]
    return [Table(f"fly-fibsem, distorted with seed {args.seeds[0]}, over all pixels", rows)]


def distort_fibsem(out: Path, seed: int) -> None:
    slices = shared("fly-fibsem")
    runpy.run_path(str(slices.parents[2] / "tools/distort_sections.py"))["distort"](slices, out, seed)


def displacements(out: Path, shape: tuple[int, int]) -> np.ndarray:
    """What a registration found, at the pixels of references of this ``shape``."""
    alignment = load_transforms(out).alignment
    ys, xs = ((np.arange(side) + 0.5) * alignment.magnification - 0.5 for side in shape)
    return np.array([each.transform.grid(ys, xs) for each in alignment.placements]) - np.indices(shape)


def by_elastix(
    problem: Path, recipe: Recipe, args: argparse.Namespace, only: list[int] | None = None
) -> tuple[np.ndarray, float]:
    pairs = [(problem / "references" / path.name, path) for path in sorted((problem / "sections").iterdir())]
    return register_pairs([pairs[z] for z in only] if only else pairs, recipe, args.cores)
