"""Gather all the channels and time points of each image of a source."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigcount.geometry import Lengths, as_lengths
from bigcount.io.image import Image, Index, Scene, Step, StoredArray, to_micrometres
from bigcount.io.ome_writer import Placement
from bigcount.io.selection import (
    NotAVolumeError,
    Selection,
    Source,
    choose_scenes,
    restate_axes,
    select_volumes,
    size_along,
)
from bigcount.io.volume import StoredVoxels, View, Volume, refusing_damage

Frame = tuple[int, int]  #: a time point and a channel, as numbered in the output
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Bundle:
    """Frames that share their stored chunks, such as the colours of an RGB plane, and so are read together."""

    frames: tuple[Frame, ...]
    volume: Volume  #: with several frames, its reads have one more axis in front


@dataclass(frozen=True)
class FullImage:
    first: Volume
    timepoints: int
    channels: tuple[str | None, ...]
    placement: Placement
    bundles: tuple[Bundle, ...]


@dataclass(frozen=True)
class _JointView(View):
    others: tuple[tuple[int, ...], ...]  #: ``fixed`` for each frame

    def index(self, part: tuple[slice, ...] = (slice(None),) * 3) -> Index:
        spans = zip(super().index(part), zip(*self.others, strict=True), strict=True)
        return tuple(slice(min(at), max(at) + 1) if len(set(at)) > 1 else own for own, at in spans)

    def read(self, array: Any, index: Index) -> Any:
        kept = [axis for axis, at in enumerate(index) if isinstance(at, slice)]
        held, view = array[index], View("".join(self.axes[axis] for axis in kept), (), self.box)
        places = (np.array(self.others) - np.min(self.others, axis=0))[:, kept].tolist()
        picks = [[slice(None) if a in "zyx" else at for a, at in zip(view.axes, p, strict=True)] for p in places]
        return np.stack([view.read(held, tuple(pick)) for pick in picks])


def gather_images(source: Source, selection: Selection, spacing_um: Lengths | None) -> list[FullImage]:
    """Open the chosen scenes. Unless they were asked for, those without depth are left out, as a count does."""
    images, flat = [], []
    for scene in choose_scenes(source, selection.scenes):
        try:
            images.append(_gather(source, scene, selection, spacing_um))
        except NotAVolumeError as error:
            flat.append(error)
    if flat and (selection.scenes is not None or not images):
        raise flat[0]
    for refusal in flat:
        logger.warning("Left out: %s", refusal)
    return images


def _gather(source: Source, scene: Scene, selection: Selection, spacing_um: Lengths | None) -> FullImage:
    with refusing_damage(source.title(scene)):
        image: Image = restate_axes(source.title(scene), scene.open(), selection.axes)
    asked = range(size_along(image, "c")) if selection.channel is None else [selection.channel]
    series = [select_volumes(source, scene, image, replace(selection, channel=c, axes=None)) for c in asked]
    first = series[0][0]
    level = image.levels[first.level]
    steps = level.steps if spacing_um is None else [None] * 3
    known = spacing_um or [to_micrometres(step) for step in steps]
    scale = as_lengths(length or _without_unit(step) for length, step in zip(known, steps, strict=True))
    volumes = {(t, c): volume for c, channel in enumerate(series) for t, volume in enumerate(channel)}
    return FullImage(
        first=first,
        timepoints=len(series[0]),
        channels=tuple(channel[0].channel for channel in series),
        placement=Placement(scale, tuple(map(bool, known)), first.origin),
        bundles=_bundle(level.array, dict(sorted(volumes.items()))),
    )


def _without_unit(step: Step) -> float:
    """Keep a size whose unit is unknown: it is what tells a reader that the spacing is partial."""
    return abs(step[0]) if step and step[0] and math.isfinite(step[0]) else 1.0


def _bundle(array: Any, volumes: dict[Frame, Volume]) -> tuple[Bundle, ...]:
    if not isinstance(array, StoredArray):
        return tuple(Bundle((frame,), volume) for frame, volume in volumes.items())
    sharing = defaultdict(list)
    for frame, volume in volumes.items():
        sharing[tuple(np.floor_divide(volume.voxels.view.fixed, array.chunks))].append(frame)
    return tuple(Bundle(tuple(group), _join(array, [volumes[frame] for frame in group])) for group in sharing.values())


def _join(array: StoredArray, volumes: Sequence[Volume]) -> Volume:
    first, view = volumes[0], volumes[0].voxels.view
    if len(volumes) == 1:
        return first
    joint = _JointView(view.axes, view.fixed, view.box, tuple(volume.voxels.view.fixed for volume in volumes))
    return replace(first, voxels=StoredVoxels(first.name, array, joint))
