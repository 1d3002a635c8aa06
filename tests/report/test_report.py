import json
from dataclasses import replace

import dask.array as da
import imagecodecs
import numpy as np
import pytest
from phantoms import balls, scattered

from bigcount.io.sources import open_volume
from bigcount.networks.model import ModelConfig
from bigcount.report.thumbnails import gather_pictures
from bigcount.report.volume import render_report

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> {{ 1 + 1 }} & 'µ'"
SHAPE = (24, 64, 96)
CENTRES = scattered((48, 64, 96), jitter=2) * (0.5, 1, 1)
OPTIONS = {"spacing": (2, 1, 1), "diameter": 9.5}


@pytest.fixture(scope="module")
def image():
    return balls(SHAPE, CENTRES, diameter=(5, 10, 10))


@pytest.fixture(scope="module")
def studied(study, image):
    return study(image, **OPTIONS)


def assert_rings_are_on_nuclei(page):
    """Judge by what the browser draws: the middle of every whole ring is bright, and most of the slice is not."""
    for figure in page.locator("#slices figure > svg").all():
        shot = imagecodecs.png_decode(figure.screenshot())[..., 2]
        centres = figure.evaluate(
            """svg => [...svg.querySelectorAll('.ring.on')].map(ring => {
                const own = ring.getBoundingClientRect(), all = svg.getBoundingClientRect();
                return [own.y + own.height / 2 - all.y, own.x + own.width / 2 - all.x];
            })"""
        )
        inside = [shot[int(y), int(x)] for y, x in centres if 0 <= y < shot.shape[0] and 0 <= x < shot.shape[1]]
        assert len(inside) >= 3
        assert min(inside) > 150 > np.median(shot)


def test_the_page_shows_the_count_and_answers_its_controls(studied, show):
    page = show(render_report(*studied))
    assert page.inner_text("#count") == str(len(CENTRES))
    assert_rings_are_on_nuclei(page)
    sizes = [picture.bounding_box() for picture in page.locator("#slices image").all()]
    assert [size["height"] / size["width"] for size in sizes] == pytest.approx([64 / 96, 48 / 96, 48 / 64], 0.01)

    picture = page.locator("#slices image").first.get_attribute("href")
    page.locator("#slices input").first.fill("0")
    assert page.locator("#slices figcaption").first.inner_text() == "xy at z = 0"
    assert page.locator("#slices image").first.get_attribute("href") != picture

    page.uncheck("#marks")
    assert page.locator(".ring:visible").count() == 0
    page.check("#marks")
    assert page.locator("#gallery .ring:visible").count() == 24

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("#copy")
    page.get_by_text("Copied").wait_for()
    methods = page.evaluate("navigator.clipboard.readText()")
    assert "24 × 64 × 96 voxels (z, y, x), each 2 × 1 × 1 µm" in methods
    assert f"above {ModelConfig().threshold}" in methods
    assert "The count was 72, or 244,000 per mm³" in methods

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_charts_hold_every_nucleus_and_the_true_brightness(studied):
    _, _, pictures, _ = studied
    assert [np.sum(cells) for cells in pictures["projections"]] == [72, 72]
    assert [sum(histogram["counts"]) for histogram in pictures["histograms"].values()] == [72, 72]
    assert pictures["brightness"]["nucleus"] == pytest.approx([1200] * len(pictures["brightness"]["z"]), 0.1)
    assert pictures["brightness"]["background"] == pytest.approx([200] * len(pictures["brightness"]["z"]), 0.1)
    scores = [found["score"] for found in pictures["gallery"]]
    assert scores == sorted(scores)


def test_names_stay_text(studied, show):
    summary = studied[0] | {"input": HOSTILE + "\udcff", "channel": HOSTILE, "scene": HOSTILE}
    region = {"id": 1, "name": HOSTILE, "count": 2, "volume_mm3": 0.5, "density_per_mm3": 4.0}
    rest = {"id": None, "name": "unassigned", "count": 0, "volume_mm3": 0.0, "density_per_mm3": None}
    page = show(render_report(summary, *studied[1:], [region] * 6000 + [rest]))
    assert page.locator("img").count() == 0
    assert all(HOSTILE in text for text in (page.title(), page.inner_text("#methods"), page.inner_text("#settings")))
    rows = page.locator("#regions tbody tr")
    assert rows.first.locator("td").all_inner_texts() == ["1", HOSTILE, "2", "0.5", "4"]
    assert (rows.count(), rows.last.locator("td").all_inner_texts()) == (5001, ["", "unassigned", "0", "0", ""])


