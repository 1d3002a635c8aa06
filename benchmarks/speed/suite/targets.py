"""The speeds that bigcount aims at, and whether a run of the suite reached them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.speed.suite.cases import CASES
from benchmarks.speed.suite.limit import limit_seconds


@dataclass(frozen=True)
class Target:
    title: str
    bound: float
    unit: str
    measure: Callable[[dict], float]  #: raises KeyError where the results lack a part

    @property
    def is_floor(self) -> bool:
        return self.unit in ("times faster", "gigavoxel a second")


def judge(results: dict) -> list[dict]:
    verdicts = []
    for target in _TARGETS:
        try:
            value = round(target.measure(results), 3)
            verdict = "met" if (value >= target.bound if target.is_floor else value <= target.bound) else "missed"
        except KeyError:
            value, verdict = None, "not measured"
        aim = f"{'at least' if target.is_floor else 'at most'} {target.bound:g} {target.unit}"
        verdicts.append({"measure": target.title, "target": aim, "value": value, "verdict": verdict})
    return verdicts


def _seconds(results: dict, name: str) -> float:
    case = results["cases"][name]
    if tuple(case["tissue"]["shape"]) != CASES[name].tissue.shape:
        raise KeyError(f"{name} at its full size")
    return case["median_seconds"]


def _against(name: str, peer: str) -> Callable[[dict], float]:
    return lambda results: results["cases"][name]["peers"][peer]["median_seconds"] / _seconds(results, name)


def _times_the_limit(results: dict) -> float:
    return _seconds(results, "large") / sum(limit_seconds(results["limit"], CASES["large"].tissue))


def _steady_gigavoxels(results: dict) -> float:
    """What a larger volume adds leaves out the start and the end."""
    voxels = math.prod(CASES["cuda-large"].tissue.shape) - math.prod(CASES["cuda"].tissue.shape)
    return voxels / (_seconds(results, "cuda-large") - _seconds(results, "cuda")) / 1e9


_TARGETS = (
    Target("Against the watershed, at 512³", 5, "times faster", _against("dense", "watershed")),
    Target("Against the watershed, at ten times 512³", 10, "times faster", _against("large", "watershed")),
    Target(
        "Against StarDist's network, pretrained shape", 100, "times faster", _against("dense", "stardist-pretrained")
    ),
    Target("Against StarDist's network, advised shape", 100, "times faster", _against("dense", "stardist-advised")),
    Target("Against the machine's limit, at ten times 512³", 2, "times its time", _times_the_limit),
    Target("One GPU, in steady state", 1, "gigavoxel a second", _steady_gigavoxels),
    Target("`bigcount --help`", 0.2, "s", lambda results: results["start"]["help"]["median_seconds"]),
    Target("`bigcount info` on a zarr", 1, "s", lambda results: results["start"]["info"]["median_seconds"]),
)
