"""Run one task for each piece of a volume, a few at a time, on workers that may come and go."""

import asyncio
import concurrent.futures
import functools
import itertools
import logging
import math
import operator
import pickle
import pkgutil
import queue
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from dask.task_spec import Task
from distributed import Client, Future, KilledWorker
from numpy.typing import NDArray

from bigcount.backend import Device
from bigcount.blockwise import task
from bigcount.blockwise.task import Resources
from bigcount.errors import BigcountError, FatalError
from bigcount.geometry import Box, Reader
from bigcount.io.volume import StoredVoxels, Volume

Piece = TypeVar("Piece")
Value = TypeVar("Value")

WAIT_SECONDS = 30.0
_POLL_SECONDS = 2.0
_GLANCE_SECONDS = 0.2
_SILENCE_SECONDS = 30.0  # however short the wait, a busy scheduler has this long to answer
_ATTEMPTS = 3  # for a task that was lost with its workers; within each, dask itself tries four of them
_INLINE_BYTES = 2**14  # anything larger is sent once, and not with each task
_NO_SCHEDULER = "The connection to the scheduler was lost; start it, and run the same command again."
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Worker:
    """A dask worker, as its scheduler describes it."""

    address: str
    threads: int
    memory_limit: int | None  #: in bytes, as dask was told


