"""Measure, on a small sample of a volume, all that a count must know before its first block.

``survey`` finds where to look, and ``detections`` tries the generator there. From those, ``diameter`` and ``contrast``
tell how large and how bright the nuclei are, and ``verdict`` why the count may be wrong. The baselines need only
``survey``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bigcount.geometry import Lengths
from bigcount.networks.model import Intensity


@dataclass(frozen=True)
class Calibration:
    """The sizes, intensities and threshold that a count uses. With the voxels, they decide its result."""

    diameter_voxels: Lengths | None  #: as given or estimated; None if the method needs none and was given none
    threshold: float | None
    intensity: Intensity | None = None
    contrast: float = 0.0  #: a typical nucleus's height over its own surroundings
    least_contrast: float = 0.0  #: what is fainter is texture
    blanks: tuple[float, ...] = ()  #: values that a mask or a margin has left, and that are no data
    fitted_voxels: Lengths | None = None  #: the diameter that the generator is told, which may correct a given one
    stripes_along: int | None = None  #: the axis of stripes that are removed
    warnings: tuple[str, ...] = ()  #: why the count may be wrong
    has_nuclei: bool = True  #: False if nothing stands out from the noise, and then no block needs to run

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Calibration:
        """Undo ``dataclasses.asdict``, also after a round trip through JSON."""
        tuples: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        return cls(**tuples | {"intensity": values["intensity"] and Intensity(**values["intensity"])})
