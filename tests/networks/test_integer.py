import platform

import numpy as np
import pytest
import torch

from bigcount.backend import get_backend
from bigcount.counting.lighting import Lighting
from bigcount.geometry import Box
from bigcount.networks import torch_runtime
from bigcount.networks.counting_gan import load_generator, unfold
from bigcount.networks.model import HEADS, LARGEST_WEIGHT, OUTPUT_ZERO, in_cells, load_model
from bigcount.networks.torch_runtime import Held, IntegerGenerator, Layer
from bigcount.synthetic.scene import simulate

WHOLE = Box.of((64, 56, 60))


@pytest.fixture(scope="module")
def image():
    voxels, backend = simulate(np.random.default_rng(3), WHOLE.shape, 9).image, get_backend("cpu")
    return torch.from_numpy(Lighting.of(backend, voxels).to_bytes(backend, voxels, 1))


def bytes_of(image, box=WHOLE):
    """Show the generator no more than the box and its halo."""
    model = load_model()
    seen = box.grow(model.config.halo).intersect(WHOLE)
    heads = IntegerGenerator.of(model).to(image.device)(Held(image[seen.slices], seen), box, WHOLE.shape, HEADS)
    return torch.cat(list(heads.values()), -1).cpu()


@pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="oneDNN's integer kernels are for x86"
)
def test_torch_still_offers_the_integer_kernels():
    """Where torch's private operators stop working, counting falls back to floats: silently, and slowly."""
    layer = Layer(torch.ones((16, 16, 1, 1, 1), dtype=torch.int8), torch.ones(16), torch.zeros(16, dtype=torch.int32))
    assert layer.in_integers(torch.ones((2, 2, 2, 16), dtype=torch.uint8)).unique().item() == 16  # with torch's error
    assert torch_runtime.has_integer_kernels()


@pytest.mark.parametrize("box", [Box((28, 24, 28), (32, 28, 36)), Box((0, 8, 52), (4, 56, 60))], ids=["inner", "edge"])
def test_a_cell_s_bytes_do_not_depend_on_the_box(image, box):
    assert bytes_of(image, box).equal(bytes_of(image)[in_cells(box).slices])


def test_every_kernel_gives_the_same_bytes(device, image, monkeypatch):
    expected = bytes_of(image)
    monkeypatch.setattr(torch_runtime, "has_integer_kernels", lambda: False)
    assert bytes_of(image.to(device)).equal(expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_weights_and_bytes_do_not_saturate(sign):
    weights = torch.full((16, 40, 3, 3, 3), sign * LARGEST_WEIGHT, dtype=torch.int8)
    offsets = torch.full((16,), 100 - sign * 64 * 255 * 40 * 27, dtype=torch.int32)
    cells = torch.full((3, 3, 3, 40), 255, dtype=torch.uint8)
    assert Layer(weights, torch.full((16,), 2.0**-10), offsets + 100 * 2**10)(cells).unique().item() == 100


@pytest.mark.parametrize(("name", "error"), [("distance", 0.06), ("inside", 0.08), ("votes", 0.1), ("sizes", 0.015)])
def test_the_shipped_integers_follow_the_trained_generator(image, name, error):
    model, head = load_model(), HEADS[name]
    true = load_generator(model)(image[None])[name].detach()
    cells = IntegerGenerator.of(model)(Held(image, WHOLE), WHOLE, WHOLE.shape, [name])[name]
    errors = (unfold(cells[None], head.samples).float() - OUTPUT_ZERO) * head.step - true
    assert errors[true.abs() < 100 * head.step].square().mean().sqrt() < error
