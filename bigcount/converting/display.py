"""The colours and the ranges of intensity with which a viewer first shows the channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_COLOURS = ("00FFFF", "FF00FF", "FFFF00", "00FF00", "FF0000", "0000FF")
_SAMPLE_VOXELS = 2**16
_PERCENTILES = (0.1, 99.9)


@dataclass(frozen=True)
class Window:
    """The extremes of some voxels, and the same without outliers. The default is that of no voxels."""

    least: float = math.inf
    start: float = math.inf
    end: float = -math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, voxels: NDArray[Any]) -> "Window":
        # From every plane, since a thin stack may have one in focus. An odd stride follows no pattern of the sensor.
        stride = math.isqrt(voxels.size // _SAMPLE_VOXELS) | 1
        sample = voxels[:, ::stride, ::stride].astype(float)
        sample = sample[np.isfinite(sample)]
        if not sample.size:
            return cls()
        start, end = np.percentile(sample, _PERCENTILES, method="nearest").tolist()
        finite = np.isfinite(voxels) if voxels.dtype.kind == "f" else True
        return cls(
            float(voxels.min(initial=start, where=finite)), start, end, float(voxels.max(initial=end, where=finite))
        )

    def __or__(self, other: "Window") -> "Window":
        """Take the wider of each end, so that tissue in a mostly empty volume is not shown saturated."""
        least, start = min(self.least, other.least), min(self.start, other.start)
        return Window(least, start, max(self.end, other.end), max(self.most, other.most))


def omero(names: Sequence[str | None], windows: Sequence[Window], dtype: np.dtype[Any]) -> dict[str, Any]:
    channels = []
    for index, (name, window) in enumerate(zip(names, windows, strict=True)):
        colour = _COLOURS[index % len(_COLOURS)] if len(names) > 1 else "FFFFFF"
        label = {} if name is None else {"label": name}
        channels.append({**label, "color": colour, "active": True, "window": _describe(window, dtype)})
    return {"omero": {"channels": channels, "rdefs": {"model": "color" if len(names) > 1 else "greyscale"}}}


def _describe(window: Window, dtype: np.dtype[Any]) -> dict[str, float]:
    start, end = (window.start, window.end) if window.start < window.end else (window.least, window.most)
    if not start < end:
        start, end = sorted((0.0, start if start and math.isfinite(start) else 1.0))
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (window.least, window.most)
    return {"min": min(least, start), "max": max(most, end), "start": start, "end": end}
