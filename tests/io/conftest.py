import pytest


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("bigcount.io.volume.RETRY_PAUSES", (0, 0, 0))
