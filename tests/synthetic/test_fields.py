import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

from bigcount.synthetic.fields import one_blas_thread, smooth_noise


def test_a_field_does_not_depend_on_the_callers_threads():
    def field(threads):
        with threadpool_limits(threads, "blas"):
            return smooth_noise(np.random.default_rng(0), (48, 48, 48), 1)

    assert np.array_equal(field(1), field(3))


def test_the_last_of_overlapping_users_restores_the_threads():
    def most_threads():
        return max((each["num_threads"] for each in ThreadpoolController().select(user_api="blas").info()), default=1)

    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, "blas"):
        before = most_threads()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert most_threads() == 1
        assert most_threads() == before


@pytest.mark.parametrize("sigma", [0.5, 3])
def test_smooth_noise_has_unit_variance(sigma):
    assert smooth_noise(np.random.default_rng(0), (80, 80, 80), sigma).std() == pytest.approx(1, abs=0.1)
