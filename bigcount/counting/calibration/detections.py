"""Try the generator on windows of a volume. What it finds there, and how surely, drives calibration and verdict."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import get_backend
from bigcount.blockwise.run import Runner
from bigcount.counting.lighting import Lighting, Stripes
from bigcount.counting.predict import CONTRAST_STEP, Prediction, level_of, nuclei_among, predict
from bigcount.geometry import Box, Lengths, Reader, nearest_voxels, reader_of
from bigcount.io.volume import Volume
from bigcount.networks.model import CELL, HEADS, OUTPUT_ZERO, Model
from bigcount.resample import Resampling, regrid

#: All in the input's voxels and intensities. ``blank`` is the value that may fill a margin of its window, and
#: ``beside_blanks`` the share of its surroundings that is exactly that or 0.
DETECTION = np.dtype(
    [("window", object), ("place", float, 3), ("extent", float, 3)]
    + [(name, float) for name in ("score", "confidence", "ground", "contrast", "blank", "beside_blanks")]
)
Detections = NDArray[np.void]

_DOUBTFUL, _SURE = 2.0, 5.0  # logits of lying in a nucleus, between which confidence rises from 0 to 1
_DEEPER = 2.0  # how those logits grow with the logarithm of a nucleus's size
_CONVINCING = 0.4  # mean confidence
_DIMMEST = 0.02  # of a window's greatest relief: the least that is taken for its nuclei's contrast
_MARGIN = 0.02  # of a window; its lowest value may be a margin's if it fills more
_RESOLUTION = 1e-6  # of the ground; smaller differences are float32's rounding
_AROUND = 0.8 * np.array([(0, y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x])  # extents from a centre


@dataclass(frozen=True)
class Trial:
    """One way to show a window to the generator, and to read its answer."""

    diameter: Lengths  #: in voxels
    contrast: float | None = None  #: of a typical nucleus; by default, that of the window's brighter places
    blanks: tuple[float, ...] = ()  #: values that are no data
    least_contrast: float = 0.0  #: of a nucleus
    threshold: float | None = None  #: by default, the model's
    is_inverted: bool = False


@dataclass(frozen=True)
class Sampler:
    """Runs trials on the workers' CPUs, whatever the device, so that all devices arrive at one calibration."""

    runner: Runner
    volume: Volume
    model: Model
    stripes_along: int | None = None  #: the axis of stripes that are removed

    @property
    def spacing(self) -> Lengths:
        """The voxel size in µm, or ones where it is unknown."""
        return self.volume.spacing_um or (1, 1, 1)

    def run(self, windows: Sequence[Box], trials: Sequence[Trial]) -> list[Detections]:
        """Return what each trial finds in all windows."""
        return self.run_each([(trial, windows) for trial in trials])

    def run_each(self, trials: Sequence[tuple[Trial, Sequence[Box]]]) -> list[Detections]:
        """Return what each trial finds in its own windows."""
        wanted = defaultdict(list)
        for trial, windows in trials:
            for window in windows:
                wanted[window].append(trial)
        stripes = Stripes(self.volume.shape, self.stripes_along)
        pieces = (((window, each), [stripes.source(window)]) for window, each in wanted.items())
        done = self.runner.map(self.volume, functools.partial(_try_all, self.model, stripes), pieces)
        found = {window: by_trial for (window, _), by_trial in done}
        return [join(found[window][trial] for window in windows) for trial, windows in trials]


def join(parts: Iterable[Detections]) -> Detections:
    """Concatenate any number of arrays of detections."""
    return np.concatenate([np.empty(0, DETECTION), *parts])


def are_sure(found: Detections) -> bool:
    """Tell whether the generator is so sure of its detections that noise or clutter cannot have made them."""
    return bool(found["confidence"].sum() > _CONVINCING * (len(found) + 1))


def evidence(found: Detections) -> float:
    """Sum the light of sure detections, so that neither many specks nor a dim clump outweigh nuclei."""
    light = found["contrast"] * found["extent"].prod(axis=1)
    return float((found["confidence"] ** 2 * light).sum() * len(found) / (len(found) + 2))


