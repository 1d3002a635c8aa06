"""Signals, full disks and rivals, on the side of the command itself."""

import json
import os
import shutil
import signal

import pytest
from processes import saved_blocks, until

pytestmark = pytest.mark.slow

ENDINGS = {signal.SIGINT: "Interrupted before the result", signal.SIGTERM: "Terminated before the result"}


def stop(site, run, number):
    """Signal the whole group, as a terminal and SLURM do. Blocks that run in its own threads must be able to end."""
    os.killpg(run.pid, number)
    site.gate.allow(len(site.gate.pids) + 2)


@pytest.mark.parametrize("number", ENDINGS, ids=lambda number: number.name)
def test_a_signal_ends_a_local_run(site, job, number):
    run = job.hold(job.start, "--workers", 1)
    stop(site, run, number)
    job.is_refused(run, ENDINGS[number], 128 + number)
    assert job.is_right(job.start()) >= 3


@pytest.mark.parametrize(
    "place",
    ["distributed.Worker.start_unsafe", "tqdm.tqdm._get_free_pos", "tqdm.tqdm.__del__", "distributed.Worker.close"],
)
def test_ctrl_c_at_an_awkward_moment(job, place):
    is_sent_again = "__del__" in place  # a moment later
    run = job.start(signals_in=place, terminal="tqdm" in place, slow_disk=is_sent_again)
    run.fails(ENDINGS[signal.SIGINT], 128 + signal.SIGINT)


def test_a_signal_ends_a_run_on_a_cluster_without_waiting_for_its_blocks(site, job):
    site.scheduler()
    site.worker()
    for number, message in ENDINGS.items():
        run = job.hold(job.join)
        run.send(number)
        job.is_refused(run, message, 128 + number)
        site.gate.allow()
        site.wait_until_clean()
        assert job.is_right(job.join()) == 3
        shutil.rmtree(job.out)


@pytest.mark.parametrize(("number", "is_local"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_a_signal_ends_a_batch(site, job, tmp_path, number, is_local):
    copies = [shutil.copytree(job.sample.path, tmp_path / f"{name}.zarr") for name in "bc"]
    if not is_local:
        site.scheduler()
        site.worker()
    arguments = (*copies, *(("--workers", 1) if is_local else ("--scheduler", site.address)))
    run = job.hold(job.start, *arguments)
    stop(site, run, number)
    run.fails(ENDINGS[number], 128 + number)
    assert not [*job.out.glob("*.csv"), *job.out.glob("*/summary.json")]
    site.gate.allow()
    if not is_local:
        site.wait_until_clean()

    saved = saved_blocks(job.out)
    job.start(*arguments).succeeds()
    assert [path.read_bytes() for path in job.out.glob("*/nuclei.csv")] == [job.sample.table] * 3
    assert sum(json.loads(path.read_text())["blocks_reused"] for path in job.out.glob("*/summary.json")) == saved >= 3


def test_a_full_disk_while_blocks_are_saved_and_while_the_table_is_written(job):
    job.is_refused(job.start(largest_file=job.sample.saved_bytes // 2), "Cannot write to .*File too large")
    saved = saved_blocks(job.out)
    assert 0 < saved < job.sample.blocks
    assert job.is_right(job.start()) == saved

    for name in ("summary.json", "nuclei.csv"):
        (job.out / name).unlink()
    job.is_refused(job.start(largest_file=len(job.sample.table) - 1), "Cannot write to .*File too large")
    assert not list(job.out.glob("**/*.partial"))
    assert job.is_right(job.start()) == job.sample.blocks


def test_a_passing_read_error_is_outlasted_and_a_longer_one_loses_no_saved_block(site, job):
    site.scheduler()
    worker = site.worker(fails_reads=range(12, 1000), impatient=True)  # calibration takes 8, and each block one
    job.is_refused(job.join(), "Cannot read .*Input/output error")
    site.wait_until_clean()
    worker.kill()
    saved = saved_blocks(job.out)
    assert job.is_right(job.start(fails_reads=(0, 1, 4))) == saved > 0


def test_of_two_runs_on_one_folder_one_is_refused(site, job):
    site.gate.allow(3)
    runs = [job.start(), job.start()]
    until(lambda: not all(run.is_alive() for run in runs))
    refused, other = sorted(runs, key=lambda run: run.is_alive())
    job.is_refused(refused, "Another run is writing")
    assert job.is_right(other) == 0
