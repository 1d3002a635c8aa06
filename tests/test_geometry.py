import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bigcount.geometry import Box

triples = st.tuples(*[st.integers(1, 9)] * 3)


@given(start=triples, shape=triples, cell=triples)
def test_split_covers_each_voxel_once_along_the_global_grid(start, shape, cell):
    box = Box(start, tuple(np.add(start, shape).tolist()))
    covered = np.zeros(shape, int)
    for piece in box.split(cell):
        covered[piece.within(box)] += 1
        assert piece.snap(cell).shape == cell
    assert (covered == 1).all()


def test_boxes_that_do_not_meet_share_nothing():
    assert Box.of((2, 2, 2)).intersect(Box((5, 5, 0), (6, 6, 2))).size == 0
