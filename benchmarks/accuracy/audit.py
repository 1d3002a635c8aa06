"""Audit simulated counts against their known truth, with the real sampler and estimator and a faultless eye."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from bigcount.auditing.estimator import Tally
from bigcount.auditing.sampling import Design, choose_grid, draw, find_layers
from bigcount.geometry import Box

DIAMETER = 10.0


@dataclass(frozen=True)
class Scenario:
    missed: float = 0.05  #: per true nucleus
    false: float = 0.05
    nuclei: int = 30_000
    room: float = 3.0  #: cubic diameters of tissue for each nucleus
    tissue: float = 1.0  #: the share of the volume that a ball of tissue fills
    colony: int = 0  #: nuclei in each of many scattered balls, in place of one
    clump: int = 0  #: errors that lie together, where every nucleus is missed or every one is doubled
    deepening: bool = False  #: errors grow with the cube of depth
    island: bool = False  #: the missed nuclei are a piece of tissue of their own, far from any detection
    boxes: int = 0  #: after which marking stops, in place of the default sample
    shine: float = 4.0  #: of a box with a missed nucleus over an empty one, in standard deviations of empty ones


SCENARIOS = {
    "Uniform": Scenario(),
    "Tissue fills a tenth": Scenario(tissue=0.1),
    "Tissue fills a hundredth": Scenario(tissue=0.01),
    "Colonies of 50 fill a hundredth": Scenario(tissue=0.01, colony=50),
    "Errors in clumps of 5": Scenario(clump=5),
    "Errors in clumps of 30": Scenario(clump=30),
    "Errors in clumps of 500": Scenario(clump=500),
    "Errors in clumps of 500, 200 boxes": Scenario(clump=500, boxes=200),
    "Errors grow with depth": Scenario(deepening=True),
    "Only misses": Scenario(0.095, 0),
    "Only misses, in clumps of 30": Scenario(0.095, 0, clump=30),
    "Only false ones": Scenario(0, 0.105),
    "Sparse nuclei": Scenario(nuclei=5000, room=500),
    "Very sparse nuclei": Scenario(nuclei=2000, room=10_000),
    "Small volume, 600 nuclei": Scenario(nuclei=600),
    "Small volume, 200 nuclei": Scenario(nuclei=200),
    "F1 0.8": Scenario(0.25, 0.125),
    "F1 0.99": Scenario(0.01, 0.01),
    "F1 0.99, only misses, in clumps of 30": Scenario(0.02, 0, clump=30),
    "F1 0.99, only misses, in one clump": Scenario(0.02, 0, clump=600),
    "F1 1": Scenario(0, 0),
    "Stopped after 20 boxes": Scenario(boxes=20),
    "Stopped after 20 boxes, tissue fills a tenth, clumps of 30": Scenario(tissue=0.1, clump=30, boxes=20),
    "An island is missed whole": Scenario(0.095, 0, tissue=0.1, island=True),
    "An island no brighter than empty space": Scenario(0.095, 0, tissue=0.1, island=True, shine=0),
}


def simulate(case: Scenario, rng: np.random.Generator) -> tuple[Box, np.ndarray, np.ndarray, np.ndarray]:
    """Return the volume, and the positions of the right, the false and the missed nuclei."""
    side = round(DIAMETER * (case.nuclei * case.room / case.tissue) ** (1 / 3))

    def ball(nuclei: int, held: float) -> np.ndarray:
        ways = rng.normal(size=(nuclei, 3))
        radii = DIAMETER * (held * case.room * 3 / 4 / np.pi * rng.random((nuclei, 1))) ** (1 / 3)
        return ways / np.linalg.norm(ways, axis=1, keepdims=True) * radii

    def errors(share: float) -> np.ndarray:
        many = round(share * case.nuclei)
        if case.clump and many:
            centres = true[rng.choice(len(true), round(many / case.clump), replace=False)]
            return np.unique(KDTree(true).query(centres, case.clump)[1])
        chances = (true[:, 0] + 1) ** 3 if case.deepening else np.ones(len(true))
        return rng.choice(len(true), many, replace=False, p=chances / chances.sum())

    if case.colony:
        centres = rng.uniform(0.02, 0.98, (case.nuclei // case.colony, 3)) * side
        true = np.repeat(centres, case.colony, axis=0) + ball(case.nuclei, case.colony)
    elif case.tissue < 1:
        true = side / 2 + ball(case.nuclei, case.nuclei)
    else:
        true = rng.uniform(-0.5, side - 0.5, (case.nuclei, 3))
    lost, spacing = errors(case.missed), DIAMETER * case.room ** (1 / 3)
    missed = 0.15 * side + ball(len(lost), len(lost)) if case.island else true[lost]
    # A false detection lies about as far from a nucleus as the next nucleus does, so also just outside the tissue.
    false = true[errors(case.false)]
    false = false + rng.normal(0, 0.3 * DIAMETER if case.clump else spacing, false.shape)
    return Box.of([side] * 3), np.delete(true, lost, axis=0), false % side, missed


def auditor(case: Scenario, rng: np.random.Generator) -> Callable[[int], tuple[float, ...]]:
    """Simulate a count, and return a function that audits it with a seed."""
    whole, right, false, missed = simulate(case, rng)
    found = np.concatenate([right, false])
    found, true = found[found[:, 0].argsort()], len(right) + len(missed)
    grid = choose_grid(whole, (DIAMETER,) * 3, [found], len(found))
    layers = list(find_layers(grid, [found]))
    design = Design.of(grid, layers, len(found))
    held = [np.bincount(grid.keys(points), minlength=len(grid)) for points in (found, false, missed)]
    light = rng.normal(size=len(grid)) + case.shine * (held[2] > 0)

    def audit(seed: int) -> tuple[float, ...]:
        keys = draw(grid, layers, design, case.boxes or design.default_boxes, seed, lambda far: light[far].tolist())
        tally = Tally(design, *(each[keys] for each in held))
        result, f1 = tally.estimate(), 2 * len(right) / (len(found) + true)
        covered, half = result.low <= true <= result.high, (result.high - result.low) / 2
        return f1, covered, result.total / true - 1, half / true, (tally.found + tally.missed).sum(), len(keys)

    return audit


def measure(case: Scenario, volumes: int, samples: int) -> dict[str, float]:
    audits = (auditor(case, np.random.default_rng(volume)) for volume in range(volumes))
    trials = np.array([audit(at * samples + seed) for at, audit in enumerate(audits) for seed in range(samples)])
    figures = [*trials[:, :3].mean(axis=0), *np.median(trials[:, 3:], axis=0)]
    return dict(zip(["f1", "coverage", "bias", "margin", "nuclei", "boxes"], figures, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=10, help="simulated for each scenario")
    parser.add_argument("--samples", type=int, default=100, help="drawn from each volume")
    options = parser.parse_args()
    print("| Scenario | F1 | Coverage | Bias | Half-width | Nuclei | Boxes |\n|---|---|---|---|---|---|---|")
    row = "| {} | {f1:.2f} | {coverage:.1%} | {bias:+.1%} | ±{margin:.1%} | {nuclei:.0f} | {boxes:.0f} |"
    for name, case in SCENARIOS.items():
        print(row.format(name, **measure(case, options.volumes, options.samples)), flush=True)


if __name__ == "__main__":
    main()
