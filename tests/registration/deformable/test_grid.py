import numpy as np
import pytest
import torch

from bigcount.registration.deformable.grid import Grid
from bigcount.registration.transforms import Transform

CPU = torch.device("cpu")


def random_controls(seed, size):
    rng = np.random.default_rng(seed)
    grid = Grid(tuple(rng.integers(20, 90, 2).tolist()), rng.uniform(6, 30), CPU)
    return grid, torch.tensor(rng.normal(0, size * grid.spacing, (2, *grid.shape)), dtype=torch.float32)


@pytest.mark.parametrize("seed", range(8))
def test_a_finer_grid_holds_the_same_deformation(seed):
    grid, controls = random_controls(seed, 1)
    finer = grid.halved().at(1).displacement(grid.subdivide_controls(controls))
    np.testing.assert_allclose(finer, grid.at(1).displacement(controls), atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_no_deformation_folds_and_each_can_be_undone(seed):
    grid, controls = random_controls(seed, 3)
    controls = grid.unfolded(controls)
    transform = Transform(np.eye(3)[:2], controls.numpy(), grid.spacing)
    mapped = transform.grid(*(np.arange(side, dtype=float) for side in grid.extent))
    np.testing.assert_allclose(mapped + 0.5, grid.at(1).positions(controls), atol=1e-3)
    (yy, yx), (xy, xx) = map(np.gradient, mapped)
    assert (yy * xx - yx * xy).min() > 0
    points = np.random.default_rng(seed).uniform(-20, 110, (200, 2))
    np.testing.assert_allclose(transform.to_volume(transform.to_section(points)), points, atol=1e-3)


def test_unfolding_leaves_gentle_parts_alone():
    grid = Grid((200, 200), 10, CPU)
    controls = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (2, *grid.shape)), dtype=torch.float32)
    controls[0, 3, 3] = 12
    np.testing.assert_allclose(grid.unfolded(controls)[:, 8:], controls[:, 8:], atol=1e-4)
