import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile

import bigcount
from bigcount import BigcountError
from bigcount.auditing.audit import draw_audit, score_audit
from bigcount.auditing.page import read_picture
from bigcount.geometry import Box
from bigcount.io.sources import open_volume

SHAPE = (24, 150, 150)
MANY = np.random.default_rng(1).uniform(0, (23, 149, 149), (1500, 3)).round(2)


def page_data(out):
    return json.loads(re.search(r'id="data">(.*?)</script>', (out / "audit.html").read_text("utf-8"))[1])


def inside(frame, voxel):
    return all(start <= at < stop for at, (start, stop) in zip(voxel, frame, strict=True))


def mark(out, false=(), missed=(), done=lambda number: True):
    """Write the marks of a faultless eye. It marks missed nuclei around the frame too."""
    data = page_data(out)
    boxes = [
        {
            "box": number,
            "start": [start for start, _ in box["frame"]],
            "done": done(number),
            "false": sorted(set(false) & set(box["ids"])),
            "missed": [voxel for voxel in missed if inside(box["view"], voxel)],
        }
        for number, box in enumerate(data["boxes"], 1)
    ]
    (path := out.parent / f"{out.name}-marks.json").write_text(json.dumps(data["identity"] | {"boxes": boxes}))
    return path


@pytest.fixture
def drawn(counted):
    draw_audit(out := counted(MANY, SHAPE), boxes=30)
    return out


@pytest.mark.parametrize("table", ["csv", "parquet"])
def test_a_small_volume_is_a_census(counted, run, table):
    out = counted(MANY[:200], SHAPE, table=table)
    assert "200 detections, which is the whole volume" in run(out)
    marks = mark(out, false=range(1, 11), missed=np.rint(MANY[200:230]).astype(int).tolist())
    result = run(out, "--marks", marks, "--json")
    assert (result["total"], result["interval"], result["census"], result["tighter"]) == (220, [220, 220], True, [])
    assert (result["precision"], result["recall"]) == pytest.approx((190 / 200, 190 / 220))
    assert json.loads((out / "audit.json").read_text()) == result
    assert "the whole volume was checked" in run(out, "--marks", marks)


def test_a_sample_grows_to_the_margin_that_it_promised_and_keeps_its_marks(counted, run):
    out = counted(MANY, SHAPE)
    errors = range(1, 1500, 20), np.random.default_rng(2).integers(0, SHAPE, (120, 3)).tolist()
    page = run(out, "--seed", 7, "--json")
    assert page["detections"] == pytest.approx(300, abs=45)
    first = score_audit(out, marks := mark(out, *errors))
    assert first.interval[0] < 1500 - 75 + 120 < first.interval[1]
    goal = first.summary["tighter"][0]
    assert f"--boxes {page['boxes'] + goal['more_boxes']}" in str(first)

    assert run(out, "--more", goal["more_boxes"], "--json")["boxes"] == page["boxes"] + goal["more_boxes"]
    assert score_audit(out, marks).interval == first.interval
    assert score_audit(out, mark(out, *errors)).summary["margin"] == pytest.approx(goal["margin"], rel=0.2)
    assert draw_audit(out, boxes=20).boxes == page["boxes"] + goal["more_boxes"]


def test_boxes_after_an_unfinished_one_are_left_out(drawn, caplog):
    assert score_audit(drawn, mark(drawn, done=lambda number: number != 25)).summary["boxes_done"] == 24
    assert "Box 25 is not done, so the 5 done after it are left out" in caplog.text
    with pytest.raises(BigcountError, match=r"Box 3 is not done.*at least boxes 1 to 20"):
        score_audit(drawn, mark(drawn, done=lambda number: number != 3))


def test_tissue_that_was_missed_whole_is_found_by_its_brightness(counted):
    island = np.random.default_rng(0).integers((0, 200, 200), (24, 270, 270), (300, 3)).tolist()
    draw_audit(out := counted(MANY[:400] / (1, 3, 3), (24, 300, 300), unseen=island))
    assert "no tissue was missed whole" in str(score_audit(out, mark(out)))
    audit = score_audit(out, mark(out, missed=island))
    assert 400 < audit.interval[0] < 700 < audit.interval[1]
    assert "no tissue was missed whole" not in str(audit)


def test_a_count_of_nothing_can_be_audited(counted):
    draw_audit(out := counted([], SHAPE))
    assert str(score_audit(out, mark(out))).splitlines()[1].split() == ["Corrected", "0"]
    audit = score_audit(out, mark(out, missed=[[1, 2, 3]]))
    assert (audit.total, audit.precision, audit.recall) == (1, None, 0)


def test_the_channel_time_and_box_of_a_real_count_are_reopened(tmp_path):
    image = np.zeros((2, 12, 2, 40, 50), np.uint8)
    image[1, 5:8, 1, 19:22, 29:32] = 200
    tifffile.imwrite(path := tmp_path / "a.tif", image, imagej=True, metadata={"axes": "TZCYX"})
    choice = {"channel": 1, "timepoints": [1], "box": [(2, 11), (10, 40), (20, 45)]}
    bigcount.count(path, out=(out := tmp_path / "out"), method="objects", threshold=9, workers=1, **choice)
    with pytest.raises(BigcountError, match="give one with diameter="):
        draw_audit(out)
    for source, diameter in (None, 3), (image[1, :, 1], None):
        draw_audit(out, source=source, diameter=diameter)
        (box,) = page_data(out)["boxes"]
        assert (box["view"], box["detections"], box["most"]) == ([[2, 11], [10, 40], [20, 45]], [[1, 6, 20, 30]], 200)


