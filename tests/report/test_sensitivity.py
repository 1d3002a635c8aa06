import numpy as np
import pytest
from phantoms import balls, scattered

SHAPE = (32, 64, 64)
CENTRES = scattered(SHAPE, jitter=1.5)


@pytest.fixture(scope="module")
def image():
    """Half of the nuclei are dim."""
    return balls(SHAPE, CENTRES[::2]) + balls(SHAPE, CENTRES[1::2], background=0, brightness=550, noise=0)


@pytest.mark.parametrize(("method", "threshold"), [("gan", 0.6), ("watershed", 900), ("objects", 700)])
@pytest.mark.slow
def test_a_sample_that_is_the_whole_volume_gives_the_true_counts(study, image, method, threshold):
    summary, *_, curve = study(image, method=method, threshold=threshold, diameter=10)
    assert threshold in curve["thresholds"]
    assert (curve["nuclei"], curve["places"]) == (summary["count"], 1)
    true = [study(image, method=method, threshold=curve["thresholds"][end], diameter=10)[0]["count"] for end in (0, -1)]
    assert true[0] != true[1]
    assert np.multiply(curve["ratios"], summary["count"])[[0, -1]] == pytest.approx(true)


def test_the_sample_goes_where_the_nuclei_are(study, image):
    wide = np.pad(image, ((0, 0), (0, 0), (250, 0)), constant_values=200)
    *_, curve = study(wide, diameter=10)
    assert curve["nuclei"] >= 8
    assert curve["ratios"][:5] == [1] * 5
