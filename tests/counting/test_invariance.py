"""The answer does not depend on how the work was cut."""

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st

import bigcount
from bigcount.synthetic.scene import simulate


@pytest.fixture(scope="module")
def scene():
    return simulate(np.random.default_rng(5), (110, 170, 230), 10, margin=2)


@pytest.fixture(scope="module")
def dense(scene):
    return scene.as_uint16()


@pytest.fixture(scope="module")
def whole(count, dense):
    result = count(dense, diameter=10, block=1000)
    assert result.summary["blocks"] == 1
    return result.nuclei.to_csv()


def test_thousands_of_touching_nuclei_are_counted(count, scene, dense):
    assert len(scene.centres) > 2000
    assert count(dense, diameter=10).count == pytest.approx(len(scene.centres), rel=0.01)


@pytest.mark.parametrize(
    ("block", "chunks", "workers"),
    [(1, (64, 64, 64), 2), ((60, 200, 110), (7, 170, 33), 1), (None, (110, 170, 230), 5)],
)
@pytest.mark.slow
def test_blocks_chunks_and_workers_do_not_change_the_table(device, dense, whole, tmp_path, block, chunks, workers):
    zarr.create_array(tmp_path, data=dense, chunks=chunks)
    workers = workers if device == "cpu" else 1
    result = bigcount.count(tmp_path, diameter=10, block=block, workers=workers, device=device)
    assert result.summary["blocks"] > 1
    assert result.nuclei.to_csv() == whole


@pytest.mark.slow
def test_the_container_does_not_change_the_table(count, dense, whole, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", dense, compression="zstd")
    sharded = zarr.create_array(tmp_path / "a.zarr", data=dense, chunks=(32, 32, 32), shards=(64, 96, 128))
    for source in (tmp_path / "stack.tif", sharded, da.from_array(dense, 50), np.asfortranarray(dense, np.float32)):
        assert count(source, diameter=10).nuclei.to_csv() == whole


@pytest.mark.slow
def test_worker_processes_give_the_table_that_threads_give(dense, tmp_path):
    expected = bigcount.count(dense, diameter=10, device="cpu").nuclei.to_csv()
    zarr.create_array(tmp_path, data=dense, chunks=(64, 64, 64))
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        for source in (tmp_path, dense, client.persist(da.from_zarr(tmp_path))):
            assert bigcount.count(source, diameter=10, client=client, device="cpu").nuclei.to_csv() == expected


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(7, 90), st.integers(60, 140), st.integers(95, 170)),
    diameter=st.tuples(*[st.floats(7, 13)] * 3),
    chunks=st.tuples(*[st.integers(13, 100)] * 3),
    block=st.tuples(st.integers(1, 100), st.integers(1, 150), st.integers(1, 40)),
    holes=st.booleans(),
)
@pytest.mark.slow
def test_ragged_volumes_give_one_table(count, dense, shape, diameter, chunks, block, holes):
    image = dense[: shape[0], : shape[1], : shape[2]].astype(np.float32)
    if holes:
        image[::3, ::11, :40:7] = np.nan
    stored = zarr.create_array({}, data=image, chunks=chunks)
    cut, uncut = count(stored, diameter=diameter, block=block), count(image, diameter=diameter, block=1000)
    assert cut.summary["blocks"] > uncut.summary["blocks"]
    assert cut.count > 0
    assert cut.nuclei.to_csv() == uncut.nuclei.to_csv()


@pytest.mark.gpu
def test_a_gpu_and_a_cpu_agree_within_half_a_percent(dense):
    on_gpu, on_cpu = (bigcount.count(dense, diameter=10, device=device).count for device in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.005)
