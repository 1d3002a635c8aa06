import importlib
from statistics import fmean

import pytest


@pytest.mark.parametrize(
    ("options", "least"), [({}, 0.95), ({"estimate": True}, 0.95), ({"method": "watershed"}, 0.9)], ids=str
)
def test_mean_f1_on_third_party_volumes(data, root, count, monkeypatch, options, least):
    monkeypatch.syspath_prepend(root / "benchmarks")
    accuracy = importlib.import_module("accuracy")
    bench = accuracy.Bench(count, None, None)
    assert fmean(bench.run(trials, **options).overall.f1 for trials in accuracy.sources().values()) >= least
