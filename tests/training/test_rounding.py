import numpy as np
import pytest
import torch

from bigcount.networks.integer import INPUT_STEP, to_bytes, unfold
from bigcount.networks.weights import Settings, load_model, save_model
from bigcount.training.patches import Batches, random_pair
from bigcount.training.rounding import round_to_integers

BATCHES = Batches(seed=0, patches=4, side=32, diameter=9)


def untrained(settings, head_gain):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        generator = settings.build()
        generator.head.weight *= head_gain
    return generator.eval()


@pytest.mark.parametrize(("fine", "coarse", "depth"), [(8, 8, 1), (5, 7, 2)])
def test_saved_integers_follow_their_generator_on_a_new_image(tmp_path, fine, coarse, depth):
    settings = Settings(fine=fine, coarse=coarse, depth=depth)
    generator = untrained(settings, 100)
    save_model(tmp_path / "m", generator, settings, {}, round_to_integers(generator, [BATCHES], 8))
    image = random_pair(np.random.default_rng(3), 44, 9)[0, 2:, 2:, 2:]
    true = generator.for_tiles()(image[None])[0]
    found = unfold(torch.cat(list(load_model(tmp_path / "m").integer([to_bytes(image / INPUT_STEP)]))))[..., 0]
    detail = true - true[:2, :2, :2].repeat([side // 2 for side in true.shape])  # beyond the biases' pattern
    assert (found - true).std() < 0.1 * detail.std()


def test_a_generator_that_integers_cannot_follow_stays_in_floats():
    assert round_to_integers(untrained(Settings(fine=8, coarse=8, depth=1), 1e5), [BATCHES], 4) is None
    assert round_to_integers(untrained(Settings("plain"), 1), [BATCHES]) is None
