"""Count a simulated volume, whose true count is known."""

from pathlib import Path

from bigcount.counting.api import count
from bigcount.synthetic.scene import simulate
from bigcount.text import Progress

_SHAPE, _DIAMETER = (64, 160, 160), 11


def run_demo(out: Path | None = None, *, progress: Progress = False) -> tuple[int, int]:
    """Count a simulated volume of dense tissue, and return the number found and the true number."""
    scene = simulate(0, _SHAPE, _DIAMETER, margin=2)
    result = count(scene.as_uint16(), diameter=_DIAMETER, out=out, progress=progress)
    return result.count, len(scene.centres)
