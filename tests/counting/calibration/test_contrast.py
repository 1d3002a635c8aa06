import numpy as np
import pytest
from phantoms import balls, scattered
from scipy import ndimage

from bigcount import BigcountError
from bigcount.blockwise.cluster import Cluster
from bigcount.counting.calibration.contrast import sample_nuclei
from bigcount.counting.calibration.detections import Sampler
from bigcount.io.sources import open_volume
from bigcount.networks.model import load_model


@pytest.fixture(scope="module")
def sample():
    def run(image):
        windows = []
        return sample_nuclei(Sampler(runner, open_volume(image), load_model()), (10, 10, 10), windows.append), sum(
            windows
        )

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


@pytest.mark.parametrize("options", [{}, {"diameter": 10}], ids=str)
@pytest.mark.slow
def test_the_islands_that_a_mask_leaves_are_no_nuclei(count, options):
    shape, centres = (48, 128, 128), scattered((48, 64, 64))[:12]
    islands = [centre for centre in scattered(shape, pitch=24) if max(centre[1:]) > 76]
    mask = balls(shape, islands, diameter=15, background=0, noise=0, blur=0) > 0
    mask[:, :64, :64] = True
    assert count(mask * balls(shape, centres, background=300, brightness=900, noise=10), **options).count == 12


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


def clipped(image, smoothing):
    return (ndimage.gaussian_filter(image.astype(float), smoothing) - 200).clip(0)


@pytest.mark.parametrize("smoothing", [0, 2])
@pytest.mark.slow
def test_noise_whose_background_was_subtracted_holds_no_nuclei(count, smoothing):
    with pytest.raises(BigcountError, match="too empty"):
        count(clipped(balls((32, 96, 96), []), smoothing))


@pytest.mark.slow
def test_a_few_nuclei_among_clipped_noise_are_counted_alone(count):
    centres = scattered((32, 96, 96), pitch=32)
    assert count(clipped(balls((32, 96, 96), centres, brightness=100), 1.5)).count == len(centres)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_few_nuclei_are_counted_alone_among_many_bumps_and_dips_of_texture(count, seed):
    shape = (48, 128, 128)
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3)
    centres = scattered(shape, pitch=24)[seed::13]
    assert count(balls(shape, centres, background=500) + 40 * texture / texture.std(), diameter=10).count == len(
        centres
    )


def test_one_bright_grain_among_dark_nuclei_is_not_counted(count):
    shape = (32, 80, 80)
    image = (
        3000.0 - balls(shape, scattered(shape)) + balls(shape, [(16, 48, 48)], background=0, brightness=2000, noise=0)
    )
    with pytest.raises(BigcountError, match="darker than their surroundings"):
        count(image)


def test_a_few_nuclei_with_only_a_stained_rim_are_counted(count):
    shape, centres = (40, 96, 96), scattered((40, 96, 96), pitch=32)
    image = balls(shape, centres, diameter=20) - balls(shape, centres, diameter=17, background=0, noise=0).astype(float)
    assert count(image, diameter=20).count == len(centres)


@pytest.mark.parametrize(("seed", "shape"), [(10, (24, 48, 48)), (18, (32, 80, 80))])
def test_the_few_bumps_of_very_smooth_noise_are_no_nuclei(count, seed, shape):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3)
    assert count(500 + 40 * noise / noise.std(), diameter=10).count == 0


@pytest.mark.parametrize("photons", [1, 4])
def test_single_bright_voxels_of_photon_noise_are_no_nuclei(count, photons):
    rng = np.random.default_rng(0)
    noise = 5 + rng.gamma(rng.poisson(photons, (24, 48, 48)), 10)
    assert count(noise, diameter=(1.5, 3, 3)).count == 0
