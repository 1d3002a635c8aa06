"""Time whole commands as fresh processes, and watch their memory."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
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
