"""The speed suite: the whole `bigcount count` command on every case, beside its peers and the machine's limit.

It writes speed.json after each step. At the end it draws speed.png, and prints the tables of docs/speed.md.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.common.volumes import PIECE
from benchmarks.speed.suite.cases import CASES, Case
from benchmarks.speed.suite.limit import measure_limit
from benchmarks.speed.suite.machine import describe_machine
from benchmarks.speed.suite.measure import measure_count, measure_peer, measure_start
from benchmarks.speed.suite.peers import PEERS, interpreter
from benchmarks.speed.suite.plot import plot
from benchmarks.speed.suite.stages import require_places
from benchmarks.speed.suite.tables import tables
from benchmarks.speed.suite.targets import judge
from bigcount.blockwise.task import usable_cores
from bigcount.io.output import replacing

_BUILD = Path(__file__).parents[2] / "build" / "speed"


def main() -> None:
    machine, args = describe_machine(), _arguments()
    require_places()
    cases = _choose(args, machine)
    for folder in (args.out, args.cache):
        folder.mkdir(parents=True, exist_ok=True)
    for case in [CASES["small"], *cases.values()]:
        case.tissue.kept_in(args.cache)
        for name in case.peers.keys() & args.peers:
            interpreter(PEERS[name], args.cache)
    if args.prepare:
        return

    path, failures = args.out / "speed.json", []
    results = (json.loads(path.read_text()) if args.keep else {"cases": {}}) | {"machine": machine}
    for title, step in _steps(results, cases, args):
        start = time.perf_counter()
        try:
            step()
        except ChildProcessError as error:  # the other steps are still worth having
            failures.append(title)
            print(error, file=sys.stderr)
        print(f"{title}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
        _save(results, path)
    if (saved := _save(results, path))["cases"]:
        plot(saved, path.with_suffix(".png"))
    print(tables(saved))
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}.")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=list(CASES), help="by default, all that suit the machine")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="none, if none is named")
    parser.add_argument("--repeats", type=int, help="of each count, in place of its case's 2 or 3")
    parser.add_argument("--whole-watershed", action="store_true", help="run it on all of the large volume")
    parser.add_argument("--max-side", type=int, default=2**20, help=f"cut volumes, for a trial; a multiple of {PIECE}")
    parser.add_argument("--out", type=Path, default=_BUILD, help="for speed.json and speed.png")
    parser.add_argument("--keep", action="store_true", help="keep from speed.json what is not measured again")
    parser.add_argument("--cache", type=Path, default=_BUILD / "cache", help="for volumes and peers' environments")
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")
    return parser.parse_args()


def _choose(args: argparse.Namespace, machine: dict) -> dict[str, Case]:
    suited = [name for name, case in CASES.items() if case.device == "cpu" or machine["gpus"]]
    if machine["cores"] == 2:
        suited.remove("two-workers")  # it would repeat "dense"
    chosen = {}
    for name in suited if args.cases is None else args.cases:
        case = CASES[name]
        crops = {peer: crop for peer, crop in case.peers.items() if peer in args.peers}
        if args.whole_watershed and "watershed" in crops:
            crops["watershed"] = case.tissue.shape
        chosen[name] = replace(case, repeats=args.repeats or case.repeats, peers=crops).cut_to(args.max_side)
    return chosen


def _steps(results: dict, cases: dict[str, Case], args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], None]]]:
    volume, counted = CASES["small"].tissue.kept_in(args.cache)[0], results["cases"]

    def count(name: str) -> None:
        peers = counted[name]["peers"] if name in counted else {}
        counted[name] = measure_count(cases[name], args.cache) | {"peers": peers}

    def compare(name: str, peer: str) -> None:
        counted[name]["peers"][peer] = measure_peer(peer, cases[name], args.cache)

    if not args.keep:
        yield "start", lambda: results.update(start=measure_start(volume))
        yield "limit", lambda: results.update(limit=measure_limit(volume, usable_cores()))
    for name, case in cases.items():
        yield name, functools.partial(count, name)
        for peer in case.peers if name in counted else ():
            yield f"{name}, {peer}", functools.partial(compare, name, peer)


def _save(results: dict, path: Path) -> dict:
    """Return the results as JSON has them."""
    text = json.dumps(results | {"targets": judge(results)}, indent=2) + "\n"
    with replacing(path) as partial:
        partial.write_text(text)
    return json.loads(text)


if __name__ == "__main__":
    main()