class Runner:
    """Runs tasks through a dask client, retries those that are lost, and sends large functions only once."""

    def __init__(self, client: Client, wait: float = WAIT_SECONDS, device: str = "auto") -> None:
        self.client: Any = client
        self._wait, self._asked_device = wait, device
        self._workers: list[Worker] = []
        self._seen_at = -math.inf
        self._is_closed = False
        self._turns = itertools.count()
        self._sent: weakref.WeakSet[Future[bytes]] = weakref.WeakSet()
        self._upload = functools.lru_cache(4)(self._send)

    @property
    def workers(self) -> list[Worker]:
        """The workers that take tasks. If there is none, this waits for one, but not forever."""
        if time.monotonic() - self._seen_at > _POLL_SECONDS:
            self._workers = self._list_workers() or self._await_workers()
            self._seen_at = time.monotonic()
        return self._workers

    @functools.cached_property
    def resources(self) -> Resources:
        """The device, library versions and memory that every worker has. One table must come from one device."""
        return Resources.least_of(list(self.on_each(functools.partial(_resources, self._asked_device)).values()))

    @property
    def device(self) -> Device:
        """Where tasks compute."""
        return self.resources.device

    @property
    def slots(self) -> int:
        """How many tasks can run at once."""
        return sum(worker.threads for worker in self.workers)

    def map(
        self, volume: Volume, work: Callable[[Piece, Reader], Value], pieces: Iterable[tuple[Piece, list[Box]]]
    ) -> Iterator[tuple[Piece, Value]]:
        """Yield each piece with ``work(piece, read)``, in the order in which they finish.

        A piece comes with the boxes that its task reads. Only a few tasks exist at a time, so memory does not
        grow with the volume.
        """
        stored = volume.voxels if isinstance(volume.voxels, StoredVoxels) else None
        ship = None if stored else lambda piece: self._ship(volume, piece[1])
        done = self._run(functools.partial(_read_for, work, stored), pieces, ship)
        return ((piece, result) for (piece, _), result in done)

    def each(self, function: Callable[[Piece], Value], pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Value]]:
        """Yield each piece with ``function(piece)``, in the order in which they finish."""
        return self._run(function, pieces, None)

    def on_each(self, function: Callable[[Worker], Value]) -> dict[Worker, Value]:
        """Return ``function(worker)`` for each worker, called on that worker."""
        return dict(self._run(function, self.workers, None))

    def close(self) -> None:
        """Free what was sent, and make every ``map`` in another thread end."""
        self._is_closed = True
        self._upload.cache_clear()
        _release(list(self._sent))  # which the traceback of an error would otherwise keep on the cluster

    def _run(
        self, function: Callable[..., Value], pieces: Iterable[Piece], ship: Callable[[Piece], list[Any]] | None
    ) -> Iterator[tuple[Piece, Value]]:
        buffers: list[pickle.PickleBuffer] = []
        pickled = [cloudpickle.dumps(function, 5, buffers.append), *map(bytes, buffers)]
        shared = [data if len(data) < _INLINE_BYTES else self._upload(data) for data in pickled]
        entry = Task(None, pkgutil.resolve_name, f"{task.__name__}:{task.run.__name__}")
        keys = zip(itertools.repeat(_new_name()), itertools.count())
        # Left to itself, the scheduler would queue all the first tasks on the worker that has the weights.
        seats = [worker for worker in self.workers for _ in range(worker.threads)]
        firsts = (seats[next(self._turns) % len(seats)] for _ in range(2 * len(seats)))
        pending = iter(pieces)
        running: dict[concurrent.futures.Future[Value], tuple[Piece, int, list[Future[Any]]]] = {}
        finished: queue.SimpleQueue[concurrent.futures.Future[Value]] = queue.SimpleQueue()

        def submit(piece: Piece, attempt: int) -> None:
            parts = ship(piece) if ship else []
            worker = piece if isinstance(piece, Worker) else next(firsts, None)
            place = {"workers": worker.address, "allow_other_workers": True} if worker else {}
            arguments = (entry, task.release(), shared, cloudpickle.dumps(piece), *parts)
            future = self.client.submit(operator.call, *arguments, key=next(keys), **place)
            fetch = self._begin(future)
            running[fetch] = piece, attempt, [future, *parts]
            fetch.add_done_callback(finished.put)

        try:
            while True:
                self._require_scheduler()
                for piece in itertools.islice(pending, max(2 * self.slots - len(running), 0)):
                    submit(piece, 1)
                if not running:
                    return
                try:
                    fetch = finished.get(timeout=_GLANCE_SECONDS)
                except queue.Empty:
                    continue
                piece, attempt, futures = running.pop(fetch)
                _release(futures)  # or dask would compute the result again if its worker died
                try:
                    result = fetch.result()
                except (KilledWorker, concurrent.futures.CancelledError) as error:
                    self._require_scheduler()
                    if attempt == _ATTEMPTS:
                        raise _lost(error) from error
                    submit(piece, attempt + 1)
                except OSError:
                    self._list_workers()  # the scheduler may have died as it passed the result on
                    raise
                else:
                    yield piece, result
        except MemoryError as error:
            raise BigcountError("A worker ran out of memory; pass fewer --workers or a smaller --block.") from error
        except ImportError as error:
            raise FatalError(
                f"A worker cannot import {error.name or error}; install the same bigcount, with the same extras, "
                "on every worker."
            ) from error
        finally:
            # Releasing a task ends its fetch. Cancelling the fetch would leave dask's own asyncio tasks behind.
            for _, _, futures in running.values():
                _release(futures)
            concurrent.futures.wait(running, _GLANCE_SECONDS)

    def _send(self, data: bytes) -> Future[bytes]:
        # A task, unlike scattered data, can be run again when the workers that held its result have died.
        future: Future[bytes] = self.client.submit(bytes, data, key=(_new_name(), 0))
        self._sent.add(future)
        return future

    def _ship(self, volume: Volume, boxes: list[Box]) -> list[Future[Any]]:
        """Send boxes of an array that workers cannot read for themselves."""
        parts = [volume.voxels[box.slices] for box in boxes]
        if not isinstance(parts[0], np.ndarray):
            return list(self.client.compute(parts))
        for _ in range(_ATTEMPTS):
            try:
                sending = self.client.scatter(parts, hash=False, timeout=_POLL_SECONDS, asynchronous=True)
                return list(self._finish(sending, lambda: self.workers))
            except OSError as error:  # the worker died as the data arrived
                self._seen_at, cause = -math.inf, error
                self.workers  # noqa: B018
        raise _lost(cause) from cause

    def _list_workers(self) -> list[Worker]:
        """Ask the scheduler itself. ``scheduler_info`` would wait for a dead one, and then give an old answer."""
        self._require_scheduler()
        try:
            asking = asyncio.wait_for(self.client.scheduler.identity(n_workers=-1), max(self._wait, _SILENCE_SECONDS))
            workers = self._finish(asking, self._require_scheduler)["workers"]
        except OSError as error:
            raise FatalError(_NO_SCHEDULER) from error
        # dask pauses a worker that is short of memory. Once it is idle too, nothing will free any.
        return [
            Worker(address, about["nthreads"], about["memory_limit"])
            for address, about in workers.items()
            if about["status"] == "running" or about["metrics"].get("task_counts", {}).get("executing")
        ]

    def _await_workers(self) -> list[Worker]:
        logger.info("Waiting up to %g s for a worker", self._wait)
        deadline = time.monotonic() + self._wait
        demand = self.client.submit(int, pure=False)  # an adaptive cluster starts no worker without a task
        try:
            while not (workers := self._list_workers()):
                if time.monotonic() > deadline:
                    raise FatalError(
                        f"The scheduler at {self.client.scheduler.address} has had no workers that take tasks for "
                        f"{self._wait:g} s; start some, or pass a longer --wait, and run the same command again."
                    )
                time.sleep(_GLANCE_SECONDS)
        finally:
            demand.release()
        return workers

    def _require_scheduler(self) -> None:
        if self._is_closed or self.client.status != "running":
            raise FatalError(_NO_SCHEDULER)

    def _begin(self, work: Awaitable[Value]) -> concurrent.futures.Future[Value]:
        return asyncio.run_coroutine_threadsafe(_fetch(work), self.client.loop.asyncio_loop)

    def _finish(self, work: Awaitable[Value], check: Callable[[], object]) -> Value:
        """Wait for a call to the scheduler, as long as ``check`` raises nothing."""
        answer = self._begin(work)
        try:
            while concurrent.futures.wait([answer], _GLANCE_SECONDS).not_done:
                check()
            return answer.result()
        finally:
            answer.cancel()


def _resources(device: str, worker: Worker) -> Resources:
    return Resources.of_this_process(device, worker.memory_limit, worker.threads)


def _new_name() -> str:
    return f"bigcount-{uuid.uuid4().hex}"


def _release(futures: list[Future[Any]]) -> None:
    for future in futures:
        future.release()


async def _fetch(work: Awaitable[Value]) -> Value:
    return await work


def _lost(cause: BaseException) -> BigcountError:
    if isinstance(cause, KilledWorker):
        return BigcountError("Workers keep dying on one block; give them more memory, or pass a smaller --block.")
    return FatalError("The cluster keeps dropping a task or its data; check its logs, and run the count again.")


def _read_for(
    work: Callable[[Piece, Reader], Value],
    stored: StoredVoxels | None,
    piece: tuple[Piece, Sequence[Box]],
    *parts: NDArray[Any],
) -> Value:
    def read(box: Box) -> NDArray[Any]:
        if stored:
            voxels = stored[box.slices]
        else:
            held, part = next(pair for pair in zip(piece[1], parts, strict=True) if pair[0].intersect(box) == box)
            voxels = np.asarray(part[box.within(held)])
        return voxels.astype(voxels.dtype.newbyteorder("="), copy=False)

    return work(piece[0], read)
