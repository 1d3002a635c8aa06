"""A drawn sample: all that marks are checked and scored against, so that scoring needs no image."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from bigcount.auditing.sampling import Design
from bigcount.geometry import Box, Lengths, Shape, as_lengths, as_shape

FORMAT_VERSION = 1


class Detection(NamedTuple):
    id: int
    z: float
    y: float
    x: float


@dataclass(frozen=True)
class Sample:
    run: str  #: the count's fingerprint
    seed: int
    diameter: Lengths  #: in voxels
    across: Shape  #: boxes along each axis of the volume
    design: Design
    boxes: list[Box]  #: in the order drawn
    ids: list[list[int]]  #: of the detections in each box

    @property
    def name(self) -> str:
        """The same for a sample and all its extensions."""
        drawn = (self.run, self.seed, self.across, self.design.sizes)
        return hashlib.sha256(repr(drawn).encode()).hexdigest()[:16]

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Sample:
        return cls(
            saved["run"],
            saved["seed"],
            as_lengths(saved["diameter"]),
            as_shape(saved["across"]),
            Design(**saved["design"] | {"sizes": tuple(saved["design"]["sizes"])}),
            [Box(as_shape(box["start"]), as_shape(box["stop"])) for box in saved["boxes"]],
            saved["ids"],
        )
