import numpy as np
import pytest

from bigcount.backend import get_backend
from bigcount.counting.foreground import bounding_boxes


def covered(device, mask):
    backend = get_backend(device)
    boxes, times = bounding_boxes(backend, backend.xp.asarray(mask), 5), np.zeros(mask.shape, np.uint8)
    for box in boxes:
        times[box.slices] += 1
    return boxes, times


@pytest.mark.parametrize("marks", [0, 1, 5, 50, 5000])
def test_every_marked_voxel_is_in_one_box(device, marks):
    mask = np.zeros((70, 201, 190), bool)
    mask[*np.random.default_rng(marks).integers(mask.shape, size=(marks, 3)).T] = True
    boxes, times = covered(device, mask)
    assert times[mask].all()
    assert times.max() == bool(marks)
    assert sum(box.size for box in boxes) == times.sum()  # none reaches outside


def test_far_clumps_are_covered_apart_and_near_ones_together(device):
    mask = np.zeros((64, 256, 256), bool)
    mask[20:40, 20:40, 20:40] = mask[20:40, 20:40, 50:60] = mask[5:60, 200:, 200:] = True
    assert [box.shape for box in covered(device, mask)[0]] == [(32, 32, 48), (64, 64, 64)]
