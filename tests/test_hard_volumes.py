"""Volumes that tempt a counter to be wrong, from the yardstick that lies in ../tools beside the third-party data."""

import functools
import runpy

import pytest

import bigcount

pytestmark = pytest.mark.slow

#: The weak spots of docs/model.md, with the error that each must not exceed.
KNOWN_MISSES = {"a slab 1 nuclei thick": 0.12}


@pytest.mark.parametrize("kind", ["sparse", "empty", "shapes", "faces", "diameter", "light", "batch"])
def test_hard_volumes_count_right(data, count, monkeypatch, kind):
    for name in ("count", "count_all"):
        monkeypatch.setattr(bigcount, name, functools.partial(getattr(bigcount, name), **count.keywords))
    rows = getattr(runpy.run_path(str(data.parent / "tools/hard_volumes.py"))["Trials"](), kind)()
    wrong = {
        name: (found, right)
        for name, found, right, allowed in rows
        if abs(found - right) > KNOWN_MISSES.get(name, allowed) * right
    }
    assert not wrong
