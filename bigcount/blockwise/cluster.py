"""Local dask clusters, which listen on loopback only."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

from bigcount.backend import Device
from bigcount.errors import BigcountError

_BYTES_PER_WORKER = 2**30
_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def local_client(device: Device, workers: int | None) -> Iterator[Client]:
    """Start ``workers`` threads, by default one a core, or as many GPU processes, by default one a GPU."""
    # dask looks up the host's address to name its in-process connections, and warns where there is no network.
    warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)
    torch_threads = torch.get_num_threads()
    try:
        with (
            _cuda_cluster(workers) if device == "cuda" else _thread_cluster(workers) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client
    finally:
        torch.set_num_threads(torch_threads)  # tasks set it to 1, and they ran in the caller's process


def _thread_cluster(workers: int | None) -> LocalCluster:
    # Every heavy step releases the GIL, so threads scale as processes would. They import torch only once,
    # need no __main__ guard in a user's script, and talk without sockets.
    return LocalCluster(
        processes=False,
        n_workers=1,
        threads_per_worker=workers or max(min(CPU_COUNT, MEMORY_LIMIT // _BYTES_PER_WORKER - 1), 1),
        memory_limit=None,  # the process is the caller's: its memory must not pause the worker
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
        worker_dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )


def _cuda_cluster(workers: int | None) -> LocalCluster:
    from dask_cuda import LocalCUDACluster

    if workers and workers > (gpus := torch.cuda.device_count()):
        raise BigcountError(f"Each CUDA worker needs a GPU of its own; pass --workers {gpus} or fewer.")
    cluster: LocalCluster = LocalCUDACluster(
        n_workers=workers,
        threads_per_worker=2,  # one reads while the other computes
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )
    return cluster
