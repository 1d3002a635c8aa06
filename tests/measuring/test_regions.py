import math
import tempfile
from collections import Counter

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from writers import write_imagej, write_ome_zarr

from bigcount import BigcountError
from bigcount.blockwise.cluster import Cluster
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volumes
from bigcount.io.volume import StoredVoxels
from bigcount.measuring import regions as regions_module
from bigcount.measuring.regions import open_regions


@pytest.fixture(scope="module")
def runner():
    with Cluster("cpu", 2).start() as runner:
        yield runner


def image(shape, box=None, spacing=None):
    return open_volumes(np.broadcast_to(np.uint8(0), shape), Selection(box=box))[0].with_spacing(spacing)


def parts(points, count=1):
    return (dict(zip("zyx", part.T, strict=True)) for part in np.array_split(np.reshape(points, (-1, 3)), count))


def place(runner, labels, points, shape=(8, 16, 16), names=None, spacing=None):
    regions = open_regions(labels, names)
    regions.check(volume := image(shape, spacing=spacing))
    return regions.place(runner, volume, parts(points))


def halves(left, right, dtype):
    return np.broadcast_to(np.array([left, left, right, right], dtype), (2, 4, 4))


def test_regions_and_unassigned_equal_the_total(runner, caplog):
    caplog.set_level("WARNING")
    labels = np.zeros((2, 4, 4), np.uint16)
    labels[0, :2], labels[1, 3, 3] = 300, 7
    points = [[0, 0, 0], [3.49, 7.49, 15], [3.5, 0, 0]]
    placed = place(runner, labels, points, names={300: "cortex", 9: "absent"}, spacing=(100, 50, 50))
    assert placed.column.tolist() == [300, 300, 0]
    assert placed.column.dtype == np.uint16
    assert ",".join(placed.rows[0]) == "id,name,count,voxels,volume_mm3,density_per_mm3,density_per_megavoxel"
    assert [list(row.values()) for row in placed.rows] == [
        [7, "", 0, 64, 0.016, 0, 0],
        [300, "cortex", 2, 512, 0.128, 15.625, 3906.25],
        [0, "unassigned", 1, 1472, 0.368, 1 / 0.368, 1 / 1472 * 1e6],
    ]
    assert [placed.summary[key] for key in ("regions", "assigned", "unassigned")] == [2, 2, 1]
    assert "1 of 2 regions have no name" in caplog.text


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@settings(max_examples=25)
@given(triples(2, 14), triples(2, 9), triples(2, 6), st.integers(0, 60), st.integers(1, 5), st.integers(0, 999))
def test_any_resolution_box_and_cut_agree_with_brute_force(runner, shape, own, chunks, count, cuts, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(np.array([0, 1, 2**24 + 1, 2**31 + 5], np.uint32), own)
    start = rng.integers(0, np.subtract(shape, 1))
    stop = rng.integers(start + 2, np.add(shape, 1))
    points = rng.uniform(start - 0.49, stop - 0.51, (count, 3)).round(2)
    points = points[points[:, 0].argsort()]
    stretched = labels[np.ix_(*[[int((i + 0.5) * m / n) for i in range(n)] for m, n in zip(own, shape, strict=True)])]
    expected = [stretched[tuple(math.floor(at + 0.5) for at in point)] for point in points]
    volume = image(shape, list(zip(start.tolist(), stop.tolist(), strict=True)))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in ("_PIECE_VOXELS", "_COARSE_PIECE_VOXELS"):
            patch.setattr(regions_module, name, 60)
        patch.setattr(regions_module, "_READ_WHOLE", 1000 * (seed % 2))
        stored = zarr.create_array(folder, data=labels, chunks=chunks) if seed % 3 == 0 else labels
        placed = open_regions(stored).place(runner, volume, parts(points, cuts))
    assert placed.column.tolist() == expected
    assert +Counter({row["id"]: row["count"] for row in placed.rows}) == Counter(expected)
    inside = stretched[tuple(map(slice, start, stop))]
    assert +Counter({row["id"]: row["voxels"] for row in placed.rows}) == Counter(inside.ravel().tolist())
    if seed % 2:
        assert {row["id"] for row in placed.rows} == {0, *labels.ravel().tolist()}


def test_each_chunk_is_read_once_and_the_table_only_as_far_as_needed(runner, tmp_path, monkeypatch):
    regions = open_regions(zarr.create_array(tmp_path, data=np.ones((24, 6, 6), np.uint8), chunks=(2, 4, 6)))
    reads, ahead, read = np.zeros((24, 6, 6), int), [], StoredVoxels.__getitem__

    def noting(self, box):
        assert [cut.start % side for cut, side in zip(box, (2, 4, 6), strict=True)] == [0, 0, 0]
        reads[box] += 1
        return read(self, box)

    def table():
        for z, part in enumerate(parts([[z, 1, 1] for z in range(24)], 24)):
            ahead.append(z - reads.any(axis=(1, 2)).sum())
            yield part

    monkeypatch.setattr(StoredVoxels, "__getitem__", noting)
    monkeypatch.setattr(regions_module, "_PIECE_VOXELS", 50)
    assert regions.place(runner, image((24, 6, 6)), table()).rows[0]["count"] == 24
    assert (reads == 1).all()
    assert max(ahead) <= 12


def test_a_box_in_a_terabyte_mask_reads_only_its_part(runner, tmp_path):
    mask = zarr.create_array(tmp_path, shape=(10_000,) * 3, chunks=(64,) * 3, dtype="uint8")
    mask[9000:9010, 9000:9010, 9000:9010] = 255
    volume = image(mask.shape, [(8990, 9020)] * 3)
    placed = open_regions(mask).place(runner, volume, parts([[8999, 9005, 9005], [9000, 9005, 9005]]))
    assert [(row["id"], row["count"], row["voxels"]) for row in placed.rows] == [(255, 1, 1000), (0, 1, 26_000)]


@pytest.mark.parametrize(
    ("labels", "ids", "dtype"),
    [
        (halves(0, 1, bool), [0, 1], "uint8"),
        (halves(255, 0, ">i4"), [255, 0], "uint8"),
        (halves(np.nan, 70_000, "float32"), [0, 70_000], "uint32"),
        (halves(614454277, 614454276, "float64"), [614454277, 614454276], "uint32"),
        (halves(2**60 + 1, 2**60, "uint64"), [2**60 + 1, 2**60], "uint64"),
        (halves(3, 4, "uint8")[0], [3, 4], "uint8"),
        (da.from_array(halves(3, 4, "int64"), 2), [3, 4], "uint8"),
    ],
)
def test_kinds_of_labels(runner, labels, ids, dtype):
    placed = place(runner, labels, [[0, 3, 7.4], [7, 15, 7.5]])
    assert (placed.column.tolist(), placed.column.dtype) == (ids, dtype)
    assert sum(row["voxels"] for row in placed.rows) == 8 * 16 * 16


@pytest.mark.parametrize("shape", [(8, 16, 16), (32, 32)])
def test_a_grid_with_an_id_for_each_voxel_is_no_intensity_image(runner, shape):
    grid = np.arange(math.prod(shape)).reshape(shape) + 1
    assert place(runner, grid, [], (8, 32, 32)).summary["regions"] == grid.size


def test_a_flat_mask_from_fiji_and_no_nuclei(runner, tmp_path):
    mask = write_imagej(tmp_path, halves(0, 255, "uint8")[0], (1, 2, 2))
    placed = place(runner, mask, [], spacing=(3, 0.5, 0.5))
    assert [(row["id"], row["count"], row["voxels"]) for row in placed.rows] == [(255, 0, 1024), (0, 0, 1024)]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        *[(fits, None) for fits in [(40, 120, 200), (40, 30, 50), (6, 18, 29), (17, 52, 86), (20, 40, 50), (60, 100)]],
        *[(fits, None) for fits in [(80, 240, 400), (140, 120, 200), (2, 2, 2), (14, 120, 200)]],
        *[(cut, "same field") for cut in [(30, 120, 200), (40, 120, 170), (40, 108, 180), (20, 60, 85), (120, 199)]],
        *[(turned, "another order") for turned in [(40, 200, 120), (200, 120, 40), (10, 50, 30), (50, 30, 10)]],
    ],
)
def test_proportions_decide_where_the_labels_have_no_voxel_size(shape, cause):
    regions, volume = open_regions(np.ones(shape, np.uint8)), image((40, 120, 200), [(0, 9)] * 3, (3.5, 1, 1))
    if cause:
        with pytest.raises(BigcountError, match=f"{shape[-1]} voxels.* {cause} .*120 × 200 voxels"):
            regions.check(volume)
    else:
        regions.check(volume)


