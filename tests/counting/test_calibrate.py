import numpy as np
import pytest
from phantoms import balls, scattered

from bigcount import BigcountError
from bigcount.blockwise.cluster import Cluster
from bigcount.counting.calibrate import calibrate
from bigcount.counting.detections import Sampler
from bigcount.io.sources import open_volume
from bigcount.networks.weights import load_model


@pytest.fixture(scope="module")
def sample():
    def run(image):
        windows = []
        return calibrate(Sampler(runner, open_volume(image), load_model()), (10, 10, 10), windows.append), sum(windows)

    with Cluster("cpu", 2).start() as runner:
        yield run


@pytest.fixture(scope="module")
def tissue():
    return balls((64, 64, 64), scattered((64, 64, 64)), background=2000, brightness=600)


@pytest.mark.parametrize(("margin", "fill"), [(0, 0), (45, 0), (25, 65535)])
def test_the_scale_runs_from_background_to_nucleus_whatever_the_margin(sample, tissue, margin, fill):
    calibration, _ = sample(np.pad(tissue, margin, constant_values=fill))
    assert calibration.intensity.background == pytest.approx(2000, abs=30)  # 5% of the scale
    assert calibration.intensity.nucleus == pytest.approx(2580, abs=80)
    assert calibration.trial.blanks == (0,)


def test_a_zero_background_is_no_margin(sample):
    calibration, _ = sample(balls((64, 64, 64), scattered((64, 64, 64)), background=0, noise=0, blur=0))
    assert calibration.intensity.background == pytest.approx(0, abs=20)
    assert not calibration.trial.blanks


@pytest.mark.parametrize("side", [2, 6, 16, 30])
def test_one_bright_object_does_not_set_the_scale(sample, tissue, side):
    dirty = tissue.copy()
    dirty[14 : 14 + side, 14 : 14 + side, 14 : 14 + side] = 65_535
    assert sample(dirty)[0].trial.contrast == pytest.approx(580, abs=80)


def test_the_sample_of_a_full_volume_is_bounded(sample, tissue):
    calibration, surveyed = sample(np.tile(tissue, (4, 6, 6)))
    assert (surveyed, len(calibration.windows)) == (32, 4)


def test_the_sample_grows_until_it_meets_a_lone_nucleus(sample):
    image = np.zeros((256, 384, 384), np.uint16)
    image[-32:, -32:, -32:] = balls((32, 32, 32), [(16, 16, 16)], background=0, noise=0)
    assert sample(image)[0].intensity.nucleus == pytest.approx(950, abs=120)


@pytest.mark.parametrize("options", [{}, {"diameter": 10}], ids=str)
def test_dark_nuclei_are_refused(count, tissue, options):
    with pytest.raises(BigcountError, match="darker than their surroundings"):
        count(5000 - tissue, **options)
