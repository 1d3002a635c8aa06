"""The ways in which size breaks other tools. Resuming and staleness are in ``test_resume``."""

import gc
import json
import subprocess
import sys
import time
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, SchedulerPlugin
from phantoms import balls, scattered

import bigcount
from bigcount.blockwise.cluster import Cluster, local_client
from bigcount.geometry import Box
from bigcount.io.sources import open_volume
from bigcount.io.volume import StoredVoxels
from bigcount.networks.model import SHIPPED

TISSUE = balls((64, 64, 64), scattered((64, 64, 64)))


class Tally(SchedulerPlugin):
    total = most = 0

    def update_graph(self, scheduler, *, tasks, **_):
        self.total += len(tasks)
        self.most = max(self.most, len(scheduler.tasks))


@pytest.fixture
def watched():
    with local_client("cpu", 2) as client:
        client.cluster.scheduler.add_plugin(tally := Tally())
        yield client, tally


@pytest.mark.slow
def test_30000_blocks_start_at_once_and_few_exist_at_a_time(watched, tmp_path):
    client, tally = watched
    zarr.create_array(tmp_path / "in", shape=(480, 512, 512), chunks=(16, 16, 16), dtype="uint16")
    options = {"method": "objects", "threshold": 1, "block": 16, "client": client, "device": "cpu"}
    assert bigcount.forecast(tmp_path / "in", **options)["blocks"] == 30_720
    (tmp_path / "in/c/0/6").mkdir(parents=True)
    (tmp_path / "in/c/0/6/0").write_text("this ends the run at block 192")
    tracemalloc.start()
    try:
        with pytest.raises(bigcount.BigcountError, match="c/0/6/0"):
            bigcount.count(tmp_path / "in", out=tmp_path / "out", **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 192 < tally.total < 3000
    assert tally.most < 30
    assert peak < 30e6


def test_a_store_without_chunks_counts_0_however_large(watched, tmp_path):
    client, tally = watched
    zarr.create_array(tmp_path, shape=(8192,) * 3, chunks=(64, 64, 64), dtype="uint16")
    summary = bigcount.count(tmp_path, diameter=9, client=client, device="cpu").summary
    assert (summary["count"], summary["blocks"], tally.total) == (0, 32_768, 1)


def test_tasks_follow_blocks_and_not_nuclei(watched):
    client, tally = watched
    shape, tasks = (168, 168, 152), []
    for centres in ([(20, 20, 20)], scattered(shape, pitch=8, jitter=0)):
        before, image = tally.total, balls(shape, centres, diameter=4, blur=0)
        result = bigcount.count(image, method="objects", threshold=700, block=96, client=client, device="cpu")
        assert (result.count, result.summary["blocks"]) == (len(centres), 8)
        tasks.append(tally.total - before)
    assert len(centres) > 7000
    assert tasks == [17, 17]  # one asks the worker about itself, and each block is sent and then run


def test_a_fast_reader_does_not_run_ahead_of_a_slow_model(tmp_path):
    def chunk(block_id):
        (tmp_path / str(block_id)).touch()
        return np.ones((2, 8, 8))

    source = da.map_blocks(chunk, chunks=((2,) * 40, (8,), (8,)), meta=np.empty((0, 0, 0)))
    pieces = ((box, [box]) for box in Box.of(source.shape).split((2, 8, 8)))
    with Cluster("cpu", 2).start() as runner:
        results = runner.map(open_volume(source), lambda box, read: time.sleep(0.02) or read(box).sum(), pieces)
        ahead = [len(list(tmp_path.iterdir())) - done for done, _ in enumerate(results)]
    assert len(ahead) == 40
    assert max(ahead) <= 4


@pytest.mark.slow
def test_memory_stays_flat_over_50_stacks(tmp_path):
    def held_after(stacks):
        for index in stacks:
            image = TISSUE[:32, :48] + np.uint16(index)
            assert bigcount.count(image, diameter=10, out=tmp_path / str(index), device="cpu").count == 24
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(gc.get_objects())

    held_after(range(42))
    tracemalloc.start()
    try:
        early, late = held_after(range(42, 45)), held_after(range(45, 50))
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < TISSUE[:32, :48].nbytes
    assert late[1] - early[1] < 500


@pytest.mark.parametrize("fault", ["weights", "output"])
def test_truncated_weights_and_an_unwritable_output_fail_before_any_task(watched, tmp_path, fault):
    client, tally = watched
    (tmp_path / "file").write_bytes(SHIPPED.read_bytes()[:-1])
    wrong = {"weights": {"model": tmp_path / "file"}, "output": {"out": tmp_path / "file/out"}}[fault]
    with pytest.raises(bigcount.BigcountError, match={"weights": "damaged", "output": "Cannot write"}[fault]):
        bigcount.count(TISSUE, client=client, **wrong)
    assert tally.total == 0


@pytest.mark.slow
def test_the_dry_run_plans_terabytes_and_writes_nothing(data, tmp_path):
    source = data / "formats/omezarr/v05_idr_4007801_metadata_only.zarr"
    command = [sys.executable, "-m", "bigcount_cli", "count", source, "-o", tmp_path / "out", "--dry-run"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"532, of {532 * 988 * 2048 * 2169:,} voxels" in text
    assert {"Blocks", "Memory", "Output", "Time"} <= {line.split()[0] for line in text.splitlines()}
    assert not list(tmp_path.iterdir())
    assert bigcount.forecast(source, timepoints=0, diameter=40)["sufficient_level"] == 2


@pytest.mark.parametrize("method", ["gan", "watershed", "objects"])
@pytest.mark.slow
def test_the_plan_is_the_runs_and_its_memory_and_output_are_not_exceeded(tmp_path, method):
    zarr.create_array(tmp_path / "in", data=np.tile(TISSUE, (4, 4, 4)), chunks=(64, 64, 64))
    options = {"diameter": 10, "method": method, "block": 256, "workers": 1, "device": "cpu"}
    options |= {"threshold": 1} if method == "objects" else {}  # the worst case: all is foreground
    code = f"""
import bigcount, json, pathlib, re
summary = bigcount.count("in", out="out", **{options}).summary
print(json.dumps([summary, int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])]))
"""
    if sys.platform != "linux":
        pytest.skip("reads the peak memory from /proc")
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
    (summary, peak_kib), plan = json.loads(run.stdout), bigcount.forecast(tmp_path / "in", **options)
    assert (plan["blocks"], plan["block"]) == (summary["blocks"], summary["block"])
    assert plan["worker_bytes"] / 3 < peak_kib * 1024 < plan["worker_bytes"]
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*")) < plan["output_bytes"]


@pytest.mark.slow
def test_default_blocks_shrink_to_fit_and_a_plan_that_cannot_is_refused_with_both_numbers(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, shape=(2048,) * 3, chunks=(64, 64, 64), dtype="uint16")
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, memory_limit="930MiB", dashboard_address="127.0.0.1:0"
        ) as small,
        Client(small) as client,
    ):
        plan = bigcount.forecast(tmp_path, diameter=9, client=client, device="cpu")
        assert plan["worker_bytes"] <= plan["worker_bytes_available"] == 930 * 2**20
        assert plan["blocks"] > 8**3
        assert bigcount.forecast(tmp_path, method="objects", client=client, device="cpu")["block"] == [64, 128, 128]
        monkeypatch.delattr(StoredVoxels, "__getitem__")
        with pytest.raises(bigcount.BigcountError, match="more memory"):  # for the survey's windows
            bigcount.count(tmp_path, diameter=140, client=client, device="cpu")
        for call in (bigcount.forecast, bigcount.count):
            with pytest.raises(bigcount.BigcountError, match=r"needs \d\.\d+ GiB .* has 0.91 GiB; .*smaller block="):
                call(tmp_path, method="objects", threshold=1, block=256, client=client, device="cpu")


@pytest.mark.parametrize(
    ("shape", "chunks", "cause"),
    [
        ((20_000,) * 3, (20_000,) * 3, "chunks smaller than"),
        ((10**6,) * 3, (64, 64, 64), "blocks are over the limit"),
        ((8, 8, 10**8), (8, 8, 64), "voxels a side"),
    ],
)
def test_a_volume_past_a_limit_is_refused_before_it_is_read(count, tmp_path, shape, chunks, cause):
    zarr.create_array(tmp_path, shape=shape, chunks=chunks, dtype="uint16")
    (tmp_path / "c/0/0").mkdir(parents=True)
    (tmp_path / "c/0/0/0").write_text("never read")
    with pytest.raises(bigcount.BigcountError, match=cause):
        count(tmp_path, diameter=9)
