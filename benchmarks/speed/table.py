"""Time the merge and the table of many nuclei, from simulated block results."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.timing import python
from bigcount.backend import get_backend
from bigcount.blockwise.tiling import Tiling
from bigcount.counting.cores import BlockCores, Cores, find_cores, merge_seams, vertex_grid
from bigcount.geometry import Box
from bigcount.io.output import TABLES, OutputFolder
from bigcount.io.tables import WRITERS
from bigcount.resample import Resampling
from bigcount.results.table import Table, make_rows

_SIDE, _ACROSS, _CORE = 256, 20, 4  # a block's side, its nuclei along each, and a core's side


def simulate(tiling: Tiling) -> tuple[Iterator[tuple[Box, BlockCores]], int]:
    """Return blocks of one pattern, whose cores straddle faces, edges and corners, and the true count."""
    rng = np.random.default_rng(0)
    cells = np.argwhere(np.ones((_ACROSS,) * 3)) * _SIDE // _ACROSS
    starts = cells + rng.integers(-6, 2, cells.shape)
    voxels = (starts[:, None] + np.argwhere(np.ones((_CORE,) * 3))) % _SIDE
    distance = np.zeros((_SIDE,) * 3, np.uint8)
    distance[*voxels.T] = rng.integers(141, 256, voxels.shape[:2]).T
    inner = Box((_SIDE,) * 3, (2 * _SIDE,) * 3)
    pattern = find_cores(get_backend("cpu"), distance, 140, inner, (3 * _SIDE,) * 3)
    seams = np.array(np.unravel_index(pattern.seam_vertices, vertex_grid((3 * _SIDE,) * 3)))

    def blocks() -> Iterator[tuple[Box, BlockCores]]:
        for box in tiling.blocks():
            shift, sums = np.subtract(box.start, inner.start), pattern.cores.sums.copy()
            # The jitter keeps Parquet from gaining by the repetition.
            sums[:, 2:] += (sums[:, 1:2] * (shift + rng.uniform(-0.5, 0.5, (len(sums), 3)))).astype(np.int64)
            vertices = np.ravel_multi_index(seams + shift[:, None], vertex_grid(tiling.shape))
            yield box, BlockCores(Cores(sums, pattern.cores.peaks), vertices, pattern.seam_cores)

    is_cut = (starts < 0) & (starts > -_CORE)  # such a core shows at both faces of the volume
    return blocks(), int((is_cut + tiling.grid).prod(axis=1).sum())


def measure(millions: float, report: Path) -> None:
    side = round((millions * 1e6 / _ACROSS**3) ** (1 / 3))
    grid = (math.ceil(millions * 1e6 / _ACROSS**3 / side**2), side, side)
    shape = tuple(_SIDE * blocks for blocks in grid)
    tiling = Tiling(shape, (_SIDE,) * 3, (_SIDE,) * 3)
    blocks, true = simulate(tiling)
    start = time.perf_counter()
    same, cores = Resampling(shape, shape), merge_seams(blocks, tiling)
    rows = [make_rows(same.to_input(each.centres), each.peaks, each.sizes, None) for each in cores]
    table = Table(rows, shape, (2.0, 1.625, 1.625), (9, 9, 9))
    figures = {"blocks": tiling.block_count, "true_count": true, "merge_seconds": round(time.perf_counter() - start, 1)}
    for kind, name in TABLES.items():
        start = time.perf_counter()
        with OutputFolder(report.parent / "out").locked() as output:
            output.write({name: lambda path, kind=kind: WRITERS[kind](path, table.parts())})
        figures[f"{kind}_seconds"] = round(time.perf_counter() - start, 1)
        figures[f"{kind}_gib"] = round((output.path / name).stat().st_size / 2**30, 2)
        (output.path / name).unlink()
    report.write_text(json.dumps(figures))
    print(len(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 30, 100])
    parser.add_argument("--folder", help="a disk with room for 80 bytes a nucleus")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.report:
        return measure(args.millions[0], args.report)

    for millions in args.millions:  # each in a process of its own, for its own peak of memory
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            report = Path(folder) / "report.json"
            run = python("-m", __spec__.name, "--millions", millions, "--report", report)
            peak = round(run.peak_bytes / 2**30, 2)
            print(json.dumps({"count": run.count, **json.loads(report.read_text()), "peak_gib": peak}), flush=True)
    return None


if __name__ == "__main__":
    main()
