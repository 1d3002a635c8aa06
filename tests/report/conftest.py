import json

import pytest
from browser import chromium, page  # noqa: F401

from bigcount.blockwise.cluster import local_client
from bigcount.blockwise.run import Runner
from bigcount.counting import old_methods as methods
from bigcount.counting.count import count_volume
from bigcount.counting.options import Options
from bigcount.counting.sensitivity import sensitivity
from bigcount.counting.workforce import Workforce
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volumes
from bigcount.report.thumbnails import gather_pictures


@pytest.fixture
def show(page, tmp_path):  # noqa: F811
    """Open a page's text in the browser, from a file."""

    def show(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    return show


@pytest.fixture(scope="module")
def force(device):
    with local_client(device, 2) as client:
        yield Workforce.meet(Runner(client), device)


@pytest.fixture(scope="module")
def study(force):
    """Count an array, and return the arguments of ``render_report`` as they come back from JSON."""

    def study(array, box=None, **keywords):
        (volume,), options = open_volumes(array, Selection(box=box)), Options(**keywords)
        result = count_volume(force, volume, options, None)
        summary, parts = result.summary, lambda: result._table.parts(16)
        diameter = summary["diameter_voxels"] and tuple(summary["diameter_voxels"])
        measures = methods.measure(force.runner, volume, options, diameter)
        found = (
            gather_pictures(force.runner, volume, parts, summary),
            sensitivity(force, volume, options, diameter, measures, parts),
        )
        return json.loads(json.dumps([summary, *found], allow_nan=False))

    return study