def test_crops_of_a_box_keep_the_file_s_positions(study, image, show, monkeypatch):
    monkeypatch.setattr("bigcount.report.thumbnails._WHOLE_VOXELS", 0)
    monkeypatch.setattr("bigcount.report.thumbnails._CROP_DIAMETERS", 4)
    padded = da.from_array(np.pad(image, ((30, 0), (7, 0), (100, 0))), 32)
    page = show(render_report(*study(padded, box=((30, 54), (7, 71), (100, 196)), **OPTIONS)))
    assert page.locator(".maps .crop").count() == 6
    page.get_by_role("button", name="Crop 2").click()
    start = np.add(page.evaluate("DATA.places[1].start"), (30, 7, 100))
    assert page.inner_text("#where").startswith(f"Crop 2 is at z {start[0]}:{start[0] + 19}, y {start[1]}:")
    assert_rings_are_on_nuclei(page)


def test_a_terabyte_with_a_million_rows_reads_little_and_gives_a_small_page(runner, studied, show):
    shape, rows, read = (8192, 8192, 8192), 10**6, []

    class Noise:
        def __getitem__(self, box):
            read.append(np.prod(sides := [part.stop - part.start for part in box]))
            return np.random.default_rng(0).integers(0, 256, sides, np.uint8)

    def parts():
        rng = np.random.default_rng(0)
        for index in range(4):
            z, y, x, score = rng.random((4, rows // 4))
            columns = {"z": (index + np.sort(z)) * 40, "y": y * 200, "x": x * 200, "score": score}
            yield columns | {"id": np.arange(len(z)), "core_voxels": 99 * score, "touches_face": score < 0}

    volume = replace(open_volume(np.zeros((8, 8, 8), np.uint8)), voxels=Noise(), shape=shape, chunks=(64, 64, 64))
    summary = studied[0] | {"count": rows, "shape": list(shape), "box": [[0, side] for side in shape]}
    pictures = gather_pictures(runner, volume, parts, summary, studied[1])
    assert sum(read) < 2**25
    assert np.sum(pictures["projections"][0]) == sum(pictures["histograms"]["score"]["counts"]) == rows
    assert max(found["score"] for found in pictures["gallery"]) < 1e-3
    html = render_report(summary, studied[1], pictures, None)
    assert len(html.encode()) < 10**7
    assert "too many detections" in show(html).inner_text("#where")


def test_the_largest_slices_of_noise_fit(runner, studied):
    volume = open_volume(np.random.default_rng(0).integers(0, 2, (16, 1024, 1024), np.uint8))
    empty = dict.fromkeys(("id", "z", "y", "x", "score", "core_voxels", "touches_face"), np.empty(0))
    pictures = gather_pictures(runner, volume, lambda: [empty], studied[0] | {"count": 0}, studied[1])
    assert len(json.dumps(pictures)) < 5 * 10**6


@pytest.mark.parametrize("method", ["gan", "watershed", "objects"])
def test_nothing_found(study, show, method):
    studied = study(np.full((8, 32, 32), np.nan, np.float32), method=method, diameter=8)
    assert studied[3] is None
    page = show(render_report(*studied))
    assert page.inner_text("#count") == "0"
    assert "No nucleus of this size" in page.inner_text("#cautions")
    assert "stood out from the noise" in page.inner_text("#methods")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"method": "watershed", "diameter": (5, 10, 10)}, "watershed basin"), ({"method": "objects"}, "Objects Counter")],
)
def test_baselines_with_missing_voxels_and_no_spacing(study, image, show, options, words):
    holed = image.astype(np.float32)
    holed[0], holed[:, ::16, ::16] = np.nan, np.inf
    page = show(render_report(*study(holed, threshold=700, **options)))
    assert words in page.inner_text("#methods")
    assert "network" not in page.inner_text("#methods")
    assert "µm" not in page.inner_text("main")
    assert "NaN" not in page.inner_html("main")
    assert_rings_are_on_nuclei(page)


def test_one_object_in_a_narrow_volume(study, show):
    narrow = np.zeros((3, 40, 3), np.uint8)
    narrow[1, 5:30, 1] = 9
    page = show(render_report(*study(narrow, method="objects", threshold=5)))
    assert page.locator("#gallery figcaption").all_inner_texts() == ["25 voxels id 1\n1, 17, 1"]
