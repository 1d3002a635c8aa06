import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import balls, scattered
from scipy import ndimage

from bigcount.counting.lighting import Stripes
from bigcount.geometry import Box

SHAPE = (32, 64, 208)
CENTRES = scattered(SHAPE)
GLOWING = balls(SHAPE, CENTRES, diameter=7, background=4000, brightness=300, noise=15)


def striped(image, axis, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=np.delete(image.shape, axis)), 0.8)
    return image * (1 - 0.15 * np.expand_dims(np.clip(field / field.std(), 0, 2), axis))


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.slow
def test_faint_nuclei_in_glowing_tissue_are_counted_under_deep_stripes(count, axis):
    result = count(striped(GLOWING, axis))
    assert result.summary["stripes_along"] == "zyx"[axis]
    assert result.count == pytest.approx(len(CENTRES), rel=0.03)


@pytest.mark.parametrize(("offset", "margin"), [(0, 0), (0, 100), (-4000, np.nan), (-32_768, np.nan)])
@pytest.mark.slow
def test_neither_a_margin_nor_an_offset_hides_stripes(count, offset, margin):
    image = np.pad(striped(GLOWING, 2) + offset, ((0, 0), (0, 0), (32, 0)), constant_values=margin)
    assert count(image).count == pytest.approx(len(CENTRES), rel=0.03)


@pytest.mark.slow
def test_flicker_is_removed_too(count):
    flicker = np.exp(np.random.default_rng(0).normal(0, 0.05, (SHAPE[0], 1, 1)))
    assert count(GLOWING * flicker).count == pytest.approx(len(CENTRES), rel=0.03)


@pytest.mark.parametrize("pitch", [10, 12])
@pytest.mark.slow
def test_rows_of_nuclei_are_no_stripes(count, pitch):
    rows = scattered(SHAPE, pitch=pitch, jitter=0)
    assert count(balls(SHAPE, rows, background=4000), diameter=10).count == len(rows)


@pytest.mark.slow
def test_stripes_alone_count_nothing(count):
    assert count(striped(balls(SHAPE, [], background=4000), 2), diameter=7).count == 0


@pytest.mark.slow
def test_the_blocks_do_not_change_the_table(count):
    whole, cut = (count(striped(GLOWING, 2), diameter=7, block=block) for block in (512, 32))
    assert cut.summary["blocks"] > whole.summary["blocks"]
    pd.testing.assert_frame_equal(cut.nuclei, whole.nuclei, check_exact=True)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([1, 2]))
def test_a_voxel_comes_out_the_same_in_any_box_and_blanks_stay_blank(seed, axis):
    rng = np.random.default_rng(seed)
    shape = tuple(int(rng.integers(1, 400 if along == axis else 40)) for along in range(3))
    image = rng.normal(100, 5, shape) * np.expand_dims(rng.uniform(0.7, 1, np.delete(shape, axis)), axis)
    image[rng.random(shape) < 0.05], image[rng.random(shape) < 0.05] = 0, np.nan
    box = Box.spanning(np.sort(rng.choice(size + 1, 2, replace=False)) for size in shape)
    read = Stripes(shape, axis).removed(lambda part: image[part.slices])
    whole = read(Box.of(shape))
    np.testing.assert_array_equal(read(box), whole[box.slices])
    np.testing.assert_array_equal(whole > 0, image > 0)
