import itertools

from bigcount.report.batch import render_overview

HOSTILE = "<img src=x onerror=alert(1)>&amp;"


def batch(*changes):
    usual = dict.fromkeys(("well", "scene", "timepoint", "channel", "density_per_mm3", "folder", "error"))
    usual |= {"warnings": None, "diameter_x": 8.5}
    rows = [usual | {"file": "a.tif", "count": 1, "density_per_megavoxel": 2.5} | change for change in changes]
    summary = {"method": "gan", "versions": {"bigcount": "1.0"}}
    return render_overview(rows, [None if row["count"] is None else summary for row in rows])


def test_rows_link_to_their_reports_and_failures_say_why(show, tmp_path):
    (tmp_path / "é#1").mkdir()
    (tmp_path / "é#1" / "report.html").write_text("<title>first</title>")
    failed = {"file": HOSTILE, "count": None, "error": HOSTILE}
    page = show(batch({"file": "x/a.tif", "count": 1234, "folder": "é#1", "channel": HOSTILE}, {}, failed))
    assert page.locator("#volumes td").all_inner_texts()[:5] == ["x/a.tif", HOSTILE, "1,234", "", "2.5"]
    assert page.locator("#failures td").all_inner_texts() == [HOSTILE, HOSTILE]
    assert page.locator("img, .plate, .series").count() == 0
    page.click("#volumes a")
    page.wait_for_url("**/report.html")
    assert page.title() == "first"


def test_a_plate_shows_the_mean_of_each_well_in_its_place(show):
    fields = [("B2", 10), ("B2", 30), ("B4", 100), ("AA3", 0), ("AA3", None)]
    page = show(batch(*({"well": well, "count": count} for well, count in fields)))
    cells = page.locator(".plate tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.innerText))")
    assert cells == [["", "2", "3", "4"], ["B", "20", "", "100"], ["AA", "", "0*", ""]]
    assert page.locator(".plate .dark").all_inner_texts() == ["100"]


def test_plates_go_by_their_names_without_the_folders_they_share():
    files = ("/private/x/plate.zarr", "/private/y/plate.zarr")
    html = batch(*({"file": file, "well": well} for file in files for well in ("A1", "A2")))
    assert "<h2>x/plate.zarr</h2>" in html
    assert "<h2>y/plate.zarr</h2>" in html
    assert "/private" not in html


def test_a_series_is_drawn_in_order_of_time(show):
    page = show(batch(*({"timepoint": time, "count": 10 * time} for time in (2, 0, 1))))
    x, y = zip(*page.locator("polyline").evaluate("line => [...line.points].map(at => [at.x, at.y])"), strict=True)
    assert x[1] - x[0] == x[2] - x[1] > 0
    assert y[0] > y[1] > y[2]


def test_all_may_fail(show):
    assert "Nuclei in 0 volumes" in show(batch({"count": None, "error": "No."})).inner_text("h1")


def test_ten_thousand_rows_give_a_small_page():
    volumes = enumerate(itertools.product("ABCDEFGHIJKLMNOP", range(1, 25), range(27)))
    html = batch(*({"well": f"{r}{c}", "timepoint": t, "count": i, "folder": f"a_{i}"} for i, (r, c, t) in volumes))
    assert html.count("<polyline") == 384
    assert len(html.encode()) < 3 * 10**6
