import numpy as np
import pytest
import zarr
from phantoms import balls

import bigcount
from bigcount.networks.model import SHIPPED

IMAGE = balls((24, 40, 40), [(10, 12, 25)], diameter=(5, 10, 10), blur=0.5)


def test_spacing_gives_micrometres_and_a_density():
    result = bigcount.count(IMAGE, spacing=(2, 1, 1), diameter=10)
    assert result.nuclei[["z_um", "y_um", "x_um"]].to_numpy()[0] == pytest.approx([20, 12, 25], abs=0.7)
    assert result.summary["diameter_voxels"] == [5, 10, 10]
    assert result.summary["density_per_mm3"] == pytest.approx(1 / (0.048 * 0.04 * 0.04))


def test_without_spacing_nothing_claims_to_be_micrometres():
    result = bigcount.count(IMAGE, diameter=(5, 10, 10))
    assert list(result.nuclei) == ["id", "z", "y", "x", "score", "core_voxels", "touches_face"]
    assert result.summary["spacing_um"] is result.summary["density_per_mm3"] is None


def test_a_threshold_above_a_score_drops_the_nucleus():
    score = bigcount.count(IMAGE, diameter=(5, 10, 10)).nuclei.score[0]
    assert bigcount.count(IMAGE, diameter=(5, 10, 10), threshold=min(score + 0.01, 0.99)).count == 0


def test_numpy_numbers_are_options_too(tmp_path):
    options = {"diameter": np.array([5, 10, 10]), "threshold": np.float32(0.5), "workers": np.int64(1)}
    assert bigcount.count(IMAGE, **options, out=tmp_path).summary["threshold"] == 0.5


def test_results_are_not_written_into_an_open_zarr_array(tmp_path):
    with pytest.raises(bigcount.BigcountError, match="inside the input"):
        bigcount.count(zarr.create_array(tmp_path, data=IMAGE), diameter=10, out=tmp_path / "out")


def test_the_input_is_left_as_it_was():
    image = IMAGE.astype(np.float32)
    bigcount.count(image, diameter=9)
    np.testing.assert_array_equal(image, IMAGE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"diameter": 0}, "diameter= must be one positive number"),
        ({"diameter": (5, 5)}, "diameter= must be"),
        ({"diameter": np.nan}, "diameter= must be"),
        ({"diameter": "wide"}, "diameter= must be"),
        ({"diameter": 1}, "under the limit"),
        ({"diameter": 10, "spacing": 0.001}, "over the limit"),
        ({"spacing": (1, -1, 1)}, "spacing= must be"),
        ({"block": (0, 8, 8)}, "block= must be"),
        ({"threshold": 0}, "threshold= must"),
        ({"threshold": np.nan}, "threshold= must"),
        ({"threshold": "0.5"}, "threshold= must"),
        ({"threshold": 600.0}, "between 0.01 and 0.99"),
        ({"method": "objects", "threshold": np.nan}, "must be an intensity"),
        ({"method": "watershed", "threshold": "600"}, "must be an intensity"),
        ({"method": "otsu"}, "no method 'otsu'"),
        ({"method": "objects", "model": SHIPPED, "diameter": None}, '"objects" uses no model; leave out model='),
        ({"method": "watershed", "model": SHIPPED}, "uses no model once diameter= is given"),
        ({"workers": 0}, "workers= must"),
        ({"workers": 1.5}, "workers= must"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"channel": 3}, "no single channel"),
        ({"model": "missing.safetensors"}, "no file missing.safetensors"),
    ],
)
def test_impossible_options_are_refused_and_leave_nothing(tmp_path, options, cause):
    with pytest.raises(bigcount.BigcountError, match=cause):
        bigcount.count(IMAGE, **{"diameter": 10, **options}, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
