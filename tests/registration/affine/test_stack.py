import numpy as np
import pytest

from bigcount.registration.affine.stack import find_trend, remove_drift
from bigcount.registration.transforms import rotation, translation


def test_a_trend_is_found_only_where_there_is_one():
    scatter = np.random.default_rng(0).normal(size=(40, 2))
    np.testing.assert_allclose(find_trend(scatter), np.tile(scatter.mean(0), (40, 1)))
    bow = np.outer(np.linspace(-1, 1, 40) ** 2, [20, -5])
    assert np.abs(find_trend(bow + scatter) - bow).mean() < 0.4


@pytest.mark.parametrize("count", [5, 8, 12, 40])
@pytest.mark.parametrize(("degrees", "pixels"), [(180, 0), (20, 30)])
def test_careless_mounting_is_never_taken_for_a_twist_or_a_curve(count, degrees, pixels):
    rng, extents = np.random.default_rng(count), [np.array([200.0, 200.0])] * count
    for _ in range(40):
        places = 100 + rng.uniform(-pixels, pixels, (count, 2))
        angles = np.radians(rng.uniform(-degrees, degrees, count))
        poses = [translation(place) @ rotation(angle) for place, angle in zip(places, angles, strict=True)]
        changes = np.linalg.inv(poses) @ remove_drift(poses, list(places), extents)
        assert np.ptp(changes, axis=0).max() < 1e-6


def test_a_short_stack_that_is_aligned_keeps_its_curve():
    bow = np.outer(np.linspace(-1, 1, 6) ** 2, [20, 5]) + np.random.default_rng(0).normal(100, 0.1, (6, 2))
    poses = remove_drift(list(map(translation, bow)), list(bow), [np.array([200.0, 200.0])] * 6)
    assert np.ptp(poses, axis=0).max() < 0.5
