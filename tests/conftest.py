import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import bigcount
from bigcount.backend import choose_device
from bigcount.blockwise.cluster import local_client

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Leave out the GPU twins where there is no GPU."""
    if choose_device("auto") != "cuda":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that uses this is a contract that both backends must keep."""
    return request.param


@pytest.fixture(scope="module")
def count(device):
    """``bigcount.count`` on one real cluster, shared by a module's tests."""
    with local_client(device, None) as client:
        yield functools.partial(bigcount.count, client=client, device=device)


@pytest.fixture(scope="session")
def data():
    if "BIGCOUNT_DATA" not in os.environ:
        pytest.skip("BIGCOUNT_DATA does not name the folder of third-party data")
    return Path(os.environ["BIGCOUNT_DATA"])


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]
