import pytest
import torch

from bigcount.geometry import Box
from bigcount.networks.counting_gan import build_generator, save_model, unfold
from bigcount.networks.model import HEADS, OUTPUT_ZERO, ModelConfig, load_model
from bigcount.networks.torch_runtime import Held, IntegerGenerator
from bigcount.training.datasets import Batches
from bigcount.training.quantise import quantise

BATCHES = Batches(seed=0, patches=4, side=32, settings=ModelConfig())


@pytest.mark.parametrize(("fine", "coarse"), [(8, 8), (13, 7)])
def test_saved_integers_follow_their_generator_on_a_new_image(tmp_path, fine, coarse):
    settings = ModelConfig(fine=fine, coarse=coarse)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        generator = build_generator(settings).eval()
        generator.heads["distance"].weight *= 20
        generator.heads["distance"].bias *= 0
    save_model(tmp_path / "m", generator, settings, {}, quantise(generator, [BATCHES], 16).to_tensors())
    image, whole = BATCHES[99][0][0], Box.of((32, 32, 32))
    true = generator(image[None])["distance"].detach()
    integers = IntegerGenerator.of(load_model(tmp_path / "m"))
    cells = integers(Held(image, whole), whole, whole.shape, ["distance"])["distance"]
    found = (unfold(cells[None], 4).float() - OUTPUT_ZERO) * HEADS["distance"].step
    detail = true - true[:, 8:12, 8:12, 8:12].repeat(1, 8, 8, 8, 1)  # beyond the pattern that every cell has
    assert (found - true).std() < 0.2 * detail.std()


def test_the_paper_s_generator_stays_in_floats():
    assert quantise(build_generator(ModelConfig("plain")), [BATCHES], 16) is None
