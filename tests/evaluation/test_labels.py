import numpy as np
import pytest
import tifffile
import zarr
from scipy import ndimage

from bigcount import BigcountError
from bigcount.evaluation import labels as labels_module
from bigcount.evaluation.labels import measure_labels
from bigcount.evaluation.matching import ball_overlaps, inside, label_overlaps
from bigcount.io.sources import open_volume

SHAPE = (9, 10, 11)


def measure(source):
    return measure_labels(open_volume(source))


def components(seed):
    return ndimage.label(np.random.default_rng(seed).random(SHAPE) < 0.09, np.ones((3, 3, 3)))


@pytest.fixture(params=[1, 4, 9], autouse=True)
def _slab_depth(request, monkeypatch):
    monkeypatch.setattr(labels_module, "_SLAB_VOXELS", request.param * SHAPE[1] * SHAPE[2])


@pytest.mark.parametrize("seed", range(3))
def test_a_mask_in_slabs_equals_its_components_in_one_piece(seed):
    ids, count = components(seed)
    mask = measure(ids > 0)
    shared = label_overlaps(mask, measure(ids)).toarray()
    assert shared.shape == (count, count)
    assert (np.count_nonzero(shared), shared.sum()) == (count, np.count_nonzero(ids))
    expected = ndimage.center_of_mass(ids > 0, ids, shared.argmax(axis=1) + 1)
    np.testing.assert_allclose(mask.centres, expected)


def test_ids_of_any_size_and_storage(tmp_path):
    ids, _ = components(0)
    zarr.create_array(tmp_path / "a.zarr", data=np.where(ids, ids.astype("u8") + 2**63, 0), chunks=(5, 4, 4))
    tifffile.imwrite(tmp_path / "a.tif", (ids * 1000).astype("f4"), byteorder=">")
    for name in ("a.zarr", "a.tif"):
        shared = label_overlaps(measure(tmp_path / name), measure(ids)).toarray()
        np.testing.assert_array_equal(shared, np.diag(np.bincount(ids.ravel())[1:]))


def test_balls_and_points_against_every_voxel():
    ids, count = components(1)
    rng = np.random.default_rng(1)
    points, diameter = rng.random((40, 3)) * np.subtract(SHAPE, 1), np.array([2.0, 4.5, 7.0])
    in_ball = (((np.indices(SHAPE).T - points[:, None, None, None]) / (diameter / 2)) ** 2).sum(axis=-1) <= 1
    expected = [np.bincount(ids.T[ball], minlength=count + 1)[1:] for ball in in_ball]
    np.testing.assert_array_equal(ball_overlaps(points, diameter, measure(ids)).toarray(), expected)
    under = ids[tuple(np.rint(points).astype(int).T)]
    np.testing.assert_array_equal(inside(points, measure(ids)).toarray(), under[:, None] == np.arange(1, count + 1))


def test_images_are_not_taken_for_labels():
    noise = np.random.default_rng(0).random(SHAPE)
    for image in (noise, (noise * 100).astype("u1")):
        with pytest.raises(BigcountError, match="not a label volume"):
            measure(image)
