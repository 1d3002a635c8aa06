"""Run a bigcount command, and tell how long its threads spend in each stage.

    python -m benchmarks.speed.suite.stages TIMES.json ARGUMENT...

A thread looks at the others' stacks fifty times a second, so bigcount runs unchanged.
"""

import json
import pkgutil
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType

#: All that the suite knows of bigcount's code: modules, and after a colon single functions or classes of one.
#: A thread is in the stage of its innermost frame that is listed.
PLACES = {
    "bigcount.io.volume": "read",
    "bigcount.resample": "resample",
    "bigcount.counting.lighting": "resample",
    "bigcount.counting.predict": "generator",
    "bigcount.counting.cores": "components",
    "bigcount.counting.cores:merge_seams": "merge",
    "bigcount.counting.cores:_join": "merge",
    "bigcount.counting.lighting:Stripes": "other",
    "bigcount.counting.predict:nuclei_among": "merge",
    "bigcount.counting.count:make_table": "merge",
    "bigcount.results.table": "merge",
    "bigcount.blockwise.checkpoint:Journal": "write",
    "bigcount.io.tables": "write",
    "bigcount.counting.count:count_volume": "other",
    "bigcount.blockwise.task": "other",
    "bigcount.blockwise.run": None,  # the main thread waits here
}
#: These come first, since they take in whatever they call.
WHOLE = {
    "importlib._bootstrap": "start-up",
    "bigcount.blockwise.cluster": "start-up",
    "bigcount.counting.calibration.survey:find_spots": "survey",
    "bigcount.counting.calibration.survey:spread_over": "survey",
    "bigcount.counting.calibration.detections": "survey",
    "bigcount.counting.sensitivity": "report",
    "bigcount.report.thumbnails": "report",
    "bigcount.report.volume": "report",
}
STAGES = ("start-up", "survey", "read", "resample", "generator", "components", "merge", "write", "report", "other")
_GLANCE_SECONDS = 0.02


def require_places() -> None:
    """Exit if a listed place no longer exists, since its time would go to another stage unnoticed."""
    for place in PLACES | WHOLE:
        module, _, name = place.partition(":")
        try:
            pkgutil.resolve_name(f"{module}:{name}")
        except (AttributeError, ModuleNotFoundError):
            sys.exit(f"There is no {place}; correct the tables in {__file__}.")


def stage_of(frame: FrameType | None) -> str | None:
    """Return the stage of a thread whose innermost frame this is, or None if it only waits."""
    names = []
    while frame:
        module = frame.f_globals.get("__name__")
        names += [f"{module}:{frame.f_code.co_qualname.partition('.')[0]}", module]
        frame = frame.f_back
    is_task = "bigcount.blockwise.task" in names
    listed = [name for name in names if name in PLACES and not (is_task and name == "bigcount.blockwise.run")]
    if listed and not PLACES[listed[0]] and "importlib._bootstrap" not in names:
        return None
    return next((WHOLE[name] for name in names if name in WHOLE), PLACES[listed[0]] if listed else None)


def main() -> None:
    spent, ended = Counter(), threading.Event()

    def watch() -> None:
        last = time.perf_counter()
        while not ended.wait(_GLANCE_SECONDS):
            passed, last = (now := time.perf_counter()) - last, now
            for stage in map(stage_of, sys._current_frames().values()):
                spent[stage] += passed

    path = Path(sys.argv.pop(1))
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    from bigcount_cli import main as cli

    cli.main()
    ended.set()
    watcher.join()
    path.write_text(json.dumps({stage: round(spent[stage], 2) for stage in STAGES}))


if __name__ == "__main__":
    main()
