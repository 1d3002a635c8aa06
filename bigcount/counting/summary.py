"""The part of ``summary.json`` that describes the volume and its count."""

import math
from typing import Any

from bigcount.counting.table import Table
from bigcount.geometry import Box, densities
from bigcount.io.results import FORMAT_VERSION
from bigcount.io.volume import Volume


def describe_count(table: Table, volume: Volume) -> dict[str, Any]:
    spacing_um = table.spacing_um
    return {
        "format_version": FORMAT_VERSION,
        **densities(len(table), math.prod(volume.shape), spacing_um),
        "unbiased": _unbiased(table),
        "input": volume.source,
        "input_path": volume.path and str(volume.path),
        "axes": volume.stated_axes,
        "well": volume.well,
        "scene": volume.scene,
        "timepoint": volume.timepoint,
        "channel": volume.channel,
        "level": volume.level,
        "shape": list(volume.levels[volume.level]),
        "box": [list(span) for span in Box.of(volume.shape).shift(volume.origin).spans],
        "dtype": volume.dtype.name,
        "spacing_um": spacing_um and list(spacing_um),
    }


def _unbiased(table: Table) -> dict[str, Any] | None:
    """Count the centres inside a guard zone of one diameter, as an optical disector does. No face cuts those nuclei."""
    if not table.diameter_voxels:
        return None
    spans = [(math.ceil(d), size - math.ceil(d)) for d, size in zip(table.diameter_voxels, table.shape, strict=True)]
    inner = Box.spanning(spans)
    return densities(table.count_in(inner), inner.size, table.spacing_um) if inner.size else None
