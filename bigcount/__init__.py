"""Count the nuclei in 3D fluorescence volumes of any size."""

from typing import TYPE_CHECKING

from bigcount.errors import BigcountError

if TYPE_CHECKING:
    from bigcount.counting.pipeline import Result, count

__all__ = ["BigcountError", "Result", "count"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # torch and dask take seconds to import, so they wait until they are needed.
    if name in __all__:
        from bigcount.counting import pipeline

        return getattr(pipeline, name)
    raise AttributeError(f"module 'bigcount' has no attribute {name!r}")
