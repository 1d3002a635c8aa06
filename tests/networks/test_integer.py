import platform

import numpy as np
import pytest
import torch

from bigcount.counting.readings import intensity_of
from bigcount.networks import integer
from bigcount.networks.integer import INPUT_STEP, Layer, unfold
from bigcount.networks.weights import load_model
from bigcount.synthetic.scene import simulate


@pytest.fixture(scope="module")
def image():
    voxels = torch.from_numpy(simulate(np.random.default_rng(3), (62, 54, 58), 9).image)
    return integer.to_bytes(intensity_of(voxels.numpy(), (9, 9, 9)).apply(voxels) / INPUT_STEP)


def logits_of(image, planes=100):
    generator = load_model().integer.to(image.device)
    return unfold(torch.cat(list(generator(image.split(planes)))))[..., 0].cpu()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's integer kernels are for x86")
def test_torch_still_offers_the_integer_kernels():
    assert integer.has_integer_kernels()


def test_a_logit_depends_neither_on_the_box_nor_on_the_runs_of_planes(image):
    whole = logits_of(image)
    assert whole.shape == (28, 20, 24)
    for planes in (2, 6, 16):
        assert logits_of(image, planes).equal(whole)
    assert logits_of(image[8:, 4:50, 12:]).equal(whole[8:, 4:16, 12:])


def test_every_kernel_gives_the_same_logits(device, image, monkeypatch):
    expected = logits_of(image)
    monkeypatch.setattr(integer, "has_integer_kernels", lambda: False)
    assert logits_of(image.to(device)).equal(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_weights_and_bytes_do_not_saturate(sign):
    weights = torch.full((16, 40, 3, 3, 3), sign * integer.LARGEST_WEIGHT, dtype=torch.int8)
    layer = Layer(weights, torch.ones(16), torch.zeros(16, dtype=torch.int32))
    cells = integer.as_cells(torch.full((3, 3, 3, 40), 255, dtype=torch.uint8))
    assert layer.unrounded(cells).unique().item() == sign * 64 * 255 * 40 * 27


def test_the_shipped_integers_follow_the_trained_generator(image):
    true = load_model().generator.for_tiles()(image[None] * INPUT_STEP)[0].sigmoid()
    errors = (logits_of(image).sigmoid() - true)[true > 0.3]
    assert len(errors) > 100
    assert errors.square().mean().sqrt() < 0.01
