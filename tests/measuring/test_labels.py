import functools
import gc
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
import yaozarrs
import zarr
from phantoms import balls, scattered
from skimage.measure import regionprops

import bigcount
from bigcount.blockwise.tiling import Tiling
from bigcount.geometry import Box
from bigcount.io import ome_zarr
from bigcount.io.volume import StoredVoxels
from bigcount.measuring import labels as labelling
from bigcount.measuring.labels import BlockMaps, pack_votes, unpack_votes
from bigcount.synthetic.scene import simulate

SHAPE = (40, 100, 150)
CENTRES = scattered(SHAPE)
IMAGE = balls(SHAPE, CENTRES)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(ome_zarr, "CHUNK_SIDE", 16)
    monkeypatch.setattr(ome_zarr, "SHARD_SIDE", 64)


@pytest.fixture(scope="module")
def tissue():
    return simulate(np.random.default_rng(3), SHAPE, 10).as_uint16()


@pytest.mark.parametrize("method", ["gan", "watershed", "objects"])
@pytest.mark.slow
def test_each_label_has_its_rows_id_and_the_size_of_its_nucleus(count, method):
    result = count(IMAGE, diameter=10, labels=True, method=method)
    labels, nuclei = result.labels.compute(), result.nuclei
    assert labels.shape == SHAPE
    assert labels[*np.rint(nuclei[["z", "y", "x"]].to_numpy()).astype(int).T].tolist() == nuclei.id.tolist()
    assert result.count == labels.max() == len(CENTRES)
    assert nuclei.equivalent_diameter.to_numpy() == pytest.approx(10, abs=1.2)
    plain = count(IMAGE, diameter=10, method=method)
    assert plain.labels is None
    assert plain.nuclei.drop(columns="touches_face").equals(nuclei[plain.nuclei.columns].drop(columns="touches_face"))


@pytest.mark.parametrize(("width", "glow"), [(18, 200), (24, 300)])
def test_outlines_stay_out_of_a_glowing_cytoplasm(count, width, glow):
    shape = (48, 96, 96)
    centres = scattered(shape, pitch=24)
    image = balls(shape, centres) + balls(shape, centres, diameter=width, background=0, brightness=glow, noise=0)
    widths = count(image, diameter=10, labels=True).nuclei.equivalent_diameter
    assert (len(widths), widths.median()) == (len(centres), pytest.approx(10, abs=1))
    assert widths.max() < 12.5


@pytest.mark.slow
def test_measurements_are_those_of_the_whole_label_volume(count, tissue, tmp_path, small_shards):
    other = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32) * 1e-3
    other[::3, ::2] = np.nan
    metadata = {"axes": "CZYX", "Channel": {"Name": ["=GFP, live", "DAPI"]}}
    tifffile.imwrite(tmp_path / "in.ome.tif", np.stack([other, tissue]), metadata=metadata)
    spacing = np.array([2, 0.5, 0.5])
    result = count(tmp_path / "in.ome.tif", diameter=10 * spacing, spacing=spacing, labels=True, out=tmp_path / "out")
    labels, table = result.labels.compute(), pd.read_csv(tmp_path / "out/nuclei.csv")
    regions = regionprops(labels)
    assert [region.label for region in regions] == table.id.tolist()
    assert len(table) > 200
    assert table.volume_voxels.tolist() == [region.area for region in regions]
    assert table.volume_um3.to_numpy() == pytest.approx(table.volume_voxels * 0.5)
    assert table.equivalent_diameter.to_numpy() == pytest.approx(np.cbrt(table.volume_um3 * 6 / np.pi), rel=1e-5)
    assert table.touches_face.tolist() == [0 in r.bbox[:3] or any(np.equal(r.bbox[3:], SHAPE)) for r in regions]
    spreads = [
        np.linalg.eigvalsh(np.cov((r.coords * spacing).T, bias=True) + np.diag(spacing**2 / 12)) for r in regions
    ]
    assert table.elongation.to_numpy() == pytest.approx([np.sqrt(s[2] / s[0]) for s in spreads], abs=1e-3)
    assert table.mean_intensity_DAPI.to_numpy() == pytest.approx([tissue[*r.coords.T].mean() for r in regions], 1e-5)
    means = [np.ma.masked_invalid(other[*r.coords.T]).astype(float).mean() for r in regions]
    assert table.mean_intensity_GFP_live.to_numpy() == pytest.approx(
        np.ma.filled(np.ma.stack(means), np.nan), rel=1e-5, nan_ok=True
    )


