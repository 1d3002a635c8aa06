"""Run the other programs, each in an environment of its own."""

import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import timing
from benchmarks.common.volumes import Tissue
from bigcount.blockwise.task import usable_cores
from bigcount.geometry import Shape

#: What pip installs. torch is named so that Cellpose runs on the same one as bigcount.
ENVIRONMENTS = {
    "dask-image": ("dask-image", "scikit-image", "zarr"),
    "stardist": ("tensorflow-cpu", "stardist", "zarr"),
    "cellpose": ("torch==2.13.0", "cellpose<4", "zarr"),
}


@dataclass(frozen=True)
class Peer:
    title: str
    script: str
    environment: str | None = None  #: by default, the suite's own
    options: tuple[str, ...] = ()


PEERS = {
    "watershed": Peer("scikit-image watershed", "skimage_watershed.py"),
    "dask-image": Peer("dask-image labelling", "dask_image_label.py", "dask-image"),
    "stardist-pretrained": Peer(
        "StarDist 3D, pretrained shape", "stardist_network.py", "stardist", ("--variant", "pretrained")
    ),
    "stardist-advised": Peer("StarDist 3D, advised shape", "stardist_network.py", "stardist", ("--variant", "advised")),
    "cellpose": Peer("Cellpose 3, by planes", "cellpose_network.py", "cellpose"),
}


def interpreter(peer: Peer, cache: Path) -> Path:
    """Return the peer's Python, and install its environment if ``cache`` lacks it."""
    if not peer.environment:
        return Path(sys.executable)
    folder, wanted = cache / peer.environment, ENVIRONMENTS[peer.environment]
    python, record = folder / "bin" / "python", folder / "installed.txt"
    if not record.exists() or tuple(record.read_text().split()) != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True, stdout=sys.stderr)
        record.write_text("\n".join(wanted))
    return python


def run_peer(
    peer: Peer, cache: Path, volume: Path, tissue: Tissue, crop: Shape, repeats: int
) -> tuple[dict, np.ndarray | None]:
    """Return the figures, and the centres found in the crop unless only a network was run.

    The times are for the whole volume: the crop's processor time, scaled by the voxels and shared evenly among all
    cores, and the start-up once.
    """
    script, cores = Path(__file__).parents[1] / "peers" / peer.script, usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        points = Path(folder, "points.npy")
        given = ("--crop", *crop, "--diameter", tissue.diameter, "--cores", cores, "--repeats", repeats)
        run = timing.run(interpreter(peer, cache), script, volume, *given, "--points", points, *peer.options)
        centres = np.load(points) if points.exists() else None
    said, times = json.loads(run.output.splitlines()[-1]), math.prod(tissue.shape) / math.prod(crop)
    credited = ((said["start_up_cpu_seconds"] + times * each) / cores for each in said["crop_cpu_seconds"])
    about = {"title": peer.title, "crop": crop, "network_alone": centres is None}
    return about | timing.summarise(run) | timing.spread(credited) | said, centres
