"""Time whole commands as fresh processes, and watch their memory."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil


class Run(NamedTuple):
    seconds: float
    peak_bytes: int  #: resident, of all its processes together
    count: int  #: the first word that it printed


def python(*arguments: object) -> Run:
    command = [sys.executable, *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    return Run(seconds, peak, int(process.stdout.read().split()[0]))


def bigcount(*arguments: object) -> Run:
    return python("-m", "bigcount_cli", *arguments)


def count(*arguments: object, folder: str | None = None) -> Run:
    with tempfile.TemporaryDirectory(dir=folder) as out:  # a new one, or finished blocks would be reused
        return bigcount("count", *arguments, "-o", out)


def in_turns(commands: dict[str, Callable[[], Run]], repeats: int) -> dict[str, dict]:
    """Take turns, so that a change in the machine's load hits all commands."""
    turns = [[command() for command in commands.values()] for _ in range(repeats)]
    return {name: summarise(*runs) for name, runs in zip(commands, zip(*turns, strict=True), strict=True)}


def summarise(*runs: Run) -> dict:
    return {
        "median_seconds": round(statistics.median(run.seconds for run in runs), 2),
        "seconds": [round(run.seconds, 2) for run in runs],
        "peak_gib": round(max(run.peak_bytes for run in runs) / 2**30, 2),
        "count": runs[0].count,
    }


def ratio(report: dict[str, dict], one: str, other: str, key: str = "median_seconds") -> float:
    return round(report[one][key] / report[other][key], 2)
