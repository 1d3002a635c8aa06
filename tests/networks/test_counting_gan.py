import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bigcount.networks.counting_gan import build_generator, fold, unfold
from bigcount.networks.model import ModelConfig


@pytest.mark.parametrize("network", ["folded", "plain"])
@pytest.mark.parametrize("depth", [1, 3, 4])
def test_a_tile_loses_exactly_its_halo(network, depth):
    config = ModelConfig(network, 8, 8, depth)
    generator = build_generator(config).for_tiles()
    shape = [side + 2 * config.halo for side in (4, 8, 20)]
    assert generator(torch.zeros(1, *shape))["distance"].shape == (1, 4, 8, 20, 1)


def test_the_halo_is_all_that_can_affect_a_cell():
    config = ModelConfig()
    generator = build_generator(config).eval()
    image = (255 * torch.rand(1, 8, 8, 80, generator=torch.Generator().manual_seed(0))).requires_grad_()
    generator(image)["distance"][..., 40:44, 0].sum().backward()
    reached = image.grad.abs().sum((0, 1, 2)).nonzero()
    assert (reached.min(), reached.max() + 1) == (40 - config.halo, 44 + config.halo)


def test_the_generator_takes_at_most_half_the_arithmetic_of_the_released_one():
    def operations(settings):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            build_generator(settings).eval()(torch.zeros(1, 32, 32, 32))
        return counter.get_total_flops()

    assert operations(ModelConfig()) <= operations(ModelConfig("folded", 16, 40, 3)) / 2


@pytest.mark.parametrize("side", [1, 2, 4])
def test_unfolding_undoes_folding(side):
    image = torch.arange(2 * 4 * 8 * 12 * 3).view(2, 4, 8, 12, 3)
    assert unfold(fold(image, side), side).equal(image)
