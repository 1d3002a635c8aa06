"""Real sections in different stains, scored by the landmarks that come with them.

Each method carries the H&E section's landmarks to another section, and the error is in that section's pixels.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

import bigcount
from benchmarks.registration.common import Table, register, shared
from benchmarks.registration.elastix import Recipe, register_pairs
from benchmarks.registration.recipes import BEST_FOR_LANDMARKS

HE_SECTIONS = {"cima-lung": "He.jpg", "rat-kidney": "HE.jpg"}


def landmarks(folder: Path, args: argparse.Namespace) -> list[Table]:
    """bigcount registers each folder as one stack, and elastix each section directly to the H&E section."""
    rows = []
    for name in HE_SECTIONS:
        pairs = pairs_of(name)
        register(shared(name), folder / name, args)
        carried = {
            "As given": [_marks(*pair)[0] for pair in pairs],
            "Best affine": [_by_affine(*_marks(*pair)) for pair in pairs],
            **({"elastix, tuned": carry_by_elastix(pairs, BEST_FOR_LANDMARKS[name], args)} if args.elastix else {}),
            "bigcount": [_by_bigcount(folder / name, *pair) for pair in pairs],
        }
        errors = {method: distances(pairs, points) for method, points in carried.items()}
        groups = {other.stem: slice(index, index + 1) for index, (_, other) in enumerate(pairs)}
        for label, group in (groups | ({"all": slice(None)} if pairs[1:] else {})).items():
            medians = {method: float(np.median(each[group])) for method, each in errors.items()}
            rows.append({"Set": name, "Section": label, **medians})
    return [Table("Median landmark error against the H&E section, in pixels", rows)]


def pairs_of(name: str) -> list[tuple[Path, Path]]:
    fixed = shared(name) / HE_SECTIONS[name]
    return [(fixed, other) for other in sorted(shared(name).glob("*.jpg")) if other != fixed]


def distances(pairs: list[tuple[Path, Path]], carried: list[np.ndarray]) -> list[np.ndarray]:
    return [np.linalg.norm(points - _marks(*pair)[1], axis=1) for pair, points in zip(pairs, carried, strict=True)]


def carry_by_elastix(pairs: list[tuple[Path, Path]], recipe: Recipe, args: argparse.Namespace) -> list[np.ndarray]:
    fields, _ = register_pairs(pairs, recipe, args.cores)
    return [
        start + np.column_stack([ndimage.map_coordinates(each, start.T, order=1, mode="nearest") for each in field])
        for field, start in zip(fields, (_marks(*pair)[0] for pair in pairs), strict=True)
    ]


def _marks(fixed: Path, other: Path) -> tuple[np.ndarray, np.ndarray]:
    """The (y, x) of the landmarks that both sections have."""
    both = pd.merge(*(pd.read_csv(path.with_suffix(".csv")) for path in (fixed, other)), on="id", suffixes=("0", "1"))
    return both[["y0", "x0"]].to_numpy(), both[["y1", "x1"]].to_numpy()


def _by_affine(start: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """The least-squares fit to the landmarks themselves, which no other method sees."""
    design = np.column_stack([start, np.ones(len(start))])
    return design @ np.linalg.lstsq(design, goal)[0]


def _by_bigcount(out: Path, fixed: Path, other: Path) -> np.ndarray:
    planes = pd.read_csv(out / "sections.csv").set_index("file").z
    points = pd.DataFrame(_marks(fixed, other)[0], columns=["y", "x"]).assign(z=planes[fixed.name])
    in_volume = bigcount.map_points(out, points, to="volume")
    return bigcount.map_points(out, in_volume.assign(z=planes[other.name]), to="section")[["y", "x"]].to_numpy()
