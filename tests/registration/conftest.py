import pytest
from browser import chromium, page  # noqa: F401
from sectioning import bent

import bigcount
from bigcount.blockwise.cluster import local_client
from bigcount.registration import register
from bigcount.registration.transforms import Alignment, Placement


@pytest.fixture(scope="module")
def client():
    with local_client("cpu", 2) as client:
        yield client


@pytest.fixture
def place(client, monkeypatch, tmp_path):
    """``bigcount.register`` with the given transforms in place of an estimate, so that the right volume is known."""

    def place(sections, out=None, *, flags=(), pixel=1.0, motion=None, **options):
        def estimate(_tasks, stack, _options):
            shape = next(filter(None, stack.sections)).shape
            placements = [
                Placement(bent(shape, z, **motion or {}), dict(flags).get(z), 0.5, 0.75)
                if section
                else Placement(None, "missing")
                for z, section in enumerate(stack.sections)
            ]
            return Alignment(shape, placements, pixel)

        monkeypatch.setattr(register, "estimate", estimate)
        return bigcount.register(
            sections, out or tmp_path / "out", **(options if "workers" in options else options | {"client": client})
        )

    return place
