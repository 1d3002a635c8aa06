"""What runs inside the processes of ``processes.py``: the real commands, and the faults that a test gives them."""

import atexit
import functools
import gc
import importlib.metadata
import itertools
import os
import pkgutil
import resource
import runpy
import signal
import sys
import time
from pathlib import Path

import dask
import distributed.versions

from bigcount.blockwise import checkpoint
from bigcount.counting import count
from bigcount.io import output
from bigcount.io.readers.zarr import ZarrArray


def run(command, arguments, environment, log, faults):
    os.setsid()
    gc.freeze()  # or the first collection would copy all the pages that came with the fork
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_APPEND), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background has it ignored
    os.environ.clear()
    os.environ.update(environment)
    dask.config.refresh()
    main = pkgutil.resolve_name(command)
    for name, value in faults.items():
        if value:
            globals()[name](value)
    sys.argv[1:] = arguments
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing leaves out


def script():
    """Do as ``cd FOLDER; python SCRIPT ...`` does."""
    _, folder, *sys.argv = sys.argv
    os.chdir(folder)
    runpy.run_path(sys.argv[0], run_name="__main__")


def lacks(packages):
    sys.modules.update(dict.fromkeys(name for name in sys.modules if name.partition(".")[0] in packages))


def outdated(package):
    sys.modules[package].__version__ = "0.0.1"
    distributed.versions.version = lambda name: "0.0.1" if name == package else importlib.metadata.version(name)


def hidden(folder):
    def refuse(event, arguments):
        if event in ("open", "os.mkdir", "os.scandir") and str(arguments[0]).startswith(str(folder)):
            raise FileNotFoundError(2, "No such file or directory", str(arguments[0]))

    sys.addaudithook(refuse)


def impatient(_):
    """Shorten the waits that no option sets."""
    sys.modules["bigcount.io.volume"].RETRY_PAUSES = (0, 0)
    sys.modules["bigcount.blockwise.run"]._SILENCE_SECONDS = 3


def terminal(_):
    """Pass standard error off as a terminal, so that progress bars are drawn."""
    sys.stderr.isatty = lambda: True


def gate(folder):
    """Make each block take a numbered ticket, and wait until ``processes.Gate`` lets that number pass."""

    def wait(*_):
        for ticket in itertools.count():
            try:
                (folder / f"{ticket}.ticket").symlink_to(str(os.getpid()))
                break
            except FileExistsError:
                continue
        while ticket >= int((folder / "limit").read_text()):
            time.sleep(0.02)

    _before(count, "find_in_block", wait)


def dies_on(index):
    def die(_work, _is_saved, piece, _read):
        if piece[0] == index:
            os.kill(os.getpid(), signal.SIGKILL)

    _before(checkpoint, "_redo_if_changed", die)


def fails_reads(numbers):
    reads = itertools.count()

    def fail(*_):
        if next(reads) in numbers:
            raise OSError(5, "Input/output error")

    _before(ZarrArray, "__getitem__", fail)


def signals_in(name):
    """Send Ctrl-C from within a function, where a real one falls only now and then."""
    owner, _, function = name.rpartition(".")
    turns = itertools.count()
    _before(pkgutil.resolve_name(owner), function, lambda *_: next(turns) or os.kill(os.getpid(), signal.SIGINT))


def largest_file(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def slow_disk(seconds):
    """Stretch the writing of results, so that a kill can fall between any two of its steps."""
    for owner, name in ((output, "_sync"), (Path, "replace")):
        _before(owner, name, lambda *_: time.sleep(seconds))


def _before(owner, name, action):
    original = getattr(owner, name)

    @functools.wraps(original)
    def both(*arguments, **keywords):
        action(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, both)
