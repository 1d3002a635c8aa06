"""Time the whole `bigcount count` command on one case, score what it found, and do the same for the peers."""

import contextlib
import json
import math
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

import bigcount
from benchmarks.common import timing
from benchmarks.common.volumes import Tissue
from benchmarks.speed.cluster import cluster
from benchmarks.speed.suite import stages
from benchmarks.speed.suite.cases import Case
from benchmarks.speed.suite.peers import PEERS, run_peer

_PEER_REPEATS, _REPEATED_VOXELS = 2, 512**3
_START_REPEATS = 7


def measure_count(case: Case, cache: Path) -> dict:
    volume, centres = case.tissue.kept_in(cache)
    for chunk in volume.glob("c/*/*/*"):  # so that no repeat waits for the disk
        chunk.read_bytes()
    given = ["count", volume, "--diameter", ",".join(map(str, case.tissue.diameters)), "--device", case.device]
    runs, extras = [], {}
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        out, times = Path(folder, "out"), Path(folder, "stages.json")
        for repeat in range(case.repeats):
            shutil.rmtree(out, ignore_errors=True)  # or finished blocks would be reused
            # The stages of workers in other processes cannot be seen.
            is_watched = repeat == case.repeats - 1 and case.device == "cpu" and not case.on_scheduler
            program = ["-m", stages.__name__, times] if is_watched else ["-m", "bigcount_cli"]
            runs.append(_count(case, [*program, *given, "-o", out], Path(folder)))
        if times.exists():
            extras["stage_thread_seconds"] = json.loads(times.read_text())
        if case.is_revisited:
            extras["again_seconds"] = round(timing.bigcount(*given, "-o", out).seconds, 2)
            extras["forecast_seconds"] = json.loads(timing.bigcount(*given, "--dry-run", "--json").output)["seconds"]
        found = pd.read_csv(out / "nuclei.csv", usecols=list("zyx"))[list("zyx")].to_numpy()
    figures = timing.summarise(*runs) | _score(found, centres, case.tissue)
    return {"title": case.title, "tissue": asdict(case.tissue)} | _rates(figures, case.tissue, centres) | extras


def measure_peer(name: str, case: Case, cache: Path) -> dict:
    (volume, centres), crop = case.tissue.kept_in(cache), case.peers[name]
    repeats = min(case.repeats, _PEER_REPEATS) if math.prod(crop) <= _REPEATED_VOXELS else 1
    figures, found = run_peer(PEERS[name], cache, volume, case.tissue, crop, repeats)
    score = {"f1": None} if found is None else _score(found, centres[(centres < crop).all(axis=1)], case.tissue)
    return _rates(figures | score, case.tissue, centres)


def measure_start(volume: Path) -> dict:
    commands = {"help": lambda: timing.bigcount("--help"), "info": lambda: timing.bigcount("info", volume)}
    return timing.in_turns(commands, _START_REPEATS)


def _count(case: Case, arguments: list[object], folder: Path) -> timing.Run:
    with contextlib.ExitStack() as stack:
        where, helpers = ["--workers", case.workers] if case.workers else [], []
        if case.on_scheduler:  # a new one each time, so that its workers load their libraries within the time
            file, helpers = stack.enter_context(cluster(folder, case.workers))
            where = ["--scheduler", file]
        return timing.run(sys.executable, *arguments, *where, helpers=helpers)


def _score(found: np.ndarray, true: np.ndarray, tissue: Tissue) -> dict:
    score = bigcount.evaluate(found, true, diameter=tissue.diameters).overall
    return {"count": score.found, "true_count": score.true, "f1": round(score.f1, 4)}


def _rates(figures: dict, tissue: Tissue, centres: np.ndarray) -> dict:
    return figures | {
        "megavoxels_per_second": round(math.prod(tissue.shape) / figures["median_seconds"] / 1e6, 4),
        "nuclei_per_second": round(len(centres) / figures["median_seconds"], 1),
    }
