"""A library call prints nothing, and leaves its process as it found it. Each test has a process of its own."""

import subprocess
import sys

import numpy as np
import pytest
from phantoms import balls, scattered

SHAPE = (16, 32, 48)
SETTINGS = """
import copy, gc, logging, os, signal, sys, threading, warnings
import dask, distributed, numpy as np, torch
import bigcount

count, image = bigcount.count, np.load("image.npy")
torch.set_num_threads(3)


def settings():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        "warnings filters": list(warnings.filters),
        **{
            f"logger {name}": (each.level, each.propagate, each.disabled, [(one, one.level) for one in each.handlers])
            for name, each in loggers.items()
            if isinstance(each, logging.Logger)
        },
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "dask": copy.deepcopy(dask.config.config),
        "environment": dict(os.environ),
        "torch": (torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled()),
        "numpy": (np.geterr(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)),
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout, sys.stderr),
    }


def is_importing():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return bool(frame)


def add_filter(*item, append, add=warnings._add_filter):
    add(*item, append=append)
    if is_importing():
        imported.append(item)


imported, warnings._add_filter = [], add_filter
before = settings()
assert count(image, device="cpu", out="out").count == 6
after = settings()
for state in before, after:
    state["warnings filters"] = [item for item in state["warnings filters"] if item not in imported]
for name in before:
    if after[name] != before[name]:
        print(name, "was", before[name], "and is", after[name])
"""
WITHOUT_TORCH = """
import sys
import numpy as np
import bigcount

for method in "watershed", "objects":
    bigcount.count(np.load("image.npy"), diameter=10, method=method, device="cpu", labels=True, out=method)
result = bigcount.load("watershed")
assert result.count == 6
bigcount.export(result, "napari")
bigcount.evaluate(result, "objects")
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("script", [SETTINGS, WITHOUT_TORCH], ids=["changes no setting", "imports no torch"])
@pytest.mark.slow
def test_the_library_is_silent_and(tmp_path, script):
    np.save(tmp_path / "image.npy", balls(SHAPE, scattered(SHAPE, jitter=1)))
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", ""), run.stdout + run.stderr
