"""Time every command, and its library call in a process that has its libraries, on a small and on a large input."""

import argparse
import json
import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import bigcount
from benchmarks.common import timing
from benchmarks.common.doc_tables import figure, seconds, table
from benchmarks.speed.samples import DIAMETER, Samples
from bigcount import CycleRecipe, Recipe
from bigcount.text import show

#: What the input is, the command's arguments, and the same as a call.
Trial = tuple[str, list[object], Callable[[], object]]
_SIZES = {
    "small": {"shape": (128, 128, 128), "points": 1000, "sections": 6, "pairs": 1, "steps": 2},
    "large": {"shape": (256, 768, 768), "points": 2_000_000, "sections": 48, "pairs": 10, "steps": 40},
}


def info(given: Samples, out: Path) -> Trial:
    return f"{show(given.shape)} TIFF", ["info", given.tiff], lambda: bigcount.describe(given.tiff)


def convert(given: Samples, out: Path) -> Trial:
    return f"{show(given.shape)} TIFF", ["convert", given.tiff, out], lambda: bigcount.convert(given.tiff, out)


def count(given: Samples, out: Path, *flags: str, **options: object) -> Trial:
    words = ["count", given.volume, "-o", out, *flags]
    return f"{show(given.shape)} zarr", words, lambda: bigcount.count(given.volume, out=out, **options)


def synth(given: Samples, out: Path) -> Trial:
    words = ["synth", "--volumes", given.pairs, "-o", out]
    return f"{given.pairs} × 128³", words, lambda: bigcount.synthesise(out, volumes=given.pairs)


def train_counter(given: Samples, out: Path) -> Trial:
    words = ["train", "counter", "--steps", given.steps, "-o", out]
    return f"{given.steps} steps", words, lambda: bigcount.train_counter(out, Recipe(steps=given.steps))


def train_spcyclegan(given: Samples, out: Path) -> Trial:
    recipe = CycleRecipe(steps=given.steps)
    words = ["train", "spcyclegan", given.volume, "--diameter", DIAMETER, "--steps", given.steps, "-o", out]
    return (
        f"{given.steps} steps",
        words,
        lambda: bigcount.train_spcyclegan(given.volume, out, recipe, diameter=DIAMETER),
    )


def evaluate_points(given: Samples, out: Path) -> Trial:
    pair = (given.results, given.marked)
    return f"{given.points:,} points", ["evaluate", *pair], lambda: bigcount.evaluate(*pair)


def evaluate_labels(given: Samples, out: Path, rule: str) -> Trial:
    pair = (given.labelled, given.labelled / "labels.ome.zarr")
    return (
        f"{show(given.shape)} labels",
        ["evaluate", *pair, "--rule", rule],
        lambda: bigcount.evaluate(*pair, rule=rule),
    )


def audit(given: Samples, out: Path) -> Trial:
    shutil.copytree(given.labelled, out, ignore=shutil.ignore_patterns("*.zarr", "*.files"))
    return f"{show(given.shape)} zarr", ["audit", out], lambda: bigcount.draw_audit(out)


def audit_table(given: Samples, out: Path) -> Trial:
    shutil.copytree(given.results, out)
    return f"{given.points:,} points on a blank zarr", ["audit", out], lambda: bigcount.draw_audit(out)


def export(given: Samples, out: Path, to: str) -> Trial:
    shutil.copytree(given.results, out)
    return f"{given.points:,} points", ["export", out, "--to", to], lambda: bigcount.export(out, to)


def register(given: Samples, out: Path) -> Trial:
    sections, reference = given.phantom / "sections", given.phantom / "references"
    words = ["register", sections, "--reference", reference, "-o", out]
    return f"{given.sections} sections of 256²", words, lambda: bigcount.register(sections, out, reference=reference)


def map_points(given: Samples, out: Path) -> Trial:
    pair, out = (given.registered, given.section_points), out.with_suffix(".csv")
    words = ["map-points", *pair, "--to", "volume", "-o", out]
    return f"{given.points:,} points", words, lambda: bigcount.map_points(*pair, "volume", out=out)


_WIDE = ("--diameter", str(DIAMETER))
COMMANDS: dict[str, Callable[[Samples, Path], Trial]] = {
    "info": info,
    "convert": convert,
    "count": count,
    "count --diameter": lambda *given: count(*given, *_WIDE, diameter=DIAMETER),
    "count --diameter --labels": lambda *given: count(*given, *_WIDE, "--labels", diameter=DIAMETER, labels=True),
    "synth": synth,
    "train counter": train_counter,
    "train spcyclegan": train_spcyclegan,
    "evaluate": evaluate_points,
    "evaluate --rule centre": lambda *given: evaluate_labels(*given, "centre"),
    "evaluate --rule overlap": lambda *given: evaluate_labels(*given, "overlap"),
    "evaluate --rule mutual": lambda *given: evaluate_labels(*given, "mutual"),
    "audit": audit,
    "audit, of a blank image": audit_table,
    "export --to napari": lambda *given: export(*given, "napari"),
    "export --to fiji": lambda *given: export(*given, "fiji"),
    "register": register,
    "map-points": map_points,
}


def measure(name: str, given: Samples, repeats: int, *, warm_up: bool) -> dict:
    def once(way: Callable[[Trial], object]) -> object:
        with tempfile.TemporaryDirectory(dir=given.cache) as folder:
            return way(COMMANDS[name](given, Path(folder, "out")))

    def call(trial: Trial) -> tuple[float, float]:
        start, before = time.perf_counter(), time.process_time()
        trial[2]()
        return time.perf_counter() - start, time.process_time() - before

    runs = [once(lambda trial: timing.bigcount(*trial[1])) for _ in range(repeats)]
    wall, cpu = zip(*[once(call) for _ in range(warm_up + repeats)][warm_up:], strict=True)
    return {
        "name": name,
        "input": once(lambda trial: trial[0]),
        "command": timing.summarise(*runs) | {"cpu_seconds": round(min(run.cpu_seconds for run in runs), 2)},
        "call": timing.spread(wall) | {"cpu_seconds": round(min(cpu), 2)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", default=[""], help="those that begin so; by default, all")
    parser.add_argument("--sizes", nargs="+", choices=list(_SIZES), default=list(_SIZES))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[2] / "build" / "speed" / "cache")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    logging.getLogger("bigcount").setLevel(logging.ERROR)
    rows = []
    for name in (name for name in COMMANDS if name.startswith(tuple(args.commands))):
        for size in args.sizes:
            row = measure(name, Samples(args.cache, size, **_SIZES[size]), args.repeats, warm_up=size == args.sizes[0])
            print(json.dumps(row), file=sys.stderr)
            command, call = row["command"], row["call"]
            rows.append(
                [
                    f"`{name.partition(',')[0]}`",
                    row["input"],
                    seconds(command),
                    seconds(call),
                    figure(command["peak_gib"]),
                ]
            )
    print(table(("Command", "Input", "Command, s", "Library call, s", "Command's peak GiB"), rows))


if __name__ == "__main__":
    main()
