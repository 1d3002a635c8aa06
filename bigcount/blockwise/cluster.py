"""Start a local dask cluster, which listens on loopback only, or join one that is running."""

import contextlib
import json
import logging
import numbers
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distributed import Client, LocalCluster

from bigcount.backend import Device, choose_device
from bigcount.blockwise.resources import usable_cores, usable_memory
from bigcount.blockwise.run import WAIT_SECONDS, Runner
from bigcount.errors import BigcountError

_BYTES_PER_THREAD = 2**30
_MAX_WORKERS = 1024
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Cluster:
    """Where to run, as the user asked."""

    device: str = "auto"
    workers: int | None = None
    scheduler: str | os.PathLike[str] | None = None
    client: Client | None = None
    wait: float = WAIT_SECONDS

    def __post_init__(self) -> None:
        if self.client is not None and (self.workers is not None or self.scheduler is not None):
            raise BigcountError("A client brings its own workers; pass either client, or workers or scheduler.")
        if self.scheduler is not None and self.workers is not None:
            raise BigcountError("A scheduler brings its own workers; pass either --workers or --scheduler.")
        if self.workers is not None and not (
            isinstance(self.workers, numbers.Integral) and 1 <= self.workers <= _MAX_WORKERS
        ):
            raise BigcountError(f"--workers must be a whole number from 1 to {_MAX_WORKERS}, not {self.workers}.")
        if not (isinstance(self.wait, numbers.Real) and self.wait >= 0):
            raise BigcountError(f"--wait must be a number of seconds, not {self.wait}.")

    @contextlib.contextmanager
    def start(self) -> Iterator[Runner]:
        with contextlib.ExitStack() as stack:
            if self.client is not None:
                client = self.client
            elif self.scheduler is not None:
                client = stack.enter_context(_join(os.fspath(self.scheduler), self.wait))
            else:
                client = stack.enter_context(local_client(choose_device(self.device), self.workers))
            yield stack.enter_context(contextlib.closing(Runner(client, self.wait)))


@contextlib.contextmanager
def local_client(device: Device, workers: int | None) -> Iterator[Client]:
    """Start ``workers`` threads, by default one a core, or as many GPU processes, by default one a GPU."""
    # dask looks up the host's address to name its in-process connections, and warns where there is no network.
    warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):  # tasks set its threads to 1, and they run in the caller's process
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        cluster = stack.enter_context(_cuda_cluster(workers) if device == "cuda" else _thread_cluster(workers))
        yield stack.enter_context(Client(cluster, set_as_default=False))


def _thread_cluster(workers: int | None) -> LocalCluster:
    # Every heavy step releases the GIL, so threads scale as processes would. They import torch only once,
    # need no __main__ guard in a user's script, talk without sockets, and cannot outlive the run.
    return LocalCluster(
        processes=False,
        n_workers=1,
        threads_per_worker=workers or max(min(usable_cores(), usable_memory() // _BYTES_PER_THREAD - 1), 1),
        memory_limit=None,  # the process is the caller's: its memory must not pause the worker
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
        worker_dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )


def _cuda_cluster(workers: int | None) -> LocalCluster:
    import torch
    from dask_cuda import LocalCUDACluster

    gpus = torch.cuda.device_count()
    if workers and workers > gpus:
        raise BigcountError(f"Each CUDA worker needs a GPU of its own; pass --workers {gpus} or fewer.")
    cluster: LocalCluster = LocalCUDACluster(
        n_workers=workers,
        threads_per_worker=2,  # one reads while the other computes
        memory_limit=usable_memory() // (workers or gpus),
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )
    return cluster


def _join(scheduler: str, wait: float) -> Client:
    """Connect to an address, or to the one in a scheduler file. TLS comes from dask's configuration."""
    is_address = "://" in scheduler or re.fullmatch(r"[^/\\]+:\d+", scheduler)
    address = scheduler if is_address else _read_address(Path(scheduler), wait)
    try:
        return Client(address, timeout=min(max(wait, 1), 10**6), set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError) as error:  # the last three for wrong TLS settings
        reason = " ".join(str(error.__cause__ or error).split())[:200]
        raise BigcountError(
            f"Cannot connect to a scheduler at {address} ({reason or type(error).__name__}); "
            "check that it runs, and for tls:// the certificates in dask's configuration."
        ) from error


def _read_address(file: Path, wait: float) -> str:
    """A job script starts the scheduler and the count together, so the file may take a moment to appear."""
    deadline = time.monotonic() + wait
    while True:
        try:
            return str(json.loads(file.read_bytes())["address"])
        except (OSError, KeyError, TypeError, ValueError) as error:
            if time.monotonic() > deadline or (file.exists() and file.stat().st_mtime < time.time() - 5):
                raise BigcountError(
                    f"{file} is {'not a scheduler file' if file.exists() else 'missing'}; pass --scheduler "
                    "the file of `dask scheduler --scheduler-file`, or an address such as tcp://host:8786."
                ) from error
        time.sleep(0.2)
