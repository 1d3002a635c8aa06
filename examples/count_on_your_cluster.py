"""Count a zarr array on a dask cluster that you started. Each worker reads its own blocks from the store."""

import tempfile

import numpy as np
import zarr
from distributed import Client, LocalCluster

import bigcount
from bigcount.synthetic.scene import simulate

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        image = simulate(np.random.default_rng(1), (64, 160, 160), diameter=10).as_uint16()
        zarr.create_array(store, data=image, chunks=(64, 64, 64))

        with (
            LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
            Client(cluster) as client,
        ):
            result = bigcount.count(store, diameter=10, client=client)
    print(f"{result.count} nuclei in {result.summary['blocks']} blocks")
