"""What release 0.1.0 stored must open for ever. ``make.py`` tells how the examples were made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import bigcount

STORED = Path(__file__).with_name("0.1.0")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def assert_as_released(*paths):
    assert [Path(path).read_bytes() for path in paths] == [(STORED / path).read_bytes() for path in paths]


def test_results_load():
    result, parquet = bigcount.load("count"), bigcount.load("parquet")
    pd.testing.assert_frame_equal(result.nuclei, pd.read_csv("count/nuclei.csv"), check_dtype=False)
    assert result.count == len(parquet.nuclei) > 20
    np.testing.assert_array_equal(parquet.points, result.points)
    assert np.bincount(result.labels.compute().ravel())[1:].tolist() == result.nuclei.volume_voxels.tolist()
    assert result.regions.name.tolist() == ["=left", "", "Area 2, größer", "unassigned"]
    assert result.regions["count"].tolist() == [(parquet.nuclei.region == each).sum() for each in parquet.regions.id]
    assert (result.warnings, result.image.shape, parquet.labels) == ([], (24, 40, 40), None)


@pytest.mark.parametrize("to", ["napari", "fiji", "brainglobe"])
def test_exports_are_read_and_written_alike(to):
    path = bigcount.export("count", to)
    assert_as_released(path)
    assert bigcount.evaluate("parquet", STORED / path).overall.f1 == 1
    assert bigcount.export("parquet", to).is_file()


def test_labels_are_evaluated():
    assert bigcount.evaluate("count", "count/labels.ome.zarr", rule="mutual").overall.f1 == 1


def test_marks_give_the_same_total_and_outlast_a_larger_sample():
    expected = json.loads(Path("count/audit.json").read_text())
    assert (expected["census"], expected["false"] > 0, expected["missed"] > 0) == (False, True, True)
    audit = bigcount.score_audit("count", "marks.json")
    assert (audit.total, list(audit.interval)) == (expected["total"], expected["interval"])
    page = bigcount.draw_audit("count", source="image.tif", more=2)
    assert (page.boxes, page.seed) == (26, 3)
    assert bigcount.score_audit("count", "marks.json").interval == audit.interval


def test_a_sample_that_was_lost_is_drawn_again():
    Path("count/.bigcount/audit-sample.note").unlink()
    bigcount.draw_audit("count", source="image.tif", boxes=24, seed=3, diameter=(0.125, 0.25, 0.25))
    assert_as_released("count/.bigcount/audit-sample.note")


def test_a_folder_is_counted_into_again(count):
    before = bigcount.load("count").points
    result = count("image.tif", diameter=4.5, spacing=0.5, labels=True, regions="atlas.tif", out="count")
    assert result.summary["blocks_reused"] == 0
    assert result.labels.max().compute() == bigcount.load("count").count
    assert bigcount.evaluate(result, before).overall.f1 > 0.8
    assert bigcount.export("count", "napari").read_text().count("\n") == result.count + 1


@pytest.mark.slow
def test_pairs_are_trained_on():
    bigcount.train_counter("counter.safetensors", bigcount.Recipe(1, batch=1, side=24), pairs="pairs", device="cpu")
    assert Path("counter.safetensors").is_file()


def test_a_spcyclegan_paints():
    bigcount.synthesise("painted", volumes=1, shape=20, diameter=9, spcyclegan="spcyclegan.safetensors", device="cpu")
    assert zarr.open_array("painted/000/image.zarr")[:].std() > 0


def test_transforms_map_points_as_they_did():
    bigcount.map_points("registration", "points.csv", out="mapped.csv")
    assert_as_released("mapped.csv")
    back = bigcount.map_points("registration", "mapped.csv", "section")
    np.testing.assert_allclose(back.to_numpy(float), pd.read_csv("points.csv"), atol=1e-3)


def test_transforms_warp_as_they_did():
    warped = bigcount.warp("registration", "sections", "warped.ome.zarr", workers=1)
    np.testing.assert_array_equal(
        zarr.open_array(warped / "0")[:], zarr.open_array("registration/volume.ome.zarr/0")[:]
    )


def test_a_folder_is_registered_into_again():
    assert len(bigcount.register("sections", "registration", method="affine", device="cpu", workers=1).table) == 3
