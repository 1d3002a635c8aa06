"""Start a local dask cluster, which listens on loopback only, or join one that is running."""

import asyncio
import contextlib
import importlib
import json
import logging
import numbers
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import distributed.core
from distributed import Client, LocalCluster, Security
from distributed.comm.addressing import normalize_address
from distributed.utils import DequeHandler, silence_logging_cmgr
from distributed.versions import VersionMismatchWarning

from bigcount.backend import Device, choose_device, gpu_count
from bigcount.blockwise.run import WAIT_SECONDS, Runner
from bigcount.blockwise.task import usable_cores, usable_memory
from bigcount.errors import BigcountError

_BYTES_PER_THREAD = 2**30
_MAX_WORKERS = 1024
_MOST_GPU_THREADS = 4
_LOOPBACK = "127.0.0.1"
_HANDSHAKE_SECONDS = 3

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Cluster:
    """The options that say where to run: on a local cluster, at a scheduler's address, or through a client."""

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
    def start(self, *, preload: str | None = None) -> Iterator[Runner]:
        """Yield a runner on the cluster, and on leaving stop whatever was started for it.

        ``preload`` names a module that the tasks will import, and that imports torch.
        """
        with contextlib.ExitStack() as stack:
            if self.client is not None:
                client = self.client
            elif self.scheduler is not None:
                stack.enter_context(silence_logging_cmgr(logging.CRITICAL))  # what ends the run is raised
                client = stack.enter_context(_join(os.fspath(self.scheduler), self.wait))
            else:
                client = stack.enter_context(local_client(choose_device(self.device), self.workers))
            runner = Runner(client, self.wait, self.device)
            if preload and runner.client.scheduler.address.startswith("inproc://"):
                importlib.import_module(preload)
            # Tasks set torch's threads to 1, and they may run in the caller's process.
            if torch := sys.modules.get("torch"):
                stack.callback(torch.set_num_threads, torch.get_num_threads())
            yield stack.enter_context(contextlib.closing(runner))


@contextlib.contextmanager
def local_client(device: Device, workers: int | None) -> Iterator[Client]:
    """Start ``workers`` threads, by default one a core, or as many GPU processes, by default one a GPU."""
    stack = contextlib.ExitStack()
    try:
        stack.callback(_forget_closed_clusters)
        for log in map(logging.getLogger, ("distributed.scheduler", "distributed.worker")):
            stack.callback(_remove_log_buffers, log, list(log.handlers))
        # dask's profiler interrupts the threads a hundred times a second, for a dashboard that is not shown.
        with (
            _uninterrupted(),
            dask.config.set({"distributed.worker.profile.enabled": False}),
            warnings.catch_warnings(),
        ):
            # dask looks up the host's address to name its in-process connections, and warns where there is no network.
            warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)
            cluster = stack.enter_context(_cuda_cluster(workers) if device == "cuda" else _thread_cluster(workers))
            cluster.loop.asyncio_loop.set_exception_handler(_ignore_last_timeouts)
            client = stack.enter_context(Client(cluster, set_as_default=False))
        yield client
    finally:
        with _uninterrupted():
            stack.close()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off one Ctrl-C or SIGTERM, since dask cannot clear away a cluster that is half started or half closed."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in signals if callable(handler := signal.getsignal(number))}

    def restore() -> None:
        while handlers:
            signal.signal(*handlers.popitem())

    def put_off(number: int, _: object) -> None:
        restore()
        later.callback(signal.raise_signal, number)

    with contextlib.ExitStack() as later:
        try:
            for number in list(handlers):
                signal.signal(number, put_off)
            yield
        finally:
            restore()


