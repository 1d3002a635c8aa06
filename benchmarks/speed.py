"""Time the whole `bigcount count` command beside a scikit-image watershed, on the same volume and cores."""

import argparse
import json
import math
import tempfile
from pathlib import Path

from timing import count, in_turns, python, ratio
from volumes import write_dense_volume

from bigcount.blockwise.resources import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[512] * 3, help="multiples of 128")
    parser.add_argument("--diameter", type=float, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave the watershed out")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        volume = f"{folder}/volume.zarr"
        true = write_dense_volume(Path(volume), tuple(args.shape), args.diameter)
        given = (volume, "--diameter", args.diameter)
        commands = {"bigcount": lambda: count(*given, "--device", args.device)}
        if not args.no_peer:
            commands["watershed"] = lambda: python(
                Path(__file__).with_name("watershed.py"), *given, "--workers", usable_cores()
            )
        timed = in_turns(commands, args.repeats)

    for figures in timed.values():
        figures["megavoxels_per_second"] = round(math.prod(args.shape) / figures["median_seconds"] / 1e6, 1)
    report = {**vars(args), "cores": usable_cores(), "true_count": true, **timed}
    if not args.no_peer:
        report["times_faster"] = ratio(timed, "watershed", "bigcount")
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
