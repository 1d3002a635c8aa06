import numpy as np
import pytest
import zarr
from phantoms import balls, scattered

from bigcount import BigcountError


def tissue(diameter):
    shape = tuple(round(6.4 * across) for across in diameter)
    return balls(shape, (scattered((64, 64, 64)) + 0.5) / 10 * diameter - 0.5, diameter=diameter, blur=0.6)


@pytest.mark.parametrize("diameter", [(5, 5, 5), (3, 15, 15), (22, 22, 22), (17, 10, 10)])
@pytest.mark.slow
def test_the_estimate_is_near_the_true_size_and_gives_the_true_count(count, diameter):
    result = count(tissue(diameter))
    assert result.summary["diameter_estimated"]
    assert result.summary["diameter"] == pytest.approx(diameter, rel=0.3)
    assert result.count == 64


@pytest.mark.slow
def test_the_estimate_is_in_micrometres_ignores_chunks_and_repeats_the_run(count):
    image, spacing = tissue((4, 12, 12)), (1.5, 0.5, 0.5)
    first = count(image, spacing=spacing)
    assert first.summary["diameter"] == pytest.approx([6, 6, 6], rel=0.3)
    assert count(zarr.create_array({}, data=image, chunks=(5, 30, 17)), spacing=spacing).nuclei.equals(first.nuclei)
    assert count(image, spacing=spacing, diameter=first.summary["diameter"]).nuclei.equals(first.nuclei)


@pytest.mark.parametrize("spacing", [(1, 3, 1), (1, 1, 3)], ids=str)
@pytest.mark.slow
def test_nuclei_are_round_in_micrometres_where_y_and_x_are_sampled_unequally(count, spacing):
    result = count(tissue(12 / np.array(spacing)), spacing=spacing)
    assert result.summary["diameter"] == pytest.approx([12] * 3, rel=0.2)
    assert result.count == 64


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.slow
def test_a_stack_may_be_thinner_than_a_nucleus_along_any_axis(count, axis):
    centres = scattered((16, 96, 96)) * (0, 1, 1) + (3.5, 0, 0)
    assert count(balls((8, 96, 96), centres).swapaxes(0, axis)).count == len(centres)


def test_dark_planes_do_not_halve_the_nuclei(count):
    image = tissue((10, 10, 10))
    image[8::16] = balls(image[8::16].shape, [])
    assert count(image).count == 64


@pytest.mark.slow
def test_one_nucleus_is_enough(count):
    assert count(balls((60, 150, 150), [(40, 120, 30)], diameter=14)).count == 1


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((30, 60, 60)), "too empty"),
        (balls((30, 60, 60), []), "too empty"),
        (balls((4, 4, 4), [(2, 2, 2)], diameter=3, noise=0), "too (small|empty)"),
    ],
)
def test_a_volume_with_nothing_to_measure_is_refused(count, image, cause):
    with pytest.raises(BigcountError, match=f"{cause}.*pass diameter="):
        count(image)
