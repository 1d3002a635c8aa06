"""Run again every elastix recipe that was tried, on the sections that it was tried on."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.registration import recipes
from benchmarks.registration.common import Table
from benchmarks.registration.landmarks import HE_SECTIONS, carry_by_elastix, distances, pairs_of
from benchmarks.registration.phantom import write_phantom
from benchmarks.registration.scores import endpoint_error
from benchmarks.registration.truth import by_elastix, distort_fibsem


def tuning(folder: Path, args: argparse.Namespace) -> list[Table]:
    distort_fibsem(folder / "fibsem", 0)
    write_phantom(folder / "phantom", 0)
    return [
        Table("elastix on four sections of fly-fibsem", _try(folder / "fibsem", recipes.FIBSEM, [0, 2, 7, 13], args)),
        Table("elastix on four of the phantom", _try(folder / "phantom", recipes.PHANTOM, [1, 3, 12, 20], args)),
        Table("elastix's median landmark error", [_try_landmarks(recipe, args) for recipe in recipes.LANDMARKS]),
    ]


def _try(problem: Path, tried: tuple, sections: list[int], args: argparse.Namespace) -> list[dict]:
    truth, rows = np.load(problem / "truth.npy")[sections], []
    scored = np.load(tissue)[sections] if (tissue := problem / "tissue.npy").exists() else ...
    for recipe in tried:
        found, seconds = by_elastix(problem, recipe, args, sections)
        error = float(endpoint_error(found, truth)[scored].mean())
        rows.append({"Recipe": str(recipe), "EE": error, "Core-seconds a section": seconds})
    return rows


def _try_landmarks(recipe: recipes.Recipe, args: argparse.Namespace) -> dict:
    row = {"Recipe": str(recipe)}
    for name in HE_SECTIONS:
        pairs = pairs_of(name)
        row[name] = float(np.median(distances(pairs, carry_by_elastix(pairs, recipe, args))))
    return row
