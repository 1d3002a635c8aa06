import math

from hypothesis import given
from hypothesis import strategies as st

from bigcount.blockwise.tiling import MAX_BLOCK_VOXELS, USUAL_BLOCK_VOXELS, choose_tile, plan_tiling


@given(
    shape=st.tuples(*[st.integers(1, 50_000)] * 3),
    step=st.tuples(*[st.floats(0.1, 30)] * 3),
    asked=st.just(USUAL_BLOCK_VOXELS) | st.tuples(*[st.integers(1, 10**12)] * 3),
    slots=st.integers(1, 100),
)
def test_blocks_are_whole_tiles_and_never_too_large(shape, step, asked, slots):
    tile = choose_tile(shape, step, 4)
    block = plan_tiling(shape, tile, step, asked, slots).block
    assert all(side % 4 == 0 and side > 0 for side in tile)
    assert all(outer % inner == 0 for outer, inner in zip(block, tile, strict=True))
    assert math.prod(block) <= MAX_BLOCK_VOXELS


def test_default_blocks_leave_work_for_every_worker():
    shape, step = (512, 512, 512), (1, 1, 1)
    tile = choose_tile(shape, step, 4)
    assert [plan_tiling(shape, tile, step, USUAL_BLOCK_VOXELS, slots).block_count for slots in (2, 8, 64)] == [
        8,
        16,
        64,
    ]
    assert plan_tiling(shape, tile, step, USUAL_BLOCK_VOXELS, 3).block_count == 16  # which cannot share out evenly
    assert plan_tiling(shape, tile, step, 2 * 256**3, 2).block_count == 4