@pytest.mark.parametrize(
    ("method", "diameter"), [("gan", 10), ("gan", (7, 12, 12)), ("watershed", 10), ("objects", 10)]
)
@pytest.mark.slow
def test_labels_do_not_depend_on_blocks(count, tissue, small_shards, method, diameter):
    cut, whole = (count(tissue, diameter=diameter, method=method, labels=True, block=block) for block in (30, 1000))
    assert cut.summary["blocks"] > whole.summary["blocks"] == 1
    assert cut.nuclei.equals(whole.nuclei)
    np.testing.assert_array_equal(cut.labels, whole.labels)


@pytest.mark.slow
def test_an_object_that_winds_through_many_blocks_has_one_label_and_a_cut_one_none(count, small_shards):
    image = np.zeros(SHAPE, np.uint8)
    image[5, 5:95:10, 5:145] = image[5, 5:86, 144] = 1
    expected = image.copy()
    image[20, :50, 70] = 1
    result = count(image, method="objects", threshold=1, labels=True, block=16)
    np.testing.assert_array_equal(result.labels, expected)


def test_a_nucleus_two_planes_deep_is_never_without_a_label(count):
    centres = scattered((64, 64, 64)) / (6, 1, 1)
    result = count(balls((11, 64, 64), centres, diameter=(1.7, 10, 10), blur=0.4), diameter=(1.7, 10, 10), labels=True)
    assert result.count > 50
    assert np.unique(result.labels.compute())[1:].tolist() == result.nuclei.id.tolist()


@pytest.mark.parametrize("centres", [CENTRES, []], ids=["full", "empty"])
@pytest.mark.slow
def test_the_store_is_a_valid_pyramid_of_ids_that_lies_on_its_box(count, tmp_path, small_shards, centres):
    box = [(0, 40), (16, 100), (0, 150)]
    result = count(balls(SHAPE, centres), diameter=5, spacing=0.5, box=box, labels=True, out=tmp_path)
    yaozarrs.validate_zarr_store(str(tmp_path / "labels.ome.zarr"))
    group = zarr.open_group(tmp_path / "labels.ome.zarr", mode="r")
    assert "image-label" in group.attrs["ome"]
    scale, shift = group.attrs["ome"]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([0.5] * 3, [0, 8, 0])
    for level in range(1, 4):
        np.testing.assert_array_equal(group[str(level)][:], group["0"][:: 2**level, :: 2**level, :: 2**level])
    assert group["0"][:].max() == result.count == len([c for c in centres if c[1] > 16])
    assert "elongation" in result.nuclei


