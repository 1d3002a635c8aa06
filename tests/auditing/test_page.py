import json

import pytest
from browser import chromium, page  # noqa: F401

from bigcount.auditing.audit import draw_audit

# ruff: noqa: F811

# Two boxes side by side, which meet at x = 90.
SHAPE, FOUND, UNSEEN = (6, 60, 180), [(2, 10, 20), (3, 40, 70), (3, 30, 93), (4, 20, 150)], (1, 47, 33)


@pytest.fixture
def out(counted, page):
    out = counted(FOUND, SHAPE, unseen=[UNSEEN])
    page.goto(draw_audit(out).path.as_uri())
    on_box(page, 1)
    assert page.evaluate("DATA.boxes.map((box) => box.frame[2])") == [[0, 90], [90, 180]]
    return out


def on_box(page, number):
    page.wait_for_selector(f"body[data-box='{number}']")


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def at_voxel(page, y, x):
    """The place on the screen of a voxel in the first box, whose picture has 8 voxels of context."""
    bounds = page.locator("#xy").bounding_box()
    return bounds["x"] + (x + 0.5) / 98 * bounds["width"], bounds["y"] + (y + 0.5) / 60 * bounds["height"]


def grey(page, y, x):
    script = "([y, x]) => xy.getContext('2d').getImageData(x * xy.width, y * xy.height, 1, 1).data[0]"
    return page.evaluate(script, [(y + 0.5) / 60, (x + 0.5) / 98])


def save(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return json.loads(path.read_text())["boxes"]


def test_clicks_land_on_their_voxels_and_the_saved_marks_give_the_total(out, page, run, tmp_path):
    plane, side = (page.locator(name).bounding_box() for name in ("#xy", "#xz"))
    assert (plane["width"] / plane["height"], side["width"] / side["height"]) == pytest.approx((98 / 60, 49 / 12), 0.01)
    assert grey(page, 47, 33) < 60
    press(page, "ArrowDown")
    assert grey(page, 47, 33) > 200
    page.mouse.click(*at_voxel(page, 47, 33))
    page.mouse.click(*at_voxel(page, 5, 89))
    page.mouse.click(*at_voxel(page, 55, 90))
    assert "outside the frame" in page.inner_text("#hint")
    page.mouse.wheel(0, 100)
    page.wait_for_selector("#plane:has-text('z 2')")
    page.mouse.click(*at_voxel(page, 11, 20))
    press(page, "ArrowDown")
    page.mouse.click(*at_voxel(page, 30, 93))
    assert "another box" in page.inner_text("#hint")
    assert page.inner_text("#tally") == "2 detected · 1 false · 2 missed"

    press(page, "Enter")
    assert "not seen 2 planes" in page.inner_text("#hint")
    press(page, "ArrowDown ArrowDown Enter")
    on_box(page, 2)
    press(page, "Enter Enter")
    assert page.inner_text("#command").endswith("--marks audit-marks.json")
    assert page.inner_text("#progress") == "All boxes are done"
    first, _ = save(page, marks := tmp_path / "marks.json")
    assert (first["false"], first["missed"]) == ([1], [[1, 47, 33], [1, 5, 89], [1, 55, 90]])
    assert run(out, "--marks", marks, "--json")["interval"] == [5, 5]


def test_keys_mark_undo_takes_back_and_a_reload_keeps(out, page, tmp_path):
    press(page, "n Space n Space Space d s s m Enter Enter")
    on_box(page, 2)
    press(page, "Control+z")
    on_box(page, 1)
    press(page, "w w w w w w m u")
    page.reload()
    on_box(page, 1)
    expected = {"box": 1, "start": [0, 0, 0], "done": False, "false": [1], "missed": [[3, 42, 71]]}
    assert save(page, tmp_path / "marks.json") == [expected]

    before = grey(page, 30, 50)
    press(page, "+ + + + + + + +")
    assert grey(page, 30, 50) > before

    page.goto(draw_audit(out, seed=1).path.as_uri())
    on_box(page, 1)
    assert save(page, tmp_path / "marks.json") == []


def test_loading_refuses_other_files_and_replaces_marks_only_when_asked(out, page, tmp_path):
    def load(name, text, notice):
        page.set_input_files("#file", {"name": name, "mimeType": "application/json", "buffer": text.encode()})
        page.wait_for_selector(f"#notice:has-text('{notice}')")
        on_box(page, 1)
        return page.inner_text("#tally")

    press(page, "m")
    save(page, marks := tmp_path / "marks.json")
    press(page, "u")
    text = marks.read_text()
    assert load("<i>.json", text[:-9], "<i>.json is damaged").endswith("0 missed")
    assert load("a", json.dumps(json.loads(text) | {"run": "0"}), "another count").endswith("0 missed")
    assert load("b", text, "1 of the boxes from b").endswith("1 missed")
    press(page, "d m")
    assert load("c", text, "0 of the boxes from c").endswith("2 missed")
    page.once("dialog", lambda dialog: dialog.accept())
    load("d", text, "1 of the boxes from d")
    page.wait_for_selector("#tally:has-text('1 missed')")
    press(page, "u")
    page.wait_for_selector("#tally:has-text('2 missed')")


def test_names_stay_text(counted, page):
    name = "<img src=x onerror=alert(1)>{{7*7}}<!--'\".tif"
    page.goto(draw_audit(counted(FOUND, SHAPE, name=name, out="<script>a b")).path.as_uri())
    on_box(page, 1)
    assert page.inner_text("#name").endswith(name)
    assert page.text_content("#command").endswith("<script>a b' --marks audit-marks.json")
    assert page.locator("img").count() == 0
