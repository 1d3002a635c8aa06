import base64

import imagecodecs
import numpy as np
from sectioning import save, tissue


def test_the_page_shows_side_views_flags_and_figures(place, page, tmp_path):
    folder = save(tmp_path / "in", {f"<b>{number}.png": tissue() for number in (1, 2, 4)})
    done = place(folder, motion={"shift": (0, 5)}, spacing=(10, 1, 1))
    page.goto((done.path / "report.html").as_uri())
    assert "Missing at z 2" in page.inner_text("#cautions")
    assert page.locator("#sections tbody tr").first.inner_text().split() == ["0", "<b>1.png", "0.500", "0.750"]
    assert page.locator(".chart circle").count() == 6

    urls = page.eval_on_selector_all("#views img", "all => all.filter(i => i.naturalWidth).map(i => i.src)")
    before, after, _, _ = (imagecodecs.png_decode(base64.b64decode(url.partition(",")[2])) for url in urls)
    assert before.shape == (4, 80, 3)
    assert np.ptp(before[0]) > 200
    assert np.ptp(before[2]) == 0
    np.testing.assert_array_equal(after[:, :-5], before[[0, 1, 1, 3], 5:])
