import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from bigcount.backend import get_backend
from bigcount.blockwise.tiling import Tiling
from bigcount.counting.cores import find_cores, merge_seams
from bigcount.geometry import Box


def cores_of(device, distance, level, block, seed=0, batch=0):
    backend = get_backend(device)
    boxes = list(Box.of(distance.shape).split(block))
    np.random.default_rng(seed).shuffle(boxes)
    parts = [find_cores(backend, backend.xp.asarray(distance[b.slices]), level, b, distance.shape) for b in boxes]
    batches = merge_seams(zip(boxes, parts, strict=True), Tiling(distance.shape, block, block), batch=batch)
    return sorted(row for cores in batches for row in np.column_stack([cores.sums, cores.peaks]).tolist())


@settings(max_examples=60)
@given(
    shape=st.tuples(*[st.integers(1, 13)] * 3),
    block=st.tuples(*[st.integers(1, 8)] * 3),
    level=st.integers(200, 255),
    seed=st.integers(0, 1000),
    batch=st.sampled_from([0, 30, 10**6]),
)
def test_merged_blocks_equal_the_components_of_the_whole(device, shape, block, level, seed, batch):
    distance = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    labels, count = ndimage.label(distance > level, np.ones((3, 3, 3)))
    expected = []
    for label in range(1, count + 1):
        heights = distance[labels == label].astype(int)
        weights = heights - level
        expected.append([len(weights), weights.sum(), *(weights @ np.argwhere(labels == label)), heights.max()])
    assert cores_of(device, distance, level, block, seed, batch) == sorted(expected)


def test_voxels_that_meet_only_at_a_corner_of_blocks_are_one_core(device):
    distance = np.zeros((4, 4, 4), np.uint8)
    distance[1, 2, 1] = distance[2, 1, 2] = 200
    assert cores_of(device, distance, 199, (2, 2, 2)) == [[2, 2, 3, 3, 3, 200]]


def test_the_ends_of_successive_rows_are_not_neighbours(device):
    distance = np.zeros((2, 2, 4), np.uint8)
    distance[0, 0, 3] = distance[0, 1, 0] = 200
    assert len(cores_of(device, distance, 100, (1, 1, 1))) == 2