def apart_from(found: Detections, others: Detections) -> Detections:
    """Return the detections whose centres lie in none of the ``others``, and that hold none of their centres."""
    offsets = (found["place"][:, None] - others["place"]) / np.maximum(found["extent"][:, None], others["extent"])
    return np.asarray(found[((offsets**2).sum(axis=2) > 0.5**2).all(axis=1)])


def _try_all(model: Model, stripes: Stripes, piece: tuple[Box, list[Trial]], read: Reader) -> dict[Trial, Detections]:
    """Count a window as a volume of its own. Trials share the steps in which they do not differ."""
    window, trials = piece
    source, backend, settings = stripes.source(window), get_backend("cpu"), model.config
    read = reader_of(read(source), source)
    voxels = read(window)
    some = voxels[::2, ::3, ::3]
    lowest = np.fmin.reduce(some, axis=None)
    blank = float(lowest) if np.isfinite(lowest) and (some == lowest).mean() > _MARGIN else 0.0
    if stripes.axis is not None:
        voxels = stripes.removed(read, (blank,))(window)

    @functools.lru_cache(1)
    def resampled(scale: Resampling) -> NDArray[np.float32]:
        return regrid(voxels, scale.model_shape, scale.blanks)

    @functools.lru_cache(1)
    def predicted(
        scale: Resampling, contrast: float | None, is_inverted: bool
    ) -> tuple[Prediction, Lighting, float] | None:
        image, whole = resampled(scale), Box.of(scale.model_shape)
        image = np.where(np.isfinite(image), -image, image) if is_inverted else image
        lighting = Lighting.of(backend, image)
        if contrast:
            lighting = lighting.limited(backend, contrast)
        else:
            relief = np.r_[lighting.relief(backend), 0]
            contrast = max(2 * float(np.quantile(relief, 0.98)), _DIMMEST * float(relief.max()))
            if contrast <= _RESOLUTION * abs(lighting.ground).max():
                return None
            lighting = lighting.limited(backend, contrast, 1 / _DIMMEST)
        drawn = predict(
            backend, model, image, lighting, contrast, seen=whole, block=whole, shape=whole.shape, outlines=True
        )
        return drawn, lighting, contrast

    def detect(trial: Trial) -> Detections:
        scale = Resampling.fit(window.shape, trial.diameter, settings.diameter, CELL)
        scale = replace(scale, blanks=trial.blanks)
        if not (result := predicted(scale, trial.contrast, trial.is_inverted)):
            return join([])
        (prediction, lighting, contrast), shape = result, scale.model_shape
        level = level_of(trial.threshold or settings.threshold)
        cores = prediction.cores(backend, level, shape).cores
        cores = nuclei_among(cores, settings, shape, level, trial.least_contrast / contrast)
        found, centres = np.empty(len(cores.peaks), DETECTION), nearest_voxels(cores.centres, 0, shape)
        if not len(found):
            return found
        places, logits = scale.to_input(cores.centres), prediction.inside(backend)[*centres.T] - float(OUTPUT_ZERO)
        found["window"], found["place"], found["score"] = window, places + window.start, cores.peaks / 255
        sizes = cores.means[:, :3] * HEADS["sizes"].step
        logits = logits * HEADS["inside"].step - _DEEPER * sizes.mean(axis=1)
        found["confidence"] = np.interp(logits, (_DOUBTFUL, _SURE), (0, 1)) ** 2
        found["extent"] = np.exp(sizes) * settings.diameter * scale.step
        found["ground"] = lighting.ground[*(centres // CELL).T]
        found["contrast"] = cores.means[:, 3] * CONTRAST_STEP * contrast
        around = nearest_voxels(places[:, None] + found["extent"][:, None] * _AROUND, 0, window.shape)
        found["blank"], values = blank, voxels[*np.moveaxis(around, -1, 0)]
        found["beside_blanks"] = ((values == 0) | (values == blank)).mean(axis=1)
        return found

    return {trial: detect(trial) for trial in trials}
