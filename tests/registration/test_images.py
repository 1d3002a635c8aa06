import numpy as np
import pytest
import torch
from scipy import ndimage

from bigcount.registration.images import blur, dilate


@pytest.mark.parametrize("reach", [0, 1, 4, 7, 40])
def test_dilation_agrees_with_scipy(reach):
    image = np.random.default_rng(reach).random((19, 30))
    assert np.array_equal(dilate(torch.tensor(image), reach), ndimage.maximum_filter(image, 2 * reach + 1))


@pytest.mark.parametrize("sigma", [0.7, 3, 20])
def test_a_blur_is_a_gaussian_mean_of_the_pixels_that_there_are(sigma):
    image = np.random.default_rng(0).random((130, 95), np.float32)
    sums, weights = (ndimage.gaussian_filter(each, sigma, mode="constant") for each in (image, np.ones_like(image)))
    np.testing.assert_allclose(blur(torch.tensor(image), sigma), sums / weights, atol=1e-3)
