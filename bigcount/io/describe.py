"""What bigcount sees in a source, whether or not it could count it."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigcount.errors import BigcountError
from bigcount.geometry import Shape
from bigcount.io.image import Scene, to_micrometres
from bigcount.io.selection import Source, channel_names, require_volume, restate_axes, size_along, spatial_shape
from bigcount.io.sources import find_sources, open_source
from bigcount.io.volume import refusing_damage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Description:
    name: str
    shape: Shape
    dtype: str
    spacing_um: tuple[float | None, ...]  #: z, y, x; None on an axis where it is unknown
    channels: tuple[str, ...]  #: one that has no name goes by its index
    timepoints: int
    label: str  #: what selects it among several
    well: str | None
    scene: str | None
    axes: tuple[tuple[str, int], ...]  #: the letter and size of each axis that is longer than one, as stored
    levels: tuple[Shape, ...]
    problem: str | None  #: why it cannot be counted as it is

    def to_json(self) -> dict[str, Any]:
        fields = {key: getattr(self, key) for key in ("name", "shape", "dtype", "spacing_um", "channels", "timepoints")}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}


def describe(source: Any, *, axes: str | None = None) -> list[Description]:
    """Describe each image in a file, a folder, a URL or an array, without reading its voxels.

    >>> describe(np.zeros((2, 8, 16, 16)), axes="tzyx")[0].timepoints
    2
    """
    found = find_sources([source]) if isinstance(source, str | os.PathLike) else []
    described: list[Description] = []
    errors: list[BigcountError] = []
    for each in found if found[1:] else [source]:
        with _noting(errors):
            for scene in (opened := open_source(each)).scenes:
                with _noting(errors):
                    described.append(_describe(opened, scene, axes))
    if not described:
        raise errors[0]
    for passed in errors:
        logger.warning("Passed over: %s", passed)
    return described


@contextlib.contextmanager
def _noting(errors: list[BigcountError]) -> Iterator[None]:
    try:
        yield
    except BigcountError as error:
        errors.append(error)


def _describe(source: Source, scene: Scene, axes: str | None) -> Description:
    with refusing_damage(name := source.title(scene)):
        image = restate_axes(name, scene.open(), axes)
    level, problem = image.levels[image.level], None
    try:
        require_volume("It", image, image.level)
    except BigcountError as error:
        problem = str(error)
    return Description(
        name=name,
        shape=spatial_shape(image, image.level),
        dtype=np.dtype(level.array.dtype).name,
        spacing_um=tuple(map(to_micrometres, level.steps)),
        channels=tuple(channel_names(image)),
        timepoints=size_along(image, "t"),
        label=scene.label,
        well=scene.well,
        scene=scene.name,
        axes=tuple((axis, int(size)) for axis, size in zip(image.axes, level.array.shape, strict=True) if size != 1),
        levels=tuple(spatial_shape(image, each) for each in range(len(image.levels))),
        problem=problem,
    )
