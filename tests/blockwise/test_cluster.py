"""Workarounds for dask. Each is tested with and without, so a test fails once dask no longer needs or allows it."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
import weakref
from unittest.mock import AsyncMock, Mock

import pytest
from distributed import Client
from distributed.batched import BatchedSend

from bigcount import BigcountError
from bigcount.blockwise import cluster


@contextlib.contextmanager
def asyncio_errors():
    """Yield a list of the exceptions that asyncio logs."""
    errors, logger = [], logging.getLogger("asyncio")

    def note(record):
        errors.append(record.exc_info and record.exc_info[0])

    logger.addFilter(note)
    try:
        yield errors
        gc.collect()
    finally:
        logger.removeFilter(note)


def pause_in_the_last_turn(loop):
    """Make a sender's pause end in the last turn of an event loop, as it otherwise does only by chance."""
    last_step = loop.shutdown_default_executor

    async def send_and_stop(*arguments):
        await last_step(*arguments)
        sender = BatchedSend(interval="1 day")
        sender.start(Mock(closed=lambda: False, write=AsyncMock(return_value=1)))
        sender.send("a message")
        while not sender.byte_count:
            await asyncio.sleep(0)
        loop.time = lambda: time.monotonic() + 2 * 24 * 3600

    loop.shutdown_default_executor = send_and_stop


@pytest.mark.parametrize(("is_handled", "expected"), [(True, []), (False, [TimeoutError])])
def test_a_timer_that_expires_as_the_cluster_closes_is_not_reported(is_handled, expected):
    with asyncio_errors() as errors:
        with cluster.local_client("cpu", 1) as client:
            pause_in_the_last_turn(client.loop.asyncio_loop)
            if not is_handled:
                client.loop.asyncio_loop.set_exception_handler(None)
        del client
    assert list(dict.fromkeys(errors)) == expected


def test_other_errors_of_the_event_loop_are_reported():
    with asyncio_errors() as errors:
        with cluster.local_client("cpu", 1) as client:
            loop = client.loop.asyncio_loop
            loop.call_exception_handler({"message": "While it runs", "exception": TimeoutError()})
        loop.call_exception_handler({"message": "Once it is closed", "exception": ValueError()})
    assert errors == [TimeoutError, ValueError]


@pytest.mark.parametrize("forgets", [False, True])
def test_a_closed_cluster_is_freed(monkeypatch, forgets):
    if not forgets:
        monkeypatch.setattr(cluster, "_forget_closed_clusters", lambda: None)
    with cluster.local_client("cpu", 1) as client:
        scheduler = weakref.ref(client.cluster.scheduler)
    del client
    gc.collect()
    assert (scheduler() is None) == forgets


@pytest.fixture
def mute():
    """The address of a port that takes connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(("kind", "gives_up"), [(Client, False), (cluster._BoundedClient, True)])
def test_only_the_bounded_client_gives_up_on_a_handshake(monkeypatch, mute, kind, gives_up):
    monkeypatch.setattr(cluster, "_HANDSHAKE_SECONDS", 0)

    async def connect():
        client = kind(mute, timeout=0.1, asynchronous=True, set_as_default=False)
        joining = asyncio.ensure_future(client)
        done, _ = await asyncio.wait([joining], timeout=30 if gives_up else 0.4)
        joining.cancel()
        await asyncio.gather(joining, return_exceptions=True)
        await client.close()
        return bool(done)

    assert asyncio.run(connect()) == gives_up


def test_differing_packages_are_named_by_what_dask_reports(monkeypatch):
    with cluster.local_client("cpu", 1) as client:
        assert cluster._differing_packages(client, 30) == ""
        (worker,) = client.cluster.workers.values()
        versions = client.get_versions()["client"]
        versions["packages"] |= {"toolz": "0.0.1", "numpy": None}
        monkeypatch.setitem(worker.handlers, "versions", lambda packages: versions)
        assert cluster._differing_packages(client, 30) == "numpy, toolz"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers= must be"),
        ({"wait": -1}, "wait= must be"),
        ({"workers": 1, "scheduler": "a"}, "either"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(BigcountError, match=message):
        cluster.Cluster(**options)
