"""A count is silent unless it is asked for bars, or given a function to call."""

import logging

import numpy as np
import pytest
import tifffile
from phantoms import balls, scattered

import bigcount

IMAGE = balls((32, 32, 48), scattered((32, 32, 48)))
QUICK = {"method": "objects", "threshold": 700, "block": 16}


def test_a_callback_hears_of_every_block_also_when_it_is_reused(count, tmp_path, capsys):
    for reused in (0, 12):
        calls = []
        result = count(IMAGE, **QUICK, out=tmp_path, progress=lambda *call, calls=calls: calls.append(call))
        assert result.summary["blocks_reused"] == reused
        assert calls == [("Counting", done, 12) for done in range(13)]
    assert capsys.readouterr() == ("", "")


def test_a_callback_hears_of_the_steps_in_order_with_none_for_an_unknown_total(count):
    totals = {}
    count(IMAGE, labels=True, progress=lambda step, _, total: totals.update({step: total}))
    assert list(totals) == ["Estimating the diameter", "Sampling intensities", "Counting", "Labelling"]
    assert [total is None for total in totals.values()] == [True, True, False, False]


def test_a_callback_hears_of_every_volume_of_a_batch_also_if_it_fails(count):
    calls = []
    sources = IMAGE, np.zeros((5, 5)), IMAGE
    bigcount.count_all(*sources, **QUICK, **count.keywords, progress=lambda *call: calls.append(call))
    assert calls == [("Volumes", done, 3) for done in range(4)]


def test_an_error_in_a_callback_stops_the_count_and_a_rerun_goes_on(count, tmp_path):
    def stop(_step, done, _total):
        if done == 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        count(IMAGE, **QUICK, out=tmp_path, progress=stop)
    assert count(IMAGE, **QUICK, out=tmp_path).summary["blocks_reused"] == 5


@pytest.mark.parametrize("progress", [False, True])
def test_bars_are_drawn_only_if_asked_for(count, capsys, progress):
    count(IMAGE, **QUICK, progress=progress)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Counting: 100%" in printed.err if progress else printed.err == ""


def test_logged_warnings_name_keywords(count, tmp_path, caplog):
    caplog.set_level(logging.WARNING)  # the cluster has silenced pytest's handler
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 1}
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, imagej=True, resolution=(1, 1), metadata=metadata)
    for block in (16, 32):
        options = QUICK | {"block": block, "spacing": 2, "out": tmp_path / "out"}
        bigcount.count_all(tmp_path / "a.tif", **options, **count.keywords)
    for words in ("spacing= replaces", "since block= differs", 'method="objects" counts'):
        assert words in caplog.text
