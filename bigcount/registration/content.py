"""What the volume holds: the type, channels and spacing that its sections have in common."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bigcount.errors import BigcountError
from bigcount.registration.section import RGB, Section

logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Content:
    dtype: np.dtype[Any]
    channels: tuple[str | None, ...]
    is_labels: bool = False

    @classmethod
    def of(cls, sections: Sequence[Section | None], is_labels: bool = False) -> "Content":
        """Grey goes with colour, and colour with colour and alpha. Other channels must agree in number."""
        present = list(filter(None, sections))
        first = {len(section.channels): section for section in reversed(present)}
        if len(first) == 1:
            channels = present[0].channels
            for section in present:
                if section.channels != channels and set(section.channels) == set(channels):
                    raise BigcountError(
                        f"{section.name} has its channels in another order than {present[0].name}; "
                        "save every section with the same order."
                    )
        elif all(count == 1 or section.channels[:3] == RGB for count, section in first.items()):
            channels = RGB
        else:
            few, many = first[min(first)], first[max(first)]
            raise BigcountError(
                f"{many.name} has {len(many.channels)} channels and {few.name} has {len(few.channels)}; "
                "save every section with the same channels."
            )
        dtypes = {section.dtype: section.name for section in reversed(present)}
        dtype = np.result_type(*dtypes)
        if len(dtypes) > 1 and not is_labels:
            kinds = " and ".join(f"{name} is {kind}" for kind, name in reversed(dtypes.items()))
            logger.warning("%s; the volume is %s, and their values are not rescaled.", kinds, dtype)
        return cls(dtype, channels, is_labels)

    @property
    def is_colour(self) -> bool:
        return self.channels[:3] == RGB

    def conform(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Give a section's (channel, y, x) the volume's type and channels."""
        count = len(self.channels)
        return np.broadcast_to(pixels[:count].astype(self.dtype, copy=False), (count, *pixels.shape[1:]))


def stated_spacing(sections: Sequence[Section | None]) -> tuple[float | None, ...]:
    """Return the median of what the files say along z, y and x, in µm."""
    along = zip(*(section.spacing_um for section in sections if section), strict=True)
    return tuple(statistics.median_low(known) if (known := list(filter(None, sizes))) else None for sizes in along)
