import runpy
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage, stats

from bigcount.auditing.estimator import Tally
from bigcount.auditing.sampling import BRIGHT, Design, Grid, choose_grid, draw, find_layers
from bigcount.geometry import Box

GRID = Grid(Box((3, 0, 10), (40, 90, 121)), (9, 13, 17))


def by_depth(zyx):
    return zyx[zyx[:, 0].argsort()]


def dim(keys):
    return (keys * 7919 % 1009).tolist()


@pytest.fixture(scope="module")
def frame():
    zyx = by_depth(np.random.default_rng(0).uniform(GRID.whole.start, (20, 40, 120), (60, 3)))
    layers = list(find_layers(GRID, np.array_split(zyx, 70)))
    return zyx, layers, Design.of(GRID, layers, len(zyx))


def test_every_voxel_and_every_point_lies_in_exactly_one_box():
    owner = np.full(GRID.whole.shape, -1)
    for key, box in enumerate(GRID.boxes(np.arange(len(GRID)))):
        assert (owner[box.within(GRID.whole)] == -1).all()
        owner[box.within(GRID.whole)] = key
    voxels = np.argwhere(owner >= 0) + GRID.whole.start
    for shift in -0.5, 0, 0.49:
        assert (GRID.keys(voxels + shift) == owner.ravel()).all()


def test_a_full_draw_holds_each_box_once_in_its_stratum(frame):
    zyx, layers, design = frame
    occupied = np.isin(np.arange(len(GRID)), GRID.keys(zyx)).reshape(GRID.across)
    kinds = (2 - occupied - ndimage.binary_dilation(occupied, np.ones((3, 3, 3)))).ravel()
    keys = draw(GRID, layers, design, len(GRID), 0, dim)
    assert design.screened > 1
    assert sorted(keys) == list(range(len(GRID)))
    assert (kinds[keys] == np.minimum(design.order(len(GRID)), BRIGHT)).all()


def test_a_longer_sample_begins_with_the_shorter_and_another_seed_gives_another(frame):
    _, layers, design = frame
    longer = draw(GRID, layers, design, 900, 5, dim).tolist()
    assert all(draw(GRID, layers, design, size, 5, dim).tolist() == longer[:size] for size in (4, 20, 77, 400))
    assert draw(GRID, layers, design, 20, 6, dim).tolist() != longer[:20]


def test_the_total_is_unbiased_wherever_marking_stops_and_however_little_brightness_tells(frame):
    zyx, layers, design = frame
    found = np.bincount(GRID.keys(zyx), minlength=len(GRID))
    missed = (np.arange(len(GRID)) * 7919 % 1009 < 500) * 1  # in the darker boxes
    samples = [draw(GRID, layers, design, 60, seed, dim) for seed in range(300)]
    for done in 20, 60:
        totals = [Tally(design, found[s[:done]], 0 * s[:done], missed[s[:done]]).estimate().total for s in samples]
        assert abs(np.mean(totals) - len(zyx) - missed.sum()) < 3 * stats.sem(totals)


def test_ten_billion_boxes_take_little_memory():
    whole = Box.of((4000, 40_000, 40_000))
    zyx = by_depth(np.random.default_rng(0).uniform(2000, 2100, (30_000, 3)))
    tracemalloc.start()
    grid = choose_grid(whole, (4, 4, 4), [zyx], len(zyx))
    design = Design.of(grid, find_layers(grid, [zyx]), len(zyx))
    keys = draw(grid, find_layers(grid, [zyx]), design, design.default_boxes, 0, dim)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(grid) > 1e10
    assert peak < 20e6
    assert 200 < np.isin(grid.keys(zyx), keys).sum() < 400
    assert set(design.order(len(keys))) == {0, 1, 2, 3}


def test_a_worked_example():
    design = Design(3000, (1000, 500, 0, 0), 1)
    occupied = design.order(150) == 0
    false, missed = np.zeros((2, 150), int)
    false[np.flatnonzero(occupied)[:6]] = 1
    missed[np.flatnonzero(occupied)[4:14]] = 1
    missed[np.flatnonzero(~occupied)[0]] = 2
    tally = Tally(design, 3 * occupied, false, missed)
    result = tally.estimate()  # each box stands for ten
    assert (result.total, result.precision, result.recall) == pytest.approx((3060, 2940 / 3000, 2940 / 3060))
    wald = 1.96 * np.sqrt(10 * 9 * (12 + 4))
    assert 3060 - 2 * wald < result.low < 3060 - wald
    assert 3060 + wald < result.high < 3060 + 2 * wald
    needed = tally.boxes_for(0.02)
    assert tally.estimate(needed).margin <= 0.02 < tally.estimate(needed - 1).margin
    assert tally.estimate(1500).margin == 0


def test_a_sample_without_errors_still_has_an_interval():
    result = Tally(Design(30_000, (10_000, 0, 0, 0), 1), np.full(100, 3), *np.zeros((2, 100), int)).estimate()
    assert result.total == 30_000
    assert 30_000 - result.low == result.high - 30_000 == pytest.approx(800, abs=100)


@pytest.mark.parametrize(
    ("name", "margin"),
    [
        ("Uniform", 0.05),
        ("Tissue fills a tenth", 0.05),
        ("Only misses", 0.05),
        ("Errors in clumps of 30", 0.06),
        ("F1 0.99, only misses, in one clump", 0.04),
    ],
)
@pytest.mark.slow
def test_the_interval_covers_the_truth_of_simulated_audits(root, name, margin):
    benchmark = runpy.run_path(str(root / "benchmarks/accuracy/audit.py"))
    figures = benchmark["measure"](benchmark["SCENARIOS"][name], volumes=2, samples=150)
    assert figures["coverage"] >= 0.93
    assert figures["margin"] <= margin
    assert figures["nuclei"] == pytest.approx(310, abs=30)