def test_an_image_that_moved_is_given_and_a_wrong_one_is_refused(drawn, run, tmp_path, caplog):
    page, image = (drawn / "audit.html").read_text("utf-8"), tifffile.imread(tmp_path / "image.tif")
    moved = (tmp_path / "image.tif").rename(tmp_path / "moved.tif")
    with pytest.raises(BigcountError, match=r"no longer at .*source="):
        draw_audit(drawn)
    run(drawn, "--input", moved)
    assert (drawn / "audit.html").read_text("utf-8") == page.replace("image.tif", "moved.tif")
    for wrong in image[1:], image.astype(np.uint8):
        with pytest.raises(BigcountError, match="but the count was of 24 × 150 × 150 voxels of uint16"):
            draw_audit(drawn, source=wrong)
    assert "bright spots" not in caplog.text
    draw_audit(drawn, source=image[:, ::-1])
    assert "do not lie on bright spots" in caplog.text


def test_a_counted_array_must_be_given_again(counted):
    with pytest.raises(BigcountError, match="does not say where its image is"):
        draw_audit(counted(MANY[:5], SHAPE, input="The array", input_path=None))


def test_pictures_average_cells_and_survive_missing_voxels(monkeypatch):
    monkeypatch.setattr("bigcount.auditing.page._PIECE_VOXELS", 1)
    voxels = np.arange(5.0)[:, None, None] + np.zeros((5, 2, 3))
    voxels[0, 0, 0] = np.nan
    assert read_picture(open_volume(voxels), Box.of((5, 2, 3)), (2, 2, 2)).tolist() == [[[z, z]] for z in (0.5, 2.5, 4)]


def test_marks_of_another_count_or_sample_are_refused(drawn, counted):
    marks = mark(drawn)
    other = counted(MANY[1:], SHAPE, out="other")
    with pytest.raises(BigcountError, match="No sample has been drawn"):
        score_audit(other, marks)
    draw_audit(other, boxes=20)
    with pytest.raises(BigcountError, match="marks on another count"):
        score_audit(other, marks)
    draw_audit(drawn, seed=1, boxes=20)
    with pytest.raises(BigcountError, match=r"another sample.*seed=0"):
        score_audit(drawn, marks)
    draw_audit(drawn, seed=0, boxes=20)
    with pytest.raises(BigcountError, match="extend it with boxes=30"):
        score_audit(drawn, marks)
    draw_audit(drawn, boxes=30)
    assert score_audit(drawn, marks).total == 1500
    counted(MANY * 0.99, SHAPE)
    with pytest.raises(BigcountError, match="has changed since its sample was drawn"):
        score_audit(drawn, marks)


def test_damaged_marks_are_refused_and_re_encoded_ones_are_read(drawn):
    text = (marks := mark(drawn)).read_text()
    damages = [
        *((broken, "damaged") for broken in ("", text[:-20], "[]", "null", "z,y,x\n1,2,3", "[" * 10**5)),
        ((drawn / "summary.json").read_text(), "no file of marks"),
        (text.replace('"box": 2,', '"box": 1,'), "damaged"),
        (text.replace("true", '"no"'), "damaged"),
        (text.replace('"missed": []', '"missed": [[1, 2]]'), "damaged"),
        (text.replace('"false": []', '"false": [99999]'), "do not fit that box"),
        (text.replace('"format_version": 1', '"format_version": 2'), "newer bigcount"),
    ]
    for content, cause in damages:
        marks.write_text(content)
        with pytest.raises(BigcountError, match=cause):
            score_audit(drawn, marks)
    with pytest.raises(BigcountError, match="does not exist"):
        score_audit(drawn, drawn / "nothing.json")
    assert not (drawn / "audit.json").exists()
    for encoding in "utf-8-sig", "utf-16":
        marks.write_text(json.dumps(json.loads(text), indent=1), encoding, newline="\r\n")
        assert score_audit(drawn, marks).total == 1500


def test_a_sorted_table_is_refused(drawn):
    header, *rows = (drawn / "nuclei.csv").read_text().splitlines()
    (drawn / "nuclei.csv").write_text("\n".join([header, *rows[::-1]]))
    with pytest.raises(BigcountError, match="was sorted or edited"):
        draw_audit(drawn)


def test_files_of_the_user_are_never_replaced(drawn):
    text = (marks := mark(drawn).rename(drawn / "audit.json")).read_text()
    (drawn / "audit.html").write_text("mine")
    for step in lambda: score_audit(drawn, marks), lambda: draw_audit(drawn):
        with pytest.raises(BigcountError, match="not written by bigcount"):
            step()
    assert (marks.read_text(), (drawn / "audit.html").read_text()) == (text, "mine")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"boxes": 5}, "too few"), ({"more": 0}, "1 or more"), ({"boxes": 30, "more": 1}, "only one")],
)
def test_sizes_that_make_no_sense_are_refused(tmp_path, options, cause):
    with pytest.raises(BigcountError, match=cause):
        draw_audit(tmp_path, **options)


def test_an_audit_does_not_load_torch():
    code = "import sys, bigcount.auditing.audit; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
