"""Count the nuclei in 3D fluorescence volumes of any size."""

import importlib
from typing import TYPE_CHECKING

from bigcount.errors import BigcountError

if TYPE_CHECKING:
    from bigcount.counting.pipeline import Result, count
    from bigcount.evaluation.pipeline import evaluate
    from bigcount.evaluation.scores import Evaluation
    from bigcount.training.adapt import adapt
    from bigcount.training.counter import train_counter
    from bigcount.training.spcyclegan import train_spcyclegan
    from bigcount.training.synth import synthesise

__all__ = [
    "BigcountError",
    "Evaluation",
    "Result",
    "adapt",
    "count",
    "evaluate",
    "synthesise",
    "train_counter",
    "train_spcyclegan",
]
__version__ = "0.1.0"

# torch and dask take seconds to import, so they wait until they are needed.
_HOMES = {
    "Evaluation": "evaluation.scores",
    "Result": "counting.pipeline",
    "adapt": "training.adapt",
    "count": "counting.pipeline",
    "evaluate": "evaluation.pipeline",
    "synthesise": "training.synth",
    "train_counter": "training.counter",
    "train_spcyclegan": "training.spcyclegan",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"bigcount.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'bigcount' has no attribute {name!r}")