def _ignore_last_timeouts(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report all errors of one of our own event loops, except timers that expired as it closed.

    dask's ``BatchedSend`` pauses between messages by letting a wait time out, and dask leaves some running. If such a
    wait ends in the loop's last turn, nothing is left to take its TimeoutError, and asyncio would print that.
    """
    if not (loop.is_closed() and isinstance(context.get("exception"), TimeoutError)):
        loop.default_exception_handler(context)


def _remove_log_buffers(log: logging.Logger, kept: list[logging.Handler]) -> None:
    """Remove the handlers that dask's servers add, which would stay until those are garbage collected."""
    for handler in [each for each in log.handlers if isinstance(each, DequeHandler) and each not in kept]:
        log.removeHandler(handler)


def _forget_closed_clusters() -> None:
    """Clear dask's unbounded cache of its servers' methods, which would keep every closed server alive."""
    for function in list(vars(distributed.core).values()):
        if hasattr(function, "cache_clear"):
            function.cache_clear()


def _thread_cluster(workers: int | None) -> LocalCluster:
    # Every heavy step releases the GIL, so threads scale as processes would. They import torch only once,
    # need no __main__ guard in a user's script, talk without sockets, and cannot outlive the run.
    return LocalCluster(
        processes=False,
        security=Security(require_encryption=False, tls_ca_file=None),  # whatever dask is told to use on a network
        n_workers=1,
        threads_per_worker=workers or max(min(usable_cores(), usable_memory() // _BYTES_PER_THREAD - 1), 1),
        memory_limit=None,  # the process is the caller's: its memory must not pause the worker
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
        worker_dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )


def _cuda_cluster(workers: int | None) -> LocalCluster:
    from dask_cuda import LocalCUDACluster

    gpus = gpu_count()
    if workers and workers > gpus:
        raise BigcountError(f"Each CUDA worker needs a GPU of its own; pass --workers {gpus} or fewer.")
    cluster: LocalCluster = LocalCUDACluster(
        n_workers=workers,
        # While one computes, the others read and upload. Each decodes on several cores.
        threads_per_worker=min(max(usable_cores() // (workers or gpus) // 2, 2), _MOST_GPU_THREADS),
        memory_limit=usable_memory() // (workers or gpus),
        host=_LOOPBACK,
        dashboard_address=f"{_LOOPBACK}:0",
        silence_logs=logging.CRITICAL,
    )
    return cluster


class _BoundedClient(Client):
    """A client whose timeout covers the handshake, which a hung scheduler or a dashboard's port never answers."""

    async def _start(self, timeout: Any = None, **options: Any) -> Any:
        asyncio.get_running_loop().set_exception_handler(_ignore_last_timeouts)
        starting = super()._start(timeout, **options)  # type: ignore[no-untyped-call]
        return await asyncio.wait_for(starting, self._timeout + _HANDSHAKE_SECONDS)


def _join(scheduler: str, wait: float) -> Client:
    """Connect to an address, or to the one in a scheduler file. TLS comes from dask's configuration."""
    logger.info("Scheduler %s", scheduler)
    is_address = "://" in scheduler or re.fullmatch(r"[^/\\]+:\d+", scheduler)
    address = scheduler if is_address else _read_address(Path(scheduler), wait)
    timeout = min(max(wait, 1), 10**6)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", VersionMismatchWarning)
            client = _BoundedClient(address, timeout=timeout, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, RuntimeError, TypeError, ValueError) as error:  # the last three for wrong TLS settings
        reason = " ".join(str(error.__cause__ or error).split())[:200]
        raise BigcountError(
            f"Cannot connect to a scheduler at {address} ({reason or 'no answer'}); "
            "check that it runs on that port, and for tls:// the certificates in dask's configuration."
        ) from error
    if any(each.category is VersionMismatchWarning for each in caught):
        packages = _differing_packages(client, timeout) or "some packages"
        logger.warning("The cluster has other versions of %s; if the run fails, install the same everywhere.", packages)
    return client


def _differing_packages(client: Client, timeout: float) -> str:
    """Name the packages of which the scheduler or a worker has another version, as far as they answer in time."""
    try:
        found = client.sync(client.get_versions, callback_timeout=min(timeout, WAIT_SECONDS))
    except OSError:
        return ""
    ours, others = found["client"]["packages"], [found["scheduler"], *found["workers"].values()]
    return ", ".join(name for name in sorted(ours) if any(each["packages"].get(name) != ours[name] for each in others))


def _read_address(file: Path, wait: float) -> str:
    """Read a scheduler file, and wait for it: a job script starts the scheduler and the count together."""
    deadline = time.monotonic() + wait
    while True:
        try:
            return normalize_address(json.loads(file.read_bytes())["address"])
        except (OSError, KeyError, TypeError, ValueError) as error:
            if time.monotonic() > deadline or (file.exists() and file.stat().st_mtime < time.time() - 5):
                raise BigcountError(
                    f"{file} is {'not a scheduler file' if file.exists() else 'missing'}; pass --scheduler "
                    "the file of `dask scheduler --scheduler-file`, or an address such as tcp://host:8786."
                ) from error
        time.sleep(0.2)
