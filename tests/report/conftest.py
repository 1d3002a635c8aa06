import json

import pytest
from browser import chromium, page  # noqa: F401

from bigcount.blockwise.cluster import Cluster
from bigcount.counting.calibration.diameter import sampler_for
from bigcount.counting.count import count_volume
from bigcount.counting.options import Options
from bigcount.counting.sensitivity import sensitivity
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
def runner(device):
    with Cluster(device, 2).start() as runner:
        yield runner


@pytest.fixture(scope="module")
def study(runner):
    """Count an array, and return the arguments of ``render_report`` as they come back from JSON."""

    def study(array, box=None, **keywords):
        options = Options.load(**keywords)
        volume = options.apply(*open_volumes(array, Selection(box=box)))
        result = count_volume(runner, volume, options, None)
        summary, parts = result.summary, lambda: result._table.parts(16)
        diameter = summary["diameter_voxels"] and tuple(summary["diameter_voxels"])
        calibration = options.method.calibrate(
            runner, volume, options, diameter, lambda: sampler_for(runner, volume, options.calibrating_model)
        )
        method = options.method.stand_in(volume.shape, diameter, options)
        if calibration.has_nuclei:
            method = options.method.fit(volume.shape, calibration, options)
        found = (
            gather_pictures(runner, volume, parts, summary, method.INFO),
            sensitivity(runner, volume, method, calibration, parts),
        )
        summary, pictures, curve = json.loads(json.dumps([summary, *found], allow_nan=False))
        return summary, method.INFO, pictures, curve

    return study
