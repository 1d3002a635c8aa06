import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from phantoms import balls

import bigcount
from bigcount import BigcountError

SHAPE = (16, 32, 64)
CENTRES = [(8, 10, 8), (7, 20, 24), (9, 12, 40), (8, 22, 55)]
IMAGE = balls(SHAPE, CENTRES, diameter=6)
ATLAS = np.broadcast_to(np.array([3, 3, 7, 7, 8, 9, 2**31 + 5, 0], np.uint32), (2, 4, 8))
NAMES = {3: '=SUM(A1); -2,"x"', 7: "", 8: "NA", 9: "12", 2**31 + 5: "@größer"}
OPTIONS = {"method": "objects", "threshold": 700, "diameter": 6}
PROGRAMS = ("napari", "fiji", "brainglobe")


@pytest.fixture
def image(tmp_path):
    tifffile.imwrite(tmp_path / "image.tif", IMAGE)
    return tmp_path / "image.tif"


def assert_same(loaded, result):
    assert (loaded.summary, loaded.warnings, repr(loaded)) == (result.summary, result.warnings, repr(result))
    pd.testing.assert_frame_equal(loaded.nuclei, result.nuclei, check_exact=True)
    np.testing.assert_array_equal(loaded.points, result.points, strict=True)
    assert loaded.points.shape == (result.count, 3)


def mark_all_right(page, path):
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.path.read_text("utf-8"))[1])
    boxes = [
        {"box": number, "start": [start for start, _ in box["frame"]], "done": True, "false": [], "missed": []}
        for number, box in enumerate(data["boxes"], 1)
    ]
    path.write_text(json.dumps(data["identity"] | {"boxes": boxes}))
    return path


@pytest.mark.parametrize("table", ["csv", "parquet"])
@pytest.mark.parametrize(("threshold", "spacing", "found"), [(700, 0.3, 4), (5000, None, 0)], ids=["full", "empty"])
def test_load_gives_what_count_returned(count, tmp_path, table, threshold, spacing, found):
    unusable = np.full(SHAPE, np.nan, np.float32)
    options = {"channel": 0, "axes": "czyx", "labels": True, "regions": ATLAS, "region_names": NAMES, "table": table}
    result = count(
        np.stack([IMAGE, unusable]), method="objects", threshold=threshold, spacing=spacing, out=tmp_path, **options
    )
    loaded = bigcount.load(tmp_path)
    assert (loaded.count, loaded.path) == (found, result.path)
    assert found or "threshold=" in loaded.warnings[-1]
    assert found or "--threshold" in loaded.summary["warnings"][-1]
    assert_same(loaded, result)
    assert loaded.nuclei.mean_intensity_1.isna().all()
    pd.testing.assert_frame_equal(loaded.regions, result.regions, check_exact=True)
    assert loaded.regions.name.tolist() == [*NAMES.values(), "unassigned"]
    np.testing.assert_array_equal(loaded.labels.compute(), result.labels.compute(), strict=True)


def test_a_plain_count_of_a_box_loads_with_its_image(count, image, tmp_path):
    result = count(image, diameter=6, box=[(0, 16), (0, 32), (16, 64)], out=tmp_path / "out")
    loaded = bigcount.load(str(tmp_path / "out"))
    assert_same(loaded, result)
    assert (loaded.count, loaded.labels, loaded.regions, loaded.image.shape) == (3, None, None, SHAPE)
    assert bigcount.load(result) is result


def test_exports_and_scores_of_a_result_are_those_of_its_folder(count, image, tmp_path):
    options = OPTIONS | {"spacing": 1, "labels": True, "regions": ATLAS}
    out = tmp_path / "out"
    sources = [out, count(image, out=out, **options), bigcount.load(out), count(image, **options)]
    for to, suffix in zip(PROGRAMS, ("csv", "xml", "xml"), strict=True):
        paths = [bigcount.export(each, to, tmp_path / f"{to}{n}.{suffix}") for n, each in enumerate(sources)]
        assert {path.read_bytes() for path in paths} == {bigcount.export(sources[1], to).read_bytes()}
    for rule in "centre", "overlap", "mutual":
        expected, fresh, loaded, unsaved = (bigcount.evaluate(each, IMAGE > 600, rule=rule) for each in sources)
        assert expected == fresh == loaded
        assert (unsaved.overall, unsaved.overall.matched) == (expected.overall, 4)


