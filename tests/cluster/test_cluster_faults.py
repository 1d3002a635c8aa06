"""Schedulers and workers that are absent, wrong or dying."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import dask.array
import pytest
import zarr
from processes import PATIENCE, saved_blocks, until

import bigcount

pytestmark = pytest.mark.slow


def test_no_workers_at_the_start_or_later(site, job):
    site.scheduler()
    job.is_refused(job.join("--wait", 2), "has had no workers")
    worker = site.worker()
    run = job.hold(job.join, "--wait", 2)
    worker.kill()
    job.is_refused(run, "has had no workers")
    site.wait_until_clean()
    site.worker()
    assert job.is_right(job.join()) == 3


def test_no_scheduler(site, job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        job.is_refused(job.start("--scheduler", address, "--wait", 0), f"Cannot connect to a scheduler at {address}")
        job.is_refused(job.start("--scheduler", f"tpc://{address}", "--wait", 0), "Cannot connect to a scheduler")
        unused.listen()  # and says nothing, like a dashboard
        job.is_refused(job.start("--scheduler", address, "--wait", 0), "Cannot connect to a scheduler")


def test_another_dask_is_named_in_one_line(site, job):
    site.scheduler(outdated="dask")
    site.worker()
    run = job.join()
    assert run.wait() == 0
    assert run.messages == ["The cluster has other versions of dask; if the run fails, install the same everywhere."]


@pytest.mark.parametrize("content", [None, b"\xff\x00", b"[]", b'{"address": null}'])
def test_a_missing_or_garbage_scheduler_file(site, job, content):
    if content:
        site.file.write_bytes(content)
    run = job.start("--scheduler", site.file, "--wait", 0)
    job.is_refused(run, "is not a scheduler file" if content else "is missing")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_scheduler_that_dies_stops_or_hangs(site, job, number):
    scheduler = site.scheduler()
    site.worker()
    hangs = number == signal.SIGSTOP
    run = job.hold(job.join, "--wait", 3 if hangs else 3600, impatient=hangs)  # only silence is waited for
    scheduler.send(number)
    job.is_refused(run, "connection to the scheduler was lost")
    assert job.is_right(job.start()) == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hidden", "A worker cannot see .*a.zarr"),
        ("lacks", "A worker cannot import bigcount"),
        ("outdated", "has bigcount 0.0.1 .* install the same version"),
    ],
)
def test_a_worker_that_is_unfit_late_or_at_the_start(site, job, fault, message):
    site.scheduler()
    good = site.worker()
    run = job.hold(job.join)
    value = {"hidden": job.sample.path, "lacks": ["bigcount"], "outdated": "bigcount"}[fault]
    bad = site.worker(impatient=True, gate=None, **{fault: value})
    job.is_refused(run, message)
    good.kill()
    job.is_refused(job.join(), message)
    site.wait_until_clean()
    bad.kill()
    assert job.is_right(job.start()) == 3


def test_a_killed_worker_leaves_its_blocks_to_the_others(site, job):
    site.scheduler()
    first = site.worker()
    run = job.hold(job.join)
    site.worker()
    first.kill()
    assert job.is_right(run) == 0
    assert len(site.gate.pids) == job.sample.blocks + 1
    site.wait_until_clean()


def nanny(site, **faults):
    return site.worker("--nanny", environment={"DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD": "fork"}, **faults)


def test_a_nanny_brings_back_the_only_worker(site, job):
    site.scheduler()
    nanny(site)
    run = job.hold(job.join)
    os.kill(site.gate.pids[-1], signal.SIGKILL)
    assert job.is_right(run) == 0
    assert len(site.gate.pids) == job.sample.blocks + 1
    site.wait_until_clean()


def test_a_block_that_always_kills_its_worker(site, job):
    site.environment["DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES"] = "1"
    site.scheduler()
    nanny(site, dies_on=job.sample.blocks - 1)
    job.is_refused(job.join(), "Workers keep dying on one block")
    site.wait_until_clean()
    saved = saved_blocks(job.out)
    assert job.is_right(job.start()) == saved >= job.sample.blocks - 2


@pytest.mark.parametrize("kind", ["numpy", "dask", "persisted"])
def test_an_array_outlasts_the_worker_that_held_its_parts(site, job, kind):
    site.scheduler()
    first = site.worker()
    site.gate.allow(3)
    with ThreadPoolExecutor() as pool, site.client() as client:
        array = zarr.open_array(job.sample.path)[:] if kind == "numpy" else dask.array.from_zarr(job.sample.path)
        array = client.persist(array) if kind == "persisted" else array
        run = pool.submit(bigcount.count, array, diameter=10, block=1, client=client, out=job.out, wait=PATIENCE)
        until(lambda: run.done() or len(site.gate.pids) > 3)
        first.kill()
        site.gate.allow()
        site.worker()
        run.result(PATIENCE)
        del array
        site.wait_until_clean()  # while the client is still connected
    assert (job.out / "nuclei.csv").read_bytes() == job.sample.table
