"""A doubtful count says why, wherever its number appears, and a good one says nothing."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import tifffile
from phantoms import balls, scattered

import bigcount
from bigcount.errors import for_caller

SHAPE = (64, 96, 96)
CENTRES = scattered(SHAPE)
IMAGE = balls(SHAPE, CENTRES)


@pytest.mark.parametrize("diameter", [None, 7.5, 10, 13.3])
@pytest.mark.slow
def test_a_good_count_has_no_warning(count, diameter):
    result = count(IMAGE, diameter=diameter)
    assert (result.count, result.summary["warnings"]) == (len(CENTRES), [])


def test_a_diameter_that_is_a_little_off_is_corrected_and_one_that_fits_is_not(count):
    off, fitting = (count(IMAGE, diameter=diameter).summary for diameter in (7, 10))
    assert off["diameter"] == [7] * 3
    assert off["diameter_fitted_voxels"] == pytest.approx([10] * 3, rel=0.15)
    assert fitting["diameter_fitted_voxels"] == [10] * 3


@pytest.mark.slow
def test_a_diameter_that_does_not_fit_is_named_with_a_better_one(count):
    result = count(IMAGE, diameter=20, spacing=0.5)
    warning = result.summary["warnings"][0]
    assert result.count < 0.75 * len(CENTRES)
    assert warning.startswith("The diameter does not fit")
    better = [float(length) for length in warning.rpartition(" ")[2].rstrip(".").split(",")]
    assert count(IMAGE, diameter=better, spacing=0.5).count == len(CENTRES)


@pytest.mark.slow
def test_a_second_population_is_counted_or_else_named(count):
    large, small = scattered((64, 96, 96), pitch=32, jitter=1), scattered((16, 96, 96)) + np.array([60, 0, 0])
    image = balls((80, 96, 96), large, diameter=22) + balls((80, 96, 96), small, diameter=7.5, background=0, noise=0)
    assert count(image).count == len(large) + len(small)
    given = count(image, diameter=23)
    assert given.count < len(large) + len(small) / 2
    assert "too small for this diameter" in " ".join(given.summary["warnings"])


@pytest.mark.parametrize(("share", "is_named"), [(0.06, True), (0.8, False)])
def test_mere_bleed_through_is_named(count, tmp_path, share, is_named):
    marker = balls(SHAPE, CENTRES, brightness=1000 * share, noise=10, seed=1)
    metadata = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "Ki67"]}}
    tifffile.imwrite(tmp_path / "in.ome.tif", np.stack([IMAGE, marker]), metadata=metadata)
    warnings = count(tmp_path / "in.ome.tif", channel="Ki67", diameter=10).summary["warnings"]
    assert any("bleed-through" in warning and "--channel DAPI" in warning for warning in warnings) == is_named


@pytest.mark.slow
def test_a_warning_reaches_the_log_the_summary_the_table_and_both_pages(count, tmp_path, caplog):
    caplog.set_level(logging.WARNING)  # the cluster has silenced pytest's handler
    (tmp_path / "in").mkdir()
    for name, image in {"full": IMAGE[:32], "empty": balls((32, 96, 96), [])}.items():
        tifffile.imwrite(tmp_path / f"in/{name}.tif", image, metadata={"axes": "ZYX"})
    bigcount.count_all(tmp_path / "in", out=(out := tmp_path / "out"), diameter=10, **count.keywords)
    (warning,) = json.loads((out / "empty/summary.json").read_text())["warnings"]
    assert pd.read_csv(out / "counts.csv").warnings.fillna("").tolist() == [warning, ""]
    assert for_caller(warning) in caplog.text
    assert "check diameter= and channel=" in caplog.text
    for text in ((out / "report.html").read_text(), (out / "empty/report.html").read_text()):
        assert warning in text
    assert warning not in (out / "full/report.html").read_text()


def test_dark_holes_of_another_size_do_not_refuse_a_given_diameter(count):
    shape = (64, 96, 96)
    holes = balls(shape, scattered(shape, pitch=32), diameter=18, background=0, brightness=100, noise=0)
    centres = [(32, 32, 32), (32, 32, 64), (32, 64, 32), (32, 64, 64)]
    image = balls(shape, centres, diameter=6, brightness=60, noise=8).astype(float) - holes
    assert count(image, diameter=6).count == len(centres)


def test_the_report_tells_of_a_corrected_diameter(count, tmp_path):
    count(IMAGE, diameter=7, out=tmp_path)
    assert "set by the user and corrected from the data to" in (tmp_path / "report.html").read_text()


def test_nuclei_of_a_quarter_of_the_width_are_named(count):
    large = scattered((64, 96, 96), pitch=32, jitter=1)
    small = [centre for centre in scattered(SHAPE, pitch=12) if np.linalg.norm(large - centre, axis=1).min() > 18]
    image = balls(SHAPE, large, diameter=26) + balls(SHAPE, small, diameter=6, background=0, noise=0)
    assert "too small for this diameter" in " ".join(count(image, diameter=26).summary["warnings"])


def test_nuclei_of_four_times_the_width_are_named(count):
    large = scattered((64, 64, 64), pitch=32, jitter=1)
    small = [c for c in scattered((64, 64, 64), pitch=12) if np.linalg.norm(large - c, axis=1).min() > 19]
    image = balls((64, 64, 64), large, diameter=27) + balls((64, 64, 64), small, diameter=7, background=0, noise=0)
    assert "too large for this diameter" in " ".join(count(image, diameter=7).summary["warnings"])
