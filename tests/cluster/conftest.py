import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import zarr
from phantoms import balls, scattered
from processes import Site, saved_blocks

import bigcount

SHAPE = (13, 76, 218)
OPTIONS = ("--diameter", 10, "--block", 1, "--device", "cpu")


@dataclass(frozen=True)
class Sample:
    path: Path
    table: bytes  #: from a run that met no fault
    blocks: int
    saved_bytes: int


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    centres = scattered(SHAPE, pitch=13, jitter=1)
    zarr.create_array(folder / "a.zarr", data=balls(SHAPE, centres), chunks=(13, 76, 128))
    result = bigcount.count(folder / "a.zarr", diameter=10, block=1, device="cpu", out=folder / "out")
    assert result.count == len(centres)
    assert result.summary["blocks"] >= 8
    (journal,) = folder.glob("out/.bigcount/*.blocks")
    table = (folder / "out/nuclei.csv").read_bytes()
    return Sample(folder / "a.zarr", table, result.summary["blocks"], journal.stat().st_size)


@pytest.fixture
def site(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        yield site


@dataclass
class Job:
    """Counts of the sample into one folder."""

    site: Site
    sample: Sample
    out: Path

    def start(self, *arguments, source=None, **keywords):
        return self.site.count(source or self.sample.path, "-o", self.out, *OPTIONS, *arguments, **keywords)

    def join(self, *arguments, **keywords):
        return self.start("--scheduler", self.site.address, "--wait", 100, *arguments, **keywords)

    def hold(self, start, *arguments, after=3, **keywords):
        """Start a run, and return when it has saved so many blocks and the next is in flight."""
        limit = len(self.site.gate.pids) + after
        self.site.gate.allow(limit)
        run = start(*arguments, **keywords)
        run.reaches(lambda: len(self.site.gate.pids) > limit and saved_blocks(self.out) == after)
        return run

    def is_right(self, run):
        """Check that a run ends well with the sample's table, and return how many blocks it reused."""
        self.site.gate.allow()
        run.succeeds()
        assert (self.out / "nuclei.csv").read_bytes() == self.sample.table
        return json.loads((self.out / "summary.json").read_text())["blocks_reused"]

    def is_refused(self, run, pattern, status=1):
        run.fails(pattern, status)
        assert not (self.out / "summary.json").exists()
        assert not (self.out / "nuclei.csv").exists()


@pytest.fixture
def job(site, sample, tmp_path):
    return Job(site, sample, tmp_path / "out")
