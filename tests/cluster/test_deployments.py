"""The ways in which a healthy cluster is reached and fed."""

import pickle
import re
import shutil
from dataclasses import asdict

import pytest
import torch
import zarr
from distributed import SchedulerPlugin, Security
from processes import PATIENCE, until
from s3 import s3, s3_endpoint  # noqa: F401

import bigcount
from bigcount.blockwise.cluster import local_client
from bigcount.networks.model import SHIPPED, load_model, write_tensors

pytestmark = pytest.mark.slow

# ruff: noqa: F811


def test_a_scheduler_file_may_appear_late_and_a_worker_that_joins_late_takes_work(site, job):
    site.gate.allow(1)
    run = job.start("--scheduler", site.file, "--wait", PATIENCE)
    site.scheduler()
    first = site.worker()
    until(lambda: len(site.gate.pids) > 1)
    late = site.worker()
    until(lambda: late.pid in site.gate.pids)
    assert job.is_right(run) == 0
    assert set(site.gate.pids) == {first.pid, late.pid}
    site.wait_until_clean()


def certificates(folder):
    """Return dask's configuration for a new certificate, as environment variables."""
    folder.mkdir()
    security = Security.temporary()
    (folder / "cert").write_text(security.tls_ca_file)
    (folder / "key").write_text(security.tls_client_key)
    tls = "DASK_DISTRIBUTED__COMM__TLS__"
    roles = ("CLIENT", "SCHEDULER", "WORKER")
    files = {f"{tls}{role}__{name.upper()}": str(folder / name) for role in roles for name in ("cert", "key")}
    return {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True", f"{tls}CA_FILE": str(folder / "cert"), **files}


def test_tls_comes_from_dasks_configuration(site, job, tmp_path):
    ours = certificates(tmp_path / "ours")
    site.scheduler("--protocol", "tls", environment=ours)
    site.worker(environment=ours)
    assert site.address.startswith("tls://")
    lost = {name: value.replace("ours", "lost") for name, value in ours.items()}
    for wrong in ({}, certificates(tmp_path / "others"), lost):
        job.is_refused(job.join("--wait", 0, environment=wrong), "Cannot connect .* certificates")
    plain = site.address.replace("tls", "tcp")
    job.is_refused(job.start("--scheduler", plain, "--wait", 0), "Cannot connect .* certificates")
    job.is_right(job.join(environment=ours))


def test_the_local_cluster_needs_no_certificates_where_encryption_is_required(job, tmp_path):
    required = certificates(tmp_path / "keys")
    shutil.rmtree(tmp_path / "keys")
    job.is_right(job.start(environment=required))


def test_workers_get_the_weights_once_and_need_neither_their_file_nor_the_output_folder(site, job):
    class Sizes(SchedulerPlugin):
        name, seen = "sizes", {}

        def update_graph(self, scheduler, *, tasks, **_):
            self.seen |= {key: len(pickle.dumps(scheduler.tasks[key].run_spec)) for key in tasks}

    model, weights = load_model(), job.out / "own.safetensors"
    job.out.mkdir()
    tensors = {name: torch.tensor(array) for name, array in model.tensors.items()}
    write_tensors(weights, "model", tensors, {"settings": asdict(model.config), "recipe": {"name": "own"}})
    site.scheduler()
    workers = {site.worker(hidden=job.out).pid for _ in range(2)}
    with site.client() as client:
        client.register_plugin(Sizes())
        job.is_right(job.join("--model", weights))
        sizes = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.plugins["sizes"].seen.values()))
    *others, largest = sorted(sizes)
    assert set(site.gate.pids) == workers
    assert largest == pytest.approx(SHIPPED.stat().st_size, rel=0.05)
    assert len(others) > job.sample.blocks
    assert max(others) < 2**14


def test_an_error_that_the_caller_keeps_leaves_nothing_on_the_cluster(site, job):
    site.scheduler()
    worker = site.worker(dies_on=3)
    with site.client() as client:
        with pytest.raises(bigcount.BigcountError, match="has had no workers") as kept:
            bigcount.count(job.sample.path, diameter=10, block=1, client=client, out=job.out, wait=0)
        site.wait_until_clean()
    assert kept.traceback
    assert not worker.is_alive()


def test_an_adaptive_cluster_with_no_workers_scales_up(job):
    with local_client("cpu", 1) as client:
        client.cluster.scale(0)
        until(lambda: not client.nthreads())
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=20)
        bigcount.count(job.sample.path, diameter=10, block=1, client=client, out=job.out, wait=PATIENCE)
    assert (job.out / "nuclei.csv").read_bytes() == job.sample.table


def test_input_on_s3_is_resumed_unless_it_has_changed(site, job, s3, tmp_path):
    url = s3.upload(job.sample.path)
    site.scheduler()
    site.worker()
    run = job.hold(job.join, source=url)
    run.kill()
    site.gate.allow()
    assert job.is_right(job.join(source=url)) == 3

    changed = shutil.copytree(job.sample.path, tmp_path / "changed.zarr")
    zarr.open_array(changed)[:, :24, :24] = 200
    s3.files.put(str(changed / "c/0/0/0"), f"{url}/c/0/0/0")
    job.join(source=url).succeeds()
    bigcount.count(changed, diameter=10, block=1, device="cpu", out=tmp_path / "fresh")
    assert (job.out / "nuclei.csv").read_bytes() == (tmp_path / "fresh/nuclei.csv").read_bytes() != job.sample.table


def test_workers_with_another_s3_endpoint_cannot_see_the_input(site, job, s3):
    site.scheduler()
    other = site.start("moto.server:main", "--host", "127.0.0.1", "--port", "0")  # one process has one set of buckets
    endpoint = until(lambda: re.search(r"http://127\.0\.0\.1:\d+(?=\D)", other.stderr))[0]
    site.worker(environment={"AWS_ENDPOINT_URL": endpoint}, impatient=True)
    job.is_refused(job.join(source=s3.upload(job.sample.path)), "A worker cannot see s3://")
