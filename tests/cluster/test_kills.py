"""SIGKILL at random moments of a run."""

import json
import random
import shutil
import time

import pytest
from processes import saved_blocks, until

pytestmark = pytest.mark.slow

#: What shows that a run has reached a phase, and how many seconds may pass from then until the kill.
PHASES = {
    "survey": (lambda job, _: (job.out / ".bigcount").exists(), 0.05),
    "blocks": (lambda job, blocks: saved_blocks(job.out) >= blocks, 0.05),
    "results": (lambda job, _: any(job.out.glob(".bigcount/*.partial")), 0.25),
}
KILLS = [
    *[("client", "survey"), ("client", "blocks"), ("client", "results"), ("worker", "survey"), ("worker", "blocks")]
    * 3,
    *[("local", "survey"), ("local", "blocks"), ("local", "results"), ("worker", "blocks"), ("worker", "results")],
]


def test_twenty_kills_each_end_in_the_identical_table(site, job):
    chance = random.Random(0)
    site.scheduler()
    workers = [site.worker(), site.worker()]
    for victim, phase in KILLS:
        reached, longest = PHASES[phase]
        start = job.start if victim == "local" else job.join
        blocks = chance.randrange(1, job.sample.blocks)
        run = start(slow_disk=0.05 * (phase == "results"))
        until(lambda: not run.is_alive() or reached(job, blocks))  # noqa: B023
        time.sleep(chance.uniform(0, longest))
        if victim == "worker":
            workers.pop(chance.randrange(2)).kill()
            job.is_right(run)
            workers.append(site.worker())
        else:
            run.kill()
        if (job.out / "summary.json").exists():  # a total never stands without its whole table
            count = json.loads((job.out / "summary.json").read_text())["count"]
            assert len((job.out / "nuclei.csv").read_bytes().splitlines()) == count + 1
        if (job.out / "nuclei.csv").exists():
            assert (job.out / "nuclei.csv").read_bytes() == job.sample.table

        saved = saved_blocks(job.out)
        assert job.is_right(start()) == saved
        shutil.rmtree(job.out)
    site.wait_until_clean()