def test_extents_decide_where_both_voxel_sizes_are_known(tmp_path):
    def check(shape, spacing):
        labels = write_imagej(tmp_path, np.ones(shape, np.uint8), spacing)
        open_regions(labels).check(image((40, 120, 200), spacing=(4, 2, 2)))

    check((7, 10, 16), (25, 25, 25))
    check((16, 34, 100), (10, 7, 4))
    check((40, 120, 200), (1, 1, 1))
    with pytest.raises(BigcountError, match=r"80 × 120 × 200 µm\) does not cover .*160 × 240 × 400 µm"):
        check((20, 60, 100), (4, 2, 2))
    with pytest.raises(BigcountError, match="another order"):
        check((16, 10, 7), (25, 25, 25))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.random.default_rng(0).poisson(20, (8, 16, 16)), "limit of 50%"),
        (np.random.default_rng(0).integers(2**16, size=(8, 16, 16)), "limit of 50%"),
        (np.arange(2**17).reshape(32, 64, 64), "limit of 65,535"),
        (halves(0, 0.5, "float32"), "value 0.5"),
        (halves(0, np.inf, "float32"), "value inf"),
        (halves(-1, 1, "int8"), "value -1"),
        (halves(0, 614454277, "float32"), "merges ids above 16,777,216"),
        (np.ones((2, 2, 2, 2)), "2 volumes"),
        (np.ones(5), "not a 3D volume"),
        ([1], "is a list"),
        (None, "pass regions="),
    ],
)
def test_what_is_no_label_volume_is_refused_at_once(labels, message):
    with pytest.raises(BigcountError, match=message):
        open_regions(labels)


def test_wrong_files_are_refused(runner, tmp_path):
    voxels = np.zeros((2, 4, 8, 8), np.uint8)
    with pytest.raises(BigcountError, match="2 channels"):
        open_regions(write_ome_zarr(tmp_path / "a.zarr", voxels, "czyx", (1,) * 4, channels=("DAPI", "GFP")))
    tifffile.imwrite(path := tmp_path / "b.tif", voxels[0], photometric="minisblack")
    with pytest.raises(BigcountError, match="the image itself"):
        open_regions(path).check(open_volumes(path)[0])
    noisy_top = np.zeros((40, 32, 32), np.uint8)
    noisy_top[:2] = np.random.default_rng(0).poisson(20, (2, 32, 32))
    with pytest.raises(BigcountError, match="limit of 50%"):
        place(runner, noisy_top, [], noisy_top.shape)
