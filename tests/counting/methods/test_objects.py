import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import assert_found, balls, scattered
from scipy import ndimage

from bigcount.counting.calibration.survey import otsu


def objects_of_the_whole(image, threshold):
    labels, count = ndimage.label(image >= threshold, np.ones((3, 3, 3)))
    on_faces = np.concatenate([labels.take([0, -1], axis).ravel() for axis in range(3)])
    kept = np.setdiff1d(np.flatnonzero(np.bincount(labels.ravel(), minlength=count + 1) >= 10), [0, *on_faces])
    return sorted(np.round(ndimage.center_of_mass(labels > 0, labels, kept), 2).tolist())


@settings(max_examples=15)
@given(
    shape=st.tuples(*[st.integers(24, 40)] * 3),
    block=st.tuples(*[st.integers(1, 40)] * 3),
    threshold=st.integers(93, 95),  # a little under the share at which pieces begin to span the volume
    dtype=st.sampled_from(["u1", "i2", "u4", "f2", "f4", "f8"]),
    seed=st.integers(0, 1000),
)
def test_blocks_give_the_objects_of_the_whole_array(count, shape, block, threshold, dtype, seed):
    image = np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)
    expected = objects_of_the_whole(image, threshold)
    found = count(image, method="objects", threshold=threshold, block=block).nuclei
    assert expected
    np.testing.assert_allclose(found[["z", "y", "x"]], expected, atol=0.011)
    assert not found.touches_face.any()


def test_the_limits_of_intensity_size_and_faces_are_fijis(count):
    image = np.zeros((12, 12, 32), np.uint8)
    image[1, 1, 11:21] = 50  # the least that counts: beside two faces, and cut in half by a seam
    image[4, 4, 11:20] = 200
    image[7, 7, 11:21] = 49
    image[10, 10, 11:32] = 200
    result = count(image, method="objects", threshold=50, block=16)
    assert result.nuclei.to_numpy().tolist() == [[1, 1, 1, 15.5, 1, 10, False]]


def test_the_summary_gives_otsus_threshold_and_no_diameter_or_model(count):
    centres = scattered((48, 64, 64))
    image = balls((48, 64, 64), centres, diameter=8)
    result = count(image, method="objects")
    assert_found(result, centres, within=0.3)
    summary = result.summary
    assert (summary["method"], summary["threshold"]) == ("objects", otsu(image))
    assert (summary["diameter"], summary["diameter_estimated"], summary["model"]) == (None, False, None)
    assert count(image, method="objects", threshold=summary["threshold"], block=16).nuclei.equals(result.nuclei)


def test_the_default_threshold_serves_the_smallest_objects(count):
    cell = np.pad(np.full((3, 3, 3), 100, np.uint8), (1, 0))
    assert count(np.pad(np.tile(cell, (12, 12, 12)), (0, 1)), method="objects").count == 12**3


@pytest.mark.parametrize(("width", "diameter"), [(30, None), (50, 50)])
def test_the_default_threshold_serves_large_objects(count, width, diameter):
    image = balls((80, 80, 80), [(40, 40, 40)], diameter=width)
    assert_found(count(image, method="objects", diameter=diameter), [(40, 40, 40)])


@pytest.mark.parametrize("seed", range(3))
def test_otsus_threshold_leaves_the_least_variance_within_classes(seed):
    values = np.random.default_rng(seed).gamma(2, 20, 500).astype(np.uint8)

    def within(level):
        return sum(part.var() * part.size for part in (values[values < level], values[values >= level]))

    assert otsu(values) == min(np.unique(values)[1:], key=within)
