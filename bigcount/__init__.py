"""Count the nuclei in 3D fluorescence volumes of any size."""

import importlib
from typing import TYPE_CHECKING

from bigcount.errors import BigcountError

if TYPE_CHECKING:
    from bigcount.counting.pipeline import Result, count
    from bigcount.evaluation.pipeline import evaluate
    from bigcount.evaluation.scores import Evaluation

__all__ = ["BigcountError", "Evaluation", "Result", "count", "evaluate"]
__version__ = "0.1.0"

# torch and dask take seconds to import, so they wait until they are needed.
_HOMES = {
    "Evaluation": "evaluation.scores",
    "Result": "counting.pipeline",
    "count": "counting.pipeline",
    "evaluate": "evaluation.pipeline",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"bigcount.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'bigcount' has no attribute {name!r}")
