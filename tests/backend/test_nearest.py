import numpy as np
import pytest

from bigcount.backend import get_backend


@pytest.mark.parametrize("shape", [(40, 41, 42), (1, 30, 2)], ids=str)
@pytest.mark.parametrize("reach", [0.5, 3, 4.5, 7])
def test_each_voxel_gets_a_nearest_id_within_reach(device, shape, reach):
    seeds = np.unique(np.random.default_rng(0).integers(shape, size=(shape[0], 3)), axis=0)
    ids = np.zeros(shape, np.uint32)
    ids[*seeds.T] = 1 + np.arange(len(seeds))
    backend = get_backend(device)
    found = backend.to_host(backend.nearest(backend.xp.asarray(ids), backend.xp.arange(ids.size), reach))
    squares = sum((along.reshape(-1, 1) - at) ** 2 for along, at in zip(np.indices(shape), seeds.T, strict=True))
    np.testing.assert_array_equal(found > 0, squares.min(axis=1) <= reach**2)
    np.testing.assert_array_equal(squares[found > 0, found[found > 0] - 1], squares.min(axis=1)[found > 0])