def test_the_audit_of_a_result_is_that_of_its_folder(count, image, tmp_path):
    out, written = tmp_path / "out", set()
    for source in out, count(image, out=out, **OPTIONS), bigcount.load(out):
        page = bigcount.draw_audit(source)
        assert bigcount.score_audit(source, mark_all_right(page, tmp_path / "marks.json")).total == 4
        written.add((page.path.read_bytes(), (out / "audit.json").read_bytes()))
        page.path.unlink()
        (out / "audit.json").unlink()
    assert len(written) == 1


def test_a_result_without_a_folder_is_refused_where_one_is_written_to(count, tmp_path):
    result = count(IMAGE, **OPTIONS)
    for step, *arguments in [(bigcount.export, "napari"), (bigcount.draw_audit,), (bigcount.score_audit, tmp_path)]:
        with pytest.raises(BigcountError, match=r"in no folder.*out="):
            step(result, *arguments)
    (tmp_path / "mine.csv").touch()
    with pytest.raises(BigcountError, match="already exists"):
        bigcount.export(result, "napari", tmp_path / "mine.csv")


def test_a_result_never_shows_or_adds_to_a_later_count(count, image, tmp_path):
    options = OPTIONS | {"labels": True, "regions": ATLAS, "out": tmp_path / "out"}
    fresh, loaded = count(image, **options), bigcount.load(tmp_path / "out")
    count(image, block=16, **options)
    assert bigcount.export(loaded, "napari") == bigcount.export(fresh, "napari")
    assert count(image, **options | {"threshold": 900}).count == fresh.count

    of_both = [
        lambda result: result.labels,
        lambda result: bigcount.export(result, "fiji"),
        lambda result: bigcount.evaluate(result, IMAGE > 600, rule="mutual"),
        bigcount.draw_audit,
        lambda result: bigcount.score_audit(result, tmp_path),
    ]
    of_tables = [
        lambda result: result.nuclei,
        lambda result: result.regions,
        lambda result: bigcount.export(result, "napari", tmp_path / "points.csv"),
        lambda result: bigcount.evaluate(result, CENTRES),
    ]
    for result, steps in (fresh, of_both), (loaded, of_both + of_tables):
        for step in steps:
            with pytest.raises(BigcountError, match="now holds another count"):
                step(result)
    assert all(step(fresh) is not None for step in of_tables)  # which it holds in memory


def test_another_table_under_the_same_summary_is_noticed(count, tmp_path):
    first, second = (count(image, out=tmp_path, **OPTIONS) for image in (IMAGE, IMAGE[:, ::-1]))
    assert first.summary == second.summary
    with pytest.raises(BigcountError, match="now holds another count"):
        bigcount.export(first, "napari")


def test_a_result_outlasts_a_change_of_directory_but_not_its_folder(count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = count(IMAGE, out="out", labels=True, **OPTIONS), bigcount.load("out")
    monkeypatch.chdir("out")
    for result in results:
        assert len(result.nuclei) == result.labels.max().compute() == 4
        assert bigcount.export(result, "napari").parent == tmp_path / "out"
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("out")
    with pytest.raises(BigcountError, match=r"has no summary\.json"):
        results[0].labels.compute()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("other", "", "the OUT of a finished count"),
        ("counts.csv", "", "one of its folders"),
        ("summary.json", '{"format_version": 1', "not a summary"),
        ("summary.json", "[]", "not a summary"),
        ("summary.json", '{"format_version": 1, "table": "nuclei.csv"}', "not a summary"),
        ("summary.json", '{"format_version": 2}', "newer bigcount"),
    ],
)
def test_what_is_no_count_is_not_loaded(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(BigcountError, match=cause):
        bigcount.load(tmp_path)


def test_the_image_of_a_result_has_the_spacing_that_was_counted_with(count, tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", balls((16, 32, 32), [(8, 16, 16)]))
    assert count(tmp_path / "in.tif", diameter=20, spacing=2).image.spacing_um == (2, 2, 2)


def test_regions_that_were_opened_with_a_box_are_refused(count):
    image, box = balls((16, 32, 32), [(8, 16, 16)]), [(0, 16), (0, 16), (0, 16)]
    with pytest.raises(BigcountError, match="opened with a box"):
        count(image, diameter=10, box=box, regions=bigcount.open_volume(np.ones(image.shape, "u1"), box=box))
