"""Score the registration of serial sections, beside elastix (pip install itk-elastix).

phantom    the paper's table of methods by AE, EE, IE and NE
curve      how much of a bowed organ's shape survives without references
fibsem     endpoint error and core-seconds on distorted slices of a real volume
landmarks  landmark error on real sections in different stains
nissl      side views and roughness of a real stack
long       time and memory for a stack of the paper's length
tuning     every elastix recipe that was tried; only if asked for

All but the first two need BIGCOUNT_DATA.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.registration.landmarks import landmarks
from benchmarks.registration.stacks import long, nissl
from benchmarks.registration.truth import curve, fibsem, phantom
from benchmarks.registration.tuning import tuning

PARTS = {part.__name__: part for part in (phantom, curve, fibsem, landmarks, nissl, long, tuning)}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS)[:-1])
    parser.add_argument("-o", "--out", type=Path, help="for the JSON and the side views; by default a temporary folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="curve and fibsem take the first")
    parser.add_argument("--length", type=int, default=580, help="of the long stack")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--no-elastix", dest="elastix", action="store_false")
    args = parser.parse_args()
    parts = set(args.parts)
    if parts - {"phantom", "curve"} and "BIGCOUNT_DATA" not in os.environ:
        parser.error("BIGCOUNT_DATA does not name the third-party data; set it, or pass --parts phantom curve.")
    needs_elastix = "tuning" in parts or (args.elastix and parts & {"phantom", "fibsem", "landmarks"})
    if needs_elastix and not importlib.util.find_spec("itk"):
        parser.error("elastix is not installed; run `pip install itk-elastix`, or pass --no-elastix.")
    args.out = args.out or Path(tempfile.mkdtemp(prefix="bigcount-registration-"))
    return args


def main() -> None:
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            tables = PARTS[name](Path(folder), args)
        print(*tables, sep="\n", flush=True)
        record = {
            "options": vars(args),
            "seconds": round(time.perf_counter() - start, 1),
            "tables": [dataclasses.asdict(table) for table in tables],
        }
        (args.out / f"{name}.json").write_text(json.dumps(record, indent=2, default=str))
    print(f"The figures are in {args.out}.")


if __name__ == "__main__":
    main()
