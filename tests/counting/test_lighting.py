import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import assert_found, balls, scattered

from bigcount.backend import get_backend
from bigcount.counting.lighting import REACH, Lighting
from bigcount.geometry import Box
from bigcount.networks.model import CELL, INPUT_ZERO

WHOLE = Box.of((48, 56, 64))


def to_bytes(device, image, contrast, box=None):
    backend = get_backend(device)
    image = backend.xp.asarray(image.astype(np.float32))
    return backend.to_host(
        Lighting.of(backend, image).limited(backend, contrast).to_bytes(backend, image, contrast, box)
    )


@settings(max_examples=20)
@given(start=st.tuples(*[st.integers(0, 40)] * 3), side=st.integers(1, 8), holes=st.sampled_from([0, 0.01, 0.8]))
def test_a_voxel_s_byte_follows_from_the_voxels_within_reach(device, start, side, holes):
    rng = np.random.default_rng(side)
    image = np.where(rng.random(WHOLE.shape) < holes, -np.inf, rng.lognormal(0, 2, WHOLE.shape))
    image[:, 27:] += 1000 * (side % 2)  # a plateau
    box = Box.of((side,) * 3).shift(start)
    seen = box.grow(REACH).snap((CELL,) * 3).intersect(WHOLE)
    part = to_bytes(device, image[seen.slices], 3, box.shift(np.negative(seen.start)))
    np.testing.assert_array_equal(part, to_bytes(device, image, 3)[box.slices])


def test_gain_and_offset_change_nothing_and_missing_voxels_are_0(device):
    image = balls(WHOLE.shape, scattered(WHOLE.shape), noise=0).astype(float)
    image[0, 0, 0] = -np.inf
    plain, changed = to_bytes(device, image, 1000), to_bytes(device, image / 7 - 5000, 1000 / 7)
    assert abs(plain.astype(int) - changed).max() <= 1
    assert (plain[0, 0, 0], np.median(plain)) == (0, INPUT_ZERO)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.slow
def test_nuclei_in_a_tenth_of_the_light_are_found(count, axis):
    centres = scattered((64, 64, 64))
    image = balls((64, 64, 64), centres) * np.where(np.indices((64, 64, 64))[axis] < 32, 1, 0.1)
    assert_found(count(image), centres, within=1.5)