@pytest.mark.slow
def test_labels_resume_and_follow_their_input(count, tmp_path, small_shards, monkeypatch):
    store, out = zarr.create_array(tmp_path / "in", data=IMAGE, chunks=(40, 50, 50)), tmp_path / "out"

    def run():
        result = count(store, diameter=10, labels=True, out=out, block=1)
        return (
            result.nuclei.to_csv(),
            zarr.open_array(out / "labels.ome.zarr/0")[:].tobytes(),
            result.summary["blocks_reused"],
        )

    expected = count(IMAGE, diameter=10, labels=True)
    expected = expected.nuclei.to_csv(), expected.labels.compute().tobytes()
    with monkeypatch.context() as patch:
        patch.setattr(labelling, "write_coarser_levels", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run()
    assert [path.name for path in out.iterdir()] == [".bigcount"]
    with monkeypatch.context() as patch:
        patch.setattr(labelling, "write_onward", None)  # no shard is made again
        assert run() == (*expected, 6)
        patch.delattr(StoredVoxels, "__getitem__")
        assert run() == (*expected, 6)
    shutil.rmtree(out / "labels.ome.zarr")
    next(out.glob(".bigcount/*.files/0-0-0")).unlink()
    assert run() == (*expected, 5)

    store[:] = IMAGE[::-1]
    assert run()[0] == count(IMAGE[::-1], diameter=10, labels=True).nuclei.to_csv()
    count(store, diameter=10, out=out)
    assert not [path for path in out.rglob("*") if "labels" in path.name and path.is_dir()]
    assert not list(out.rglob("*.files"))


def test_labels_that_a_user_edited_are_never_replaced(count, tmp_path):
    count(IMAGE[:20], diameter=10, labels=True, out=tmp_path)
    zarr.open_array(tmp_path / "labels.ome.zarr/0")[0, 0, 0] = 7
    with pytest.raises(bigcount.BigcountError, match=r"labels.ome.zarr was edited"):
        count(IMAGE[:20], diameter=10, out=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["labels"]


@pytest.mark.slow
def test_labels_without_a_folder_last_as_long_as_their_array(count, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    labels = count(IMAGE[:16], diameter=10, labels=True).labels
    gc.collect()
    assert labels.max().compute() == 54
    del labels
    gc.collect()
    assert not list(tmp_path.glob("bigcount-*"))


def test_the_unbiased_density_counts_the_centres_inside_a_guard_zone(count):
    summary = count(IMAGE, diameter=10, spacing=1).summary
    inside = ((CENTRES > 9.5) & (np.subtract(SHAPE, 10.5) > CENTRES)).all(axis=1)
    assert summary["unbiased"]["voxels"] == 20 * 80 * 130
    assert summary["unbiased"]["count"] == pytest.approx(inside.sum(), abs=2)
    assert summary["unbiased"]["density_per_mm3"] == pytest.approx(summary["unbiased"]["count"] / (20 * 80 * 130e-9))
    assert count(IMAGE[:20], diameter=10).summary["unbiased"] is None


def test_regions_and_labels_reach_the_table_and_the_files(count, tmp_path):
    atlas = np.zeros((4, 10, 15), np.uint8)
    atlas[:, :, :5], atlas[:, :, 10:] = 3, 9
    result = count(IMAGE, diameter=10, labels=True, regions=atlas, region_names={3: "=left"}, out=tmp_path)
    table, regions = pd.read_csv(tmp_path / "nuclei.csv"), pd.read_csv(tmp_path / "regions.csv")
    assert table.region.tolist() == np.select([table.x < 49.5, table.x > 99.5], [3, 9]).tolist()
    assert regions["count"].tolist() == result.regions["count"].tolist() == [36, 36, 36]
    assert regions.name.fillna("").tolist() == ["'=left", "", "unassigned"]


def test_labels_that_are_an_input_are_not_removed(count, tmp_path):
    count(IMAGE[:16], diameter=10, labels=True, out=tmp_path)
    with pytest.raises(bigcount.BigcountError, match="would be replaced"):
        count(IMAGE[:16], diameter=10, regions=tmp_path / "labels.ome.zarr", out=tmp_path)
    with pytest.raises(bigcount.BigcountError, match="own results"):
        bigcount.export(tmp_path, "napari", tmp_path / "regions.csv")
    assert bigcount.evaluate(tmp_path, tmp_path / "labels.ome.zarr", rule="mutual").overall.matched == 54


def test_another_runs_labels_are_not_taken_for_this_ones(count, tmp_path):
    zarr.create_array(tmp_path / "in", data=IMAGE[:16])
    run = functools.partial(count, tmp_path / "in", method="objects", labels=True, out=tmp_path / "out")
    run(threshold=400)
    (tmp_path / "out/labels.ome.zarr").rename(tmp_path / "backup")
    expected = run(threshold=1000).labels.compute()
    shutil.rmtree(tmp_path / "out/labels.ome.zarr")
    (tmp_path / "backup").rename(tmp_path / "out/labels.ome.zarr")
    np.testing.assert_array_equal(run(threshold=1000).labels, expected)


def test_a_map_keeps_votes_of_any_size(tmp_path):
    block = Box.of((4, 4, 4))
    maps = BlockMaps(tmp_path, Tiling(block.shape, block.shape, block.shape))
    maps.number(np.empty(0, np.uint32), np.zeros((1, 1, 1), np.int64))
    for ways in ([0, 0, 0], [3, 2, 0], [-15, 15, -1]):  # which take one, two and four bytes
        maps.save(block, np.full(block.shape, pack_votes(np.array(ways)) | 200, np.uint32))
        body, _ = maps.load(block)
        assert [way.max() for way in unpack_votes(body)] == ways
