"""The suite's results as the tables of docs/speed.md."""

from collections.abc import Iterator

from benchmarks.common.doc_tables import figure, seconds, table
from benchmarks.common.volumes import Tissue
from benchmarks.speed.suite.limit import limit_seconds
from benchmarks.speed.suite.machine import in_words
from benchmarks.speed.suite.stages import STAGES
from bigcount.text import show

_SPEED = ("Seconds (range)", "Megavoxels a second", "Nuclei a second", "Peak GiB", "F1")


def tables(results: dict) -> str:
    cases = results["cases"].values()
    parts = {
        "Machine": in_words(results["machine"]),
        "Targets": table(("Measure", "Target", "Result", "Verdict"), map(_target, results["targets"])),
        "Cases": table(
            ("Case", "Nuclei", *_SPEED), ([case["title"], f"{case['true_count']:,}", *_speed(case)] for case in cases)
        ),
        "Peers": table(
            ("Case", "Program", "Run on", *_SPEED, "Times bigcount's time"),
            (row for case in cases for row in _peers(case)),
        ),
        "Peers' versions": ", ".join(dict.fromkeys(_versions(results))),
        "Stages": table(
            ("Case", *(stage.capitalize() for stage in STAGES)),
            (
                [case["title"], *(f"{spent[stage]:.1f}" for stage in STAGES)]
                for case in cases
                if (spent := case.get("stage_thread_seconds"))
            ),
        ),
        "The machine's limit": "limit" in results and "\n\n".join(_limit(results)),
        "Large volumes": "\n".join(
            f"{case['title']}: the dry run foretold {figure(case['forecast_seconds'])} s, "
            f"and the same command again takes {figure(case['again_seconds'])} s."
            for case in cases
            if "again_seconds" in case
        ),
    }
    return "\n\n".join(f"### {heading}\n\n{text}" for heading, text in parts.items() if text)


def _target(target: dict) -> list[str]:
    return [target["measure"], target["target"], figure(target["value"]) if target["value"] else "", target["verdict"]]


def _speed(timed: dict) -> list[str]:
    return [
        seconds(timed),
        figure(timed["megavoxels_per_second"]),
        f"{timed['nuclei_per_second']:,.0f}",
        f"{timed['peak_gib']:.2f}",
        "no weights" if timed["f1"] is None else f"{timed['f1']:.3f}",
    ]


def _peers(case: dict) -> Iterator[list[str]]:
    if case["peers"]:
        yield [case["title"], "bigcount", "all", *_speed(case), "1"]
    for peer in case["peers"].values():
        title = peer["title"] + ", network alone" * peer["network_alone"]
        part = "all" if peer["crop"] == case["tissue"]["shape"] else show(peer["crop"])
        yield [case["title"], title, part, *_speed(peer), figure(peer["median_seconds"] / case["median_seconds"])]


def _versions(results: dict) -> Iterator[str]:
    for case in results["cases"].values():
        for peer in case["peers"].values():
            yield from (f"{name} {version}" for name, version in peer["versions"].items())


def _limit(results: dict) -> Iterator[str]:
    limit = results["limit"]
    rates = [
        [name, f"{figure(rate)} G operations a second"] for name, rate in limit["giga_operations_per_second"].items()
    ]
    decoding = ["zstd decoding", f"{figure(limit['decoded_megavoxels_per_second'])} megavoxels a second"]
    needed = ["The generator needs", f"{figure(limit['operations_per_model_voxel'])} operations a voxel of its grid"]
    yield table(("Work", "On all cores"), [decoding, *rates, needed])
    rows = []
    for case in (results["cases"][name] for name in ("dense", "large") if name in results["cases"]):
        tissue, taken = Tissue(**case["tissue"]), case["median_seconds"]
        best, floats = limit_seconds(limit, tissue), limit_seconds(limit, tissue, "float32")
        rows.append([case["title"], *map(figure, (*best, taken, taken / sum(best), taken / sum(floats)))])
    headings = ("Case", "Decoding, s", "Arithmetic, s", "bigcount, s", "Times the limit", "Times the limit in float32")
    yield table(headings, rows)
