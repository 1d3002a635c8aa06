"""A count, and then the commands that take its folder."""

import numpy as np
import pytest
import tifffile
from phantoms import balls, scattered

import bigcount

pytestmark = pytest.mark.slow

SHAPE = (32, 64, 64)
CENTRES = scattered(SHAPE)


@pytest.fixture
def image(tmp_path):
    (tmp_path / "patient smith").mkdir()
    tifffile.imwrite(tmp_path / "patient smith/a.tif", balls(SHAPE, CENTRES))
    return tmp_path / "patient smith/a.tif"


def test_a_box_is_scored_against_the_nuclei_in_it(count, image):
    score = bigcount.evaluate(count(image, diameter=10, box=[(0, 32), (32, 64), (0, 64)]), CENTRES).overall
    assert (score.matched, score.missed, score.extra, score.ignored_true) == (16, 0, 0, 16)


def test_an_audit_stays_beside_its_own_table_only(count, image, tmp_path):
    count(image, diameter=10, out=tmp_path / "out")
    page = bigcount.draw_audit(tmp_path / "out").path
    count(image, diameter=10, out=tmp_path / "out")
    assert page.exists()
    count(image, diameter=10, out=tmp_path / "out", box=[(0, 16), (0, 64), (0, 64)])
    assert not page.exists()
    assert len(list(tmp_path.glob("out/earlier-audit-*/audit.html"))) == 1
    assert bigcount.draw_audit(tmp_path / "out").path == page


def test_an_image_that_changed_after_its_count_is_not_audited(count, image, tmp_path):
    count(image, diameter=10, out=tmp_path / "out")
    tifffile.imwrite(image, balls(SHAPE, CENTRES[::2]))
    with pytest.raises(bigcount.BigcountError, match="since it was counted"):
        bigcount.draw_audit(tmp_path / "out")


def test_pages_do_not_name_the_folders_above_an_image(count, image, tmp_path):
    image.with_name("b.tif").write_bytes(image.read_bytes()[:9000])
    bigcount.count_all(image.parent, diameter=10, out=tmp_path / "out", **count.keywords)
    bigcount.draw_audit(tmp_path / "out/a")
    pages = [page.read_text() for page in tmp_path.rglob("*.html")]
    assert len(pages) == 3
    assert all("a.tif" in page and "smith" not in page for page in pages)


@pytest.mark.parametrize("margin", [0, 16])
def test_the_report_gives_the_unbiased_density_only_where_tissue_fills_the_volume(count, tmp_path, margin):
    shape = (68, 68, 68)
    centres = np.argwhere(np.ones((5, 5, 5))) * 13.6 + 6.3
    count(balls(np.add(shape, 2 * margin), centres + margin), diameter=10, out=tmp_path)
    assert ("optical disector" in (tmp_path / "report.html").read_text()) == (not margin)
