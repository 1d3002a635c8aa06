import numpy as np
import pytest
import torch
from scipy import ndimage

from bigcount.counting.predict import level_of
from bigcount.networks.counting_gan import fold
from bigcount.networks.model import HEADS, OUTPUT_ZERO
from bigcount.networks.torch_runtime import parted_distance

SHAPE = (12, 12, 24)


def heads(centres, extent, axis):
    """Return the heads for a level ridge, whose voxels vote for the nearest of some centres along it."""
    distance = torch.zeros(SHAPE, dtype=torch.uint8)
    distance[5:7, 5:7, 4:20] = level_of(0.8)
    places = np.moveaxis(2 * np.indices(np.divide(SHAPE, 2).astype(int)) + 0.5, 0, -1)
    ways = np.array([(5.5, 5.5, x) for x in centres]) - places[..., None, :]
    ways = np.take_along_axis(ways, np.linalg.norm(ways, axis=-1).argmin(-1)[..., None, None], -2)[..., 0, :]
    votes = torch.from_numpy(OUTPUT_ZERO + ways / HEADS["votes"].step).to(torch.uint8)
    order = np.roll([0, 1, 2], axis + 1).tolist()
    distance, votes = distance.permute(order), votes.permute(*order, 3)[..., order]
    distance, votes = fold(distance[None, ..., None], 4)[0], fold(votes[None], 2)[0]
    size = OUTPUT_ZERO + round(np.log(extent) / HEADS["sizes"].step)
    return distance, votes, torch.full((*votes.shape[:3], 3), size, dtype=torch.uint8)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("centres", "extent", "cores"), [([11.5], 1, 1), ([7.5, 15.5], 1, 2), ([7.5, 15.5], 2.5, 1)])
def test_a_core_is_parted_where_votes_run_apart_unless_it_is_a_spindles(device, centres, extent, cores, axis):
    distance = parted_distance(*(each.to(device) for each in heads(centres, extent, axis))).cpu().numpy()
    assert ndimage.label(distance > level_of(0.5))[1] == cores
    assert (distance.max() == level_of(0.8)) == (extent == 1)
