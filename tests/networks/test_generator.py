import pytest
import torch
from torch.nn import functional

from bigcount.networks.weights import Settings, load_model


@pytest.mark.parametrize("network", ["folded", "plain"])
@pytest.mark.parametrize("depth", [1, 3, 4])
def test_a_tile_loses_exactly_its_halo(network, depth):
    generator = Settings(network, depth=depth).build().for_tiles()
    shape = [side + 2 * generator.halo for side in (4, 8, 20)]
    assert generator(torch.zeros(1, *shape)).shape == (1, 4, 8, 20)


def test_tiles_give_what_the_network_gave_in_training():
    trained = load_model().generator
    image = torch.rand(1, 64, 64, 64, generator=torch.Generator().manual_seed(0))
    # The first 3³ convolution trims one cell, so a tile's coarse grid starts two voxels earlier.
    start, halo = 22, trained.halo
    tile = functional.pad(image, [halo - start, start + 16 + halo - 64] * 3)
    with torch.no_grad():
        expected = trained(image)[:, *[slice(start, start + 16)] * 3]
    torch.testing.assert_close(trained.for_tiles()(tile), expected, atol=1e-3, rtol=1e-3)
