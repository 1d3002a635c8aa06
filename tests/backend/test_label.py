import numpy as np
import pytest
from scipy import ndimage

from bigcount.backend import get_backend


@pytest.mark.parametrize("shape", [(20, 21, 22), (1, 70, 90), (90, 1, 70), (70, 90, 1), (3, 4, 500)], ids=str)
@pytest.mark.parametrize("share", [0.02, 0.1, 0.5])
def test_components_are_scipys_whether_sparse_or_dense(device, shape, share):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), (0.5, 0.5, 1.5))
    mask = field > np.quantile(field, 1 - share)
    expected, count = ndimage.label(mask, np.ones((3, 3, 3)))
    backend = get_backend(device)
    labels, found = backend.label(backend.xp.asarray(mask), backend.xp.asarray(np.flatnonzero(mask)))
    assert found == count
    np.testing.assert_array_equal(backend.to_host(labels), expected[mask] - 1)
