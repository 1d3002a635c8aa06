import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigcount import resample
from bigcount.backend import get_backend
from bigcount.geometry import Box
from bigcount.resample import Resampling, read_resampled


def resampled(device, image, scale, box=None):
    backend = get_backend(device)
    return backend.to_host(read_resampled(backend, lambda b: image[b.slices], scale, box or Box.of(scale.model_shape)))


@settings(max_examples=40)
@given(
    shape=st.tuples(*[st.integers(2, 70)] * 3), model_shape=st.tuples(*[st.integers(1, 12)] * 3), holes=st.booleans()
)
def test_any_box_has_the_bits_of_the_whole(device, shape, model_shape, holes):
    image = np.random.default_rng(0).normal(size=shape)
    image[0, 0, 0] = np.nan if holes else 1
    scale = Resampling(shape, model_shape)
    whole = resampled(device, image, scale)
    for box in Box.of(model_shape).split((5, 11, 4)):
        np.testing.assert_array_equal(resampled(device, image, scale, box), whole[box.slices])


@pytest.mark.parametrize("model_size", [9, 25, 40, 130])
def test_positions_survive_resampling(device, model_size):
    ramp = np.broadcast_to(np.arange(40.0), (2, 2, 40))
    scale = Resampling(ramp.shape, (2, 2, model_size))
    positions = scale.to_input(np.arange(model_size)[:, None] * [0, 0, 1.0])[:, 2]
    np.testing.assert_allclose(resampled(device, ramp, scale)[0, 0, 1:-1], positions[1:-1], atol=0.1)


def test_large_nuclei_are_read_in_slabs(monkeypatch):
    image = np.random.default_rng(0).random((50, 20, 20))
    scale = Resampling(image.shape, (5, 4, 4))
    whole = resampled("cpu", image, scale)
    monkeypatch.setattr(resample, "_SLAB_VOXELS", 3000)
    sizes = []

    def read(box):
        sizes.append(box.size)
        return image[box.slices]

    np.testing.assert_array_equal(read_resampled(get_backend("cpu"), read, scale, Box.of((5, 4, 4))), whole)
    assert max(sizes) <= 3000
    assert sum(sizes) == image.size


@pytest.mark.parametrize("planes", [7, 10, 11, 15])
def test_whole_cells_keep_the_nuclei_of_a_thin_volume_round(planes):
    scale = Resampling.fit((planes, 400, 300), (10, 10, 10), 9, cell=4)
    assert not np.any(np.mod(scale.model_shape, 4))
    assert scale.step == pytest.approx([scale.step[0]] * 3, rel=0.01)
