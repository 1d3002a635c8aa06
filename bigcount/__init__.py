"""Count the nuclei in 3D fluorescence volumes of any size."""

import importlib
from typing import TYPE_CHECKING

from bigcount.errors import BigcountError

if TYPE_CHECKING:
    from bigcount.auditing.outcome import Audit, AuditPage
    from bigcount.auditing.pipeline import draw_audit, score_audit
    from bigcount.converting.pipeline import convert
    from bigcount.counting.api import count, count_all, forecast
    from bigcount.counting.batch import Batch
    from bigcount.counting.pipeline import Result
    from bigcount.evaluation.pipeline import evaluate
    from bigcount.evaluation.scores import Evaluation
    from bigcount.io.describe import describe
    from bigcount.io.exports import export
    from bigcount.registration.applying import warp
    from bigcount.registration.mapping import map_points
    from bigcount.registration.pipeline import Registration, register
    from bigcount.training.adapt import adapt
    from bigcount.training.counter import train_counter
    from bigcount.training.spcyclegan import train_spcyclegan
    from bigcount.training.synth import synthesise

__all__ = [
    "Audit",
    "AuditPage",
    "Batch",
    "BigcountError",
    "Evaluation",
    "Registration",
    "Result",
    "adapt",
    "convert",
    "count",
    "count_all",
    "describe",
    "draw_audit",
    "evaluate",
    "export",
    "forecast",
    "map_points",
    "register",
    "score_audit",
    "synthesise",
    "train_counter",
    "train_spcyclegan",
    "warp",
]
__version__ = "0.1.0"

# torch and dask take seconds to import, so they wait until they are needed.
_HOMES = {
    "Audit": "auditing.outcome",
    "AuditPage": "auditing.outcome",
    "Batch": "counting.batch",
    "Evaluation": "evaluation.scores",
    "Registration": "registration.pipeline",
    "Result": "counting.pipeline",
    "adapt": "training.adapt",
    "convert": "converting.pipeline",
    "count": "counting.api",
    "count_all": "counting.api",
    "describe": "io.describe",
    "draw_audit": "auditing.pipeline",
    "evaluate": "evaluation.pipeline",
    "export": "io.exports",
    "forecast": "counting.api",
    "map_points": "registration.mapping",
    "register": "registration.pipeline",
    "score_audit": "auditing.pipeline",
    "synthesise": "training.synth",
    "train_counter": "training.counter",
    "train_spcyclegan": "training.spcyclegan",
    "warp": "registration.applying",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"bigcount.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'bigcount' has no attribute {name!r}")
