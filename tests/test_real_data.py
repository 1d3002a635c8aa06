from statistics import fmean

import pytest

from benchmarks.accuracy.tables import Bench, sources

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "least"), [({}, 0.95), ({"estimate": True}, 0.95), ({"method": "watershed"}, 0.9)], ids=str
)
def test_mean_f1_on_third_party_volumes(data, count, options, least):
    bench = Bench(count, None, None)
    assert fmean(bench.run(trials, **options).overall.f1 for trials in sources().values()) >= least
