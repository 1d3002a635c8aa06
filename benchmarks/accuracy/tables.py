"""The tables of docs/accuracy.md. Each function yields the rows of one, and its docstring is the title."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

import bigcount
from benchmarks.accuracy import cases, painting
from benchmarks.accuracy.trained import ADAPTED_TO, DIAMETER, PAINTED_AFTER, Work
from benchmarks.common.real import RealVolume, real_volumes
from bigcount import Evaluation
from bigcount.evaluation.matching import Pair, Score
from bigcount.text import show

Rows = Iterator[list[object]]
_WRONG_DIAMETERS = (0.4, 0.55, 0.75, 1, 1.33, 1.8, 2.5)
_OBJECT_LEVELS = (0.3, 0.5, 0.7, 0.9, 1.1, 1.3)  # from the background at 0 to a typical nucleus at 1


@dataclass(frozen=True)
class Trial:
    image: Any
    diameter: Any
    score: Callable[[pd.DataFrame], Score]


@dataclass(frozen=True)
class Bench:
    count: Callable[..., bigcount.Result]
    work: Work
    model: str | None

    def run(self, trials: list[Trial], *, estimate: bool = False, level: float | None = None, **options) -> Evaluation:
        if "method" not in options:
            options.setdefault("model", self.model)
        pairs = []
        for trial in trials:
            given = {} if estimate else {"spacing": 1, "diameter": trial.diameter}
            if level is not None:
                scale = self.count(trial.image, method="watershed", **given).summary["intensity"]
                options["threshold"] = scale["background"] + level * (scale["nucleus"] - scale["background"])
            pairs.append(Pair("", "", None, trial.score(self.count(trial.image, **given, **options).nuclei)))
        return Evaluation("centre", tuple(pairs))

    def methods(self, trials: list[Trial], *, estimate: bool = False) -> list[Evaluation]:
        """Score the counter and both baselines. As in the paper, `objects` gets the threshold that suits it best."""
        objects = [self.run(trials, method="objects")]
        objects += [] if estimate else [self.run(trials, method="objects", level=level) for level in _OBJECT_LEVELS]
        learned, watershed = (self.run(trials, estimate=estimate, **o) for o in ({}, {"method": "watershed"}))
        return [learned, watershed, max(objects, key=lambda result: result.overall.f1)]

    def painted(self, nuclei: int) -> list[Trial]:
        folders = sorted(self.work.test_volumes(nuclei).glob("0*"))
        return [_marked(folder / "image.zarr", folder / "centres.csv", DIAMETER) for folder in folders]


def _marked(image: Any, truth: Any, diameter: Any) -> Trial:
    return Trial(image, diameter, lambda nuclei: bigcount.evaluate(nuclei, truth, diameter=diameter).overall)


def _trials(volumes: Iterable[RealVolume]) -> list[Trial]:
    return [Trial(volume.image, volume.diameter, volume.score) for volume in volumes]


def sources(*, complete: bool = True, kind: str = "nuclei") -> dict[str, list[Trial]]:
    trials = defaultdict(list)
    for volume in real_volumes(kind).values():
        if volume.complete == complete:
            trials[volume.source] += _trials([volume])
    return trials


def _cell(*results: Evaluation) -> str:
    return f"{fmean(r.overall.f1 for r in results):.3f}, {fmean(r.mape for r in results):.1%}"


def _by_source(columns: list[str], score: Callable[[list[Trial]], list[Evaluation]]) -> Rows:
    yield ["F1, MAPE", "True nuclei", *columns]
    scored = {source: score(trials) for source, trials in sources().items()}
    for source, results in scored.items():
        yield [source, results[0].overall.true, *map(_cell, results)]
    yield ["**Mean over sources**", "", *(f"**{_cell(*column)}**" for column in zip(*scored.values(), strict=True))]
    for source, trials in sources(complete=False).items():
        results = score(trials)
        yield [f"{source}, recall only", results[0].overall.true, *(f"{r.overall.recall:.3f}" for r in results)]


_METHODS = ["gan", "watershed", "objects"]


def given(bench: Bench) -> Rows:
    """Real volumes, diameter given"""
    return _by_source(_METHODS, bench.methods)


def estimated(bench: Bench) -> Rows:
    """Real volumes, no option"""
    return _by_source(_METHODS, functools.partial(bench.methods, estimate=True))


def tissue(bench: Bench) -> Rows:
    """Hard tissue"""
    yield ["", "True nuclei", "No option", "Diameter given"]
    for complete in (True, False):
        for source, trials in sources(complete=complete, kind="hard").items():
            results = [bench.run(trials, estimate=estimate) for estimate in (True, False)]
            cells = map(_cell, results) if complete else (f"{r.overall.recall:.3f}" for r in results)
            yield [f"{source}: {'F1, MAPE' if complete else 'recall'}", results[0].overall.true, *cells]


def warnings(bench: Bench) -> Rows:
    """Warnings, with diameters from 0.4 to 2.5 times the truth"""
    yield ["Volumes", "Counts over 25% off", "With a warning", "Counts within 5%", "With a warning"]
    real = [trial for kind in ("nuclei", "hard") for trials in sources(kind=kind).values() for trial in trials]
    simulated = [_marked(*next(cases.volumes(name))) for name in cases.CASES]
    for name, trials in {"Real": real, "Simulated": simulated}.items():
        verdicts = []
        for trial, factor in itertools.product(trials, _WRONG_DIAMETERS):
            with contextlib.suppress(bigcount.BigcountError):  # a nucleus of under one plane is refused
                diameter = np.multiply(trial.diameter, factor)
                result = bench.count(trial.image, spacing=1, diameter=diameter, model=bench.model)
                score = trial.score(result.nuclei)
                verdicts.append((abs(score.extra - score.missed) / score.true, bool(result.summary["warnings"])))
        errors, warned = np.array(verdicts).T
        groups = (warned[errors > 0.25], warned[errors <= 0.05])
        yield [name, *(cell for group in groups for cell in (len(group), f"{group.mean():.0%}"))]


def synthetic(bench: Bench) -> Rows:
    """Ten volumes of 64 × 128 × 128 painted by a SpCycleGAN"""
    yield ["F1, MAPE", *_METHODS]
    for nuclei, look in PAINTED_AFTER.items():
        yield [f"{nuclei} nuclei, painted after {look}", *map(_cell, bench.methods(bench.painted(nuclei)))]


def whole(bench: Bench) -> Rows:
    """Whole nuclei on the labelled real volumes of grades A and B"""
    rules, methods = ("mutual", "overlap"), ("gan", "watershed")
    yield ["Object F1", "True nuclei", *(f"{method}, {rule}" for method in methods for rule in rules)]
    pairs = defaultdict(lambda: defaultdict(list))
    for volume in real_volumes().values():
        if volume.grade in "AB" and (truth := volume.folder / "labels.tif").exists():
            for method in methods:
                model = bench.model if method == "gan" else None
                found = bench.count(
                    volume.image, spacing=1, diameter=volume.diameter, method=method, model=model, labels=True
                )
                for source in (volume.source, "All pooled"):
                    pairs[source][method] += [found.labels, truth]
    pairs["All pooled"] = pairs.pop("All pooled")
    for source, by_method in pairs.items():
        scores = [bigcount.evaluate(*by_method[m], rule=rule, spacing=1).overall for m in methods for rule in rules]
        yield [source, scores[0].true, *(f"{score.f1:.3f}" for score in scores)]


def faces(bench: Bench) -> Rows:
    """Simulated tissue that goes on beyond the faces"""
    yield ["Size in nuclei", "Centred inside", "Found of those", "Counted", "Counted inside the guard zone"]
    for shape in ((36, 144, 144), (72, 144, 144), (192, 192, 192)):
        scene = bigcount.simulate(np.random.default_rng(5), shape, cases.DIAMETER)
        result = bench.count(scene.as_uint16(), diameter=cases.DIAMETER, model=bench.model)
        score = bigcount.evaluate(result, scene.centres).overall
        inner = (abs(scene.centres + 0.5 - np.divide(shape, 2)) < np.divide(shape, 2) - cases.DIAMETER).all(axis=1)
        bias = result.summary["unbiased"]["count"] / inner.sum() - 1
        errors = [f"{error:+.1%}" for error in (score.count_error, bias)]
        yield [show(np.divide(shape, cases.DIAMETER)), score.true, f"{score.recall:.1%}", *errors]


def hard(bench: Bench) -> Rows:
    """Simulated difficulties"""
    yield ["F1, MAPE", *_METHODS]
    for name in cases.CASES:
        yield [name, *map(_cell, bench.methods([_marked(*volume) for volume in cases.volumes(name)]))]


def recipes(bench: Bench) -> Rows:
    """Other recipes for the counter"""
    yield ["F1, MAPE", "Real, diameter given", *(f"{nuclei} painted nuclei" for nuclei in PAINTED_AFTER)]
    paper = bench.work.paper_counter()
    for name, options in {
        "1,200 steps with the adversarial loss": {"model": bench.work.short_counter(adversarial=True)},
        "1,200 steps without it": {"model": bench.work.short_counter(adversarial=False)},
        "The paper's preset, T = 45": {"model": paper},
        "The paper's preset, T = 55": {"model": paper, "threshold": 55.5 / 255},
        "The paper's preset, T = 110": {"model": paper, "threshold": 110.5 / 255},
    }.items():
        real = [bench.run(trials, **options) for trials in sources().values()]
        yield [name, _cell(*real), *(_cell(bench.run(bench.painted(nuclei), **options)) for nuclei in PAINTED_AFTER)]


def spcyclegan(bench: Bench) -> Rows:
    """SpCycleGAN"""
    yield ["", "Overlap", "F1", "Shift", "Stripes"]
    yield ["With the spatial loss", *painting.measure(bench.work.painter(256), bench.count)]
    yield ["Without it", *painting.measure(bench.work.painter(256, spatial_weight=0), bench.count)]
    yield ["Each slice normalised alone", *painting.measure(bench.work.painter(256), bench.count, slice_by_slice=True)]


def adapt(bench: Bench) -> Rows:
    """Four minutes of adapt on one core, scored on all volumes of the source"""
    yield ["Adapted to", "F1, MAPE before", "After", "Extra and missed before", "After"]
    rows = [(name, name, sources()[real_volumes()[name].source]) for name in ADAPTED_TO]
    rows.append((f"{PAINTED_AFTER[64]}, scored on the 64 painted nuclei", PAINTED_AFTER[64], bench.painted(64)))
    for title, name, trials in rows:
        results = [bench.run(trials, model=model) for model in (None, bench.work.adapted(name))]
        yield [title, *map(_cell, results), *(f"{r.overall.extra} + {r.overall.missed}" for r in results)]


TABLES = {
    table.__name__: table
    for table in (given, estimated, tissue, warnings, whole, synthetic, hard, faces, recipes, spcyclegan, adapt)
}
