"""Real ``dask scheduler``, ``dask worker`` and ``bigcount`` processes, which listen on loopback only.

Each is forked from a server that has done the imports, which would otherwise take seconds a process.
"""

import contextlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import time

import forked
import psutil
from distributed import Client

from bigcount.blockwise.checkpoint import Journal

PATIENCE = 120  # seconds, which only a failing test waits for
LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
_PROGRESS = re.compile(r"[A-Z][a-z]+ {2,}\S|[A-Z][a-z ]+: +\d|Scheduler |Waiting up to|\d+/\d+  ")
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("bigcount.counting.api", "bigcount.networks.torch_runtime", "bigcount_cli.main"),
        *("dask.array", "dask.dataframe", "distributed.cli.dask_scheduler", "distributed.cli.dask_worker"),
        *("pyarrow.csv", "pytest", "s3fs"),
    ]
)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def saved_blocks(out):
    """Count the whole records of a run's journals. Opening a journal trims it, so copies are opened."""
    found = 0
    for path in out.glob("**/.bigcount/*.blocks"):
        with contextlib.closing(Journal(shutil.copy(path, out.with_suffix(".copy")))) as journal:
            found += len(journal.blocks())
    return found


class Process:
    """A command that leads a process group of its own. ``faults`` name functions of ``forked``."""

    def __init__(self, command, arguments, log, environment, faults):
        self._log = log
        for suffix in (".out", ".err"):
            log.with_suffix(suffix).touch()
        arguments = [str(argument) for argument in arguments]
        self._process = _FORKS.Process(target=forked.run, args=(command, arguments, environment, log, faults))
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self):
        return self._log.with_suffix(".out").read_text()

    @property
    def stderr(self):
        return self._log.with_suffix(".err").read_text()

    @property
    def messages(self):
        """All on standard error that is not bigcount's progress."""
        return [line for line in self.stderr.splitlines() if line.strip() and not _PROGRESS.match(line)]

    def is_alive(self):
        return self._process.is_alive()

    def reaches(self, condition):
        until(lambda: not self.is_alive() or condition())
        assert self.is_alive(), self.stderr

    def send(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):  # it has no group yet
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()

    def wait(self):
        """Return the exit status, once nothing is left of the process's group."""
        self._process.join(PATIENCE)
        assert not self.is_alive(), self.stderr
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError):
                assert os.getpgid(pid) != self.pid
        return self._process.exitcode

    def succeeds(self):
        assert (self.wait(), self.messages) == (0, []), self.stderr

    def fails(self, pattern, status=1):
        assert self.wait() == status, self.stderr
        assert len(self.messages) == 1, self.stderr
        assert re.fullmatch(rf"Error: .*{pattern}.*\.", self.messages[0])
        assert not self.stdout


class Gate:
    """Lets a given number of blocks begin, so that a fault falls at a known point however fast the host is."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.allow(10**6)

    def allow(self, blocks=10**6):
        (self.folder / "draft").write_text(str(blocks))
        (self.folder / "draft").replace(self.folder / "limit")

    @property
    def pids(self):
        """Of the process that each block came to, in order."""
        tickets = sorted(self.folder.glob("*.ticket"), key=lambda path: int(path.stem))
        return [int(path.readlink().name) for path in tickets]


class Site:
    """Starts processes, and kills what is left of them."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "scheduler.json"
        self.gate = Gate(folder / "gate")
        self.environment = {"DASK_TEMPORARY_DIRECTORY": str(folder)}
        self._started = []

    def start(self, command, *arguments, environment=None, **faults):
        environment = {**os.environ, **self.environment, **(environment or {})}
        log = self.folder / f"{len(self._started)}-{command.partition(':')[0].rpartition('.')[2]}"
        self._started.append(Process(command, arguments, log, environment, {"gate": self.gate.folder} | faults))
        return self._started[-1]

    def count(self, *arguments, **keywords):
        return self.start("bigcount_cli.main:main", "count", *arguments, **keywords)

    def scheduler(self, *arguments, **keywords):
        """Start a scheduler. None in the tests can import bigcount or torch, so none needs to."""
        self.file.unlink(missing_ok=True)
        arguments = (*LOOPBACK, "--port", 0, "--scheduler-file", self.file, *arguments)
        process = self.start("distributed.cli.dask_scheduler:main", *arguments, lacks=("bigcount", "torch"), **keywords)
        process.reaches(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        return process

    def worker(self, *arguments, **keywords):
        """Start a worker of one thread, and wait until it has joined."""
        arguments = (self.address, *LOOPBACK, "--nthreads", 1, "--memory-limit", "4GiB", "--no-nanny", *arguments)
        process = self.start("distributed.cli.dask_worker:main", *arguments, **keywords)
        process.reaches(lambda: "Registered to" in process.stderr)
        return process

    def client(self):
        return Client(self.address, set_as_default=False, timeout=PATIENCE)

    def wait_until_clean(self):
        """Wait until the scheduler knows no task, and no worker holds data."""
        with self.client() as client:
            until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
            until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))

    def close(self):
        for process in reversed(self._started):
            process.kill()
