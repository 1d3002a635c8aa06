"""Time whole commands as fresh processes, and watch their memory."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

_GLANCE_SECONDS, _GLANCES_A_SEARCH = 0.04, 10


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int  #: resident, of all its processes together
    output: str

    @property
    def count(self) -> int | None:
        """The number that its output begins with."""
        first = self.output.partition(" ")[0].strip()
        return int(first) if first.isdecimal() else None


def run(*command: object, helpers: Sequence[psutil.Process] = ()) -> Run:
    """``helpers`` are running processes that work for the command, and whose memory counts as its own."""
    words, ended = list(map(str, command)), threading.Event()
    start, before = time.perf_counter(), sum(os.times()[2:4])
    process = psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(_peak_bytes, [process, *helpers], ended)
        try:
            output, messages = process.communicate()
        finally:
            ended.set()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise ChildProcessError(f"{' '.join(words)} failed:\n{messages[-2000:]}")
    return Run(seconds, sum(os.times()[2:4]) - before, peak.result(), output)


def _peak_bytes(roots: list[psutil.Process], ended: threading.Event) -> int:
    peak, watched = 0, roots
    for glance in itertools.count():
        with contextlib.suppress(psutil.NoSuchProcess):
            if not glance % _GLANCES_A_SEARCH:  # searching all processes would take time from the command
                watched = [each for root in roots for each in (root, *root.children(recursive=True))]
            peak = max(peak, sum(each.memory_info().rss for each in watched if each.is_running()))
        if ended.wait(_GLANCE_SECONDS):
            break
    return peak


def python(*arguments: object) -> Run:
    return run(sys.executable, *arguments)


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
    return spread(run.seconds for run in runs) | {
        "peak_gib": round(max(run.peak_bytes for run in runs) / 2**30, 2),
        "count": runs[0].count,
    }


def spread(seconds: Iterable[float]) -> dict:
    times = [round(each, 3) for each in seconds]
    return {"median_seconds": round(statistics.median(times), 3), "seconds": times}


def run_parts(parts: Sequence[Callable[[Path, argparse.Namespace], dict]], parser: argparse.ArgumentParser) -> None:
    """Run those of a benchmark's parts that ``--parts`` names, each in a new folder, and print their figures."""
    named = {part.__name__: part for part in parts}
    parser.add_argument("--parts", nargs="+", choices=list(named), default=list(named))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="a disk with room for the volumes")
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            print(json.dumps({name: named[name](Path(folder), args)}, indent=2), flush=True)


def ratio(report: dict[str, dict], one: str, other: str, key: str = "median_seconds") -> float:
    return round(report[one][key] / report[other][key], 2)
