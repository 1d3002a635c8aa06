"""The paper's counter: a generator draws a distance map, and each of its cores is a nucleus."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from bigcount.backend import Array, Backend
from bigcount.blockwise.run import Runner
from bigcount.blockwise.tiling import USUAL_BLOCK_VOXELS, choose_tile
from bigcount.counting.calibration import Calibration
from bigcount.counting.calibration.contrast import DarkNucleiError, sample_nuclei
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.diameter import refine
from bigcount.counting.calibration.verdict import judge
from bigcount.counting.cores import NO_BLOCK_CORES, BlockCores, Cores
from bigcount.counting.foreground import ForegroundMask, bounding_boxes
from bigcount.counting.lighting import REACH, Lighting, Stripes
from bigcount.counting.methods import Method
from bigcount.counting.predict import LEVELS, Prediction, level_of, nuclei_among, predict, predict_in_floats
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Reader, Shape, as_lengths, reader_of
from bigcount.io.volume import Volume
from bigcount.measuring.labels import LabelGrowth, pack_votes
from bigcount.networks.model import CELL, HEADS, OUTPUT_ZERO, Intensity, Model
from bigcount.resample import Resampling, read_resampled, reading_bytes, slabs
from bigcount.results.result import MethodInfo
from bigcount.text import Bar

if TYPE_CHECKING:
    from bigcount.counting.options import Options

_BY_VOTES = LabelGrowth(OUTPUT_ZERO, 4, follows_votes=True)
# Without votes: labels that end at this level of the widened map have the volume of simulated nuclei.
_SURFACE, _FARTHEST = 37, 0.5  # of 255; and the most diameters from a core
_FAR_OUTSIDE = OUTPUT_ZERO // 2  # a byte of the map of what lies inside nuclei
_LAYER_BYTES, _CORE_BYTES = 12, 18  # for each voxel: while the generator runs, and while cores are found
_SAME_CENTRE = 0.35  # diameters; the parts of a broken core vote for one place, and the smallest nuclei lie 0.5 apart
_USUAL_THRESHOLD = 0.4
_SHIFTS = np.linspace(-0.2, 0.2, 9)  # of the threshold, for the report's curve
_PAPER = "Han et al., “Nuclei counting in microscopy images with three dimensional generative adversarial networks”"
_SHRINKS = 3  # input voxels in a model voxel, from which resampling costs little beside reading


@dataclass(frozen=True)
class Gan(Method):
    """The learned counter, fitted to one volume."""

    INFO = MethodInfo(
        "learned counter",
        "The volume was resampled to a fixed nucleus size, and a 3D convolutional network ({weights}) predicted a "
        f"distance map, after {_PAPER}. Touching nuclei were parted by the centres that it predicted. "
        "Each 26-connected component of the map above {threshold} was one nucleus if its centre lay inside the volume, "
        "except for specks, faint ones, and the smaller of two with one centre.",
        runs_network=True,
    )
    SAMPLED_CELL = 52, 4

    model: Model
    stripes: Stripes
    foreground: ForegroundMask
    intensity: Intensity
    contrast: float  #: a typical nucleus's height over its surroundings, in the input's intensities
    least_contrast: float  #: of a nucleus; what is fainter is texture

    @classmethod
    def check_threshold(cls, threshold: float) -> None:
        if not (isinstance(threshold, float | np.floating) and 0.01 <= threshold <= 0.99):
            raise BigcountError(f"--threshold must lie between 0.01 and 0.99, not {threshold!r}.")

    @classmethod
    def calibrate(
        cls, runner: Runner, volume: Volume, options: Options, diameter: Lengths | None, sampler: Callable[[], Sampler]
    ) -> Calibration:
        assert diameter
        assert options.model
        tried, threshold = sampler(), options.threshold or options.model.config.threshold
        with Bar(options.progress, "Sampling intensities", unit=" windows") as bar:
            sample = sample_nuclei(tried, diameter, bar.advance)
        is_given = not options.estimates_diameter
        if sample and is_given and (refined := refine(tried, sample)):
            with contextlib.suppress(DarkNucleiError):  # holes of the other size
                sample = sample_nuclei(tried, refined, lambda _: None) or sample
        fitted = sample.trial.diameter if sample else diameter
        own = threshold if options.model.config.votes else tried.model.config.threshold
        warnings = tuple(judge(tried, sample, fitted, own, is_given=is_given))
        if not sample:
            return Calibration(diameter, threshold, warnings=warnings, has_nuclei=False)
        levels = sample.intensity, sample.trial.contrast or 0, sample.trial.least_contrast, sample.trial.blanks
        return Calibration(diameter, threshold, *levels, fitted, tried.stripes_along, warnings)

    @classmethod
    def fit(cls, shape: Shape, calibration: Calibration, options: Options) -> Self:
        diameter, model = calibration.fitted_voxels or calibration.diameter_voxels, options.model
        assert diameter
        assert model
        assert calibration.intensity
        grid = replace(Resampling.fit(shape, diameter, model.config.diameter, CELL), blanks=calibration.blanks)
        # The foreground is sought in the input, so that background need not be resampled, unless that is cheaper.
        searched = grid.model_shape if math.prod(grid.step) >= _SHRINKS else shape
        foreground = ForegroundMask.fit(searched, grid.model_shape, model.config.diameter, calibration.contrast)
        threshold, stripes = options.threshold or model.config.threshold, Stripes(shape, calibration.stripes_along)
        levels = calibration.intensity, calibration.contrast, calibration.least_contrast
        return cls(grid, threshold, model, stripes, foreground, *levels)

    @property
    def tile(self) -> Shape:
        return choose_tile(self.grid.model_shape, self.grid.step, CELL)

    @property
    def usual_block(self) -> int:
        # Larger blocks waste less on halos and on chunks that they share.
        return USUAL_BLOCK_VOXELS * (3 if self.model.config.votes else 2) // 2

    @property
    def growth(self) -> LabelGrowth:
        config = self.model.config
        return _BY_VOTES if config.votes else LabelGrowth(_SURFACE, _FARTHEST * config.diameter, is_widened=True)

    @property
    def same_centre(self) -> Lengths | None:
        config = self.model.config
        return as_lengths(np.multiply(self.grid.step, _SAME_CENTRE * config.diameter)) if config.votes else None

    def source(self, block: Box) -> Box:
        return self.stripes.source(self._input(block))

    def memory(self, block: Box, itemsize: int) -> int:
        seen, config = self._seen(block), self.model.config
        reading = itemsize * self._input(block).size
        if self._resamples_first:
            reading = reading_bytes(self.grid, seen, itemsize)
        reading += self.stripes.memory(self._input(block), itemsize)
        drawing = _LAYER_BYTES * block.size + 2 * seen.size
        if not config.votes:
            drawing = 3 * block.size + config.bytes_per_voxel * Box.of(self.tile).grow(config.halo).size
        # Below the usual threshold, cores fill ever more of a block.
        cores = round(_CORE_BYTES * min(max(_USUAL_THRESHOLD / self.threshold, 1), 6)) * block.size
        return 4 * seen.size + max(reading, drawing, cores)

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        if not (prediction := self.predict(backend, block, read, outlines=mapped)):
            return NO_BLOCK_CORES
        body = _body(backend, prediction) if mapped else None
        return prediction.cores(backend, level_of(self.threshold), self.grid.model_shape, body)

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        rule = self.model.config, self.grid.model_shape, level_of(self.threshold)
        return (nuclei_among(cores, *rule, self.least_contrast / self.contrast) for cores in batches)

    def nearby_thresholds(self, calibration: Calibration) -> list[float]:
        return [t for t in (self.threshold + _SHIFTS.round(2)).tolist() if t == self.threshold or 0.02 < t < 0.98]

    def align(self, box: Box) -> Box:
        return box.snap((CELL,) * 3 if self.model.config.votes else self.tile)

    def sweep(self, backend: Backend, block: Box, read: Reader, thresholds: list[float]) -> Iterator[BlockCores]:
        drawn = self.predict(backend, block, read)  # which serves all thresholds
        return (
            drawn.cores(backend, level_of(t), self.grid.model_shape) if drawn else NO_BLOCK_CORES for t in thresholds
        )

    def predict(self, backend: Backend, block: Box, read: Reader, *, outlines: bool = False) -> Prediction | None:
        """Run the generator on the foreground of a block of whole cells, or return None if it has none."""
        seen, source = self._seen(block), self._input(block)
        read = self.stripes.removed(read, self.grid.blanks)
        if self._resamples_first:
            image = read_resampled(backend, read, self.grid, seen)
            wanted = self.foreground.near(backend, reader_of(image, seen), block)
        else:
            read = reader_of(backend.xp.asarray(read(source)), source)
            wanted = self.foreground.near(backend, read, block)
            image = None if wanted is False else read_resampled(backend, read, self.grid, seen)
            del read  # which frees the voxels
        if wanted is False:
            return None
        # On average, a layer computes half of the halo.
        margin = self.model.config.halo // 2
        boxes = [Box.of(block.shape)] if wanted is True else bounding_boxes(backend, wanted, margin)
        parts = [box.shift(block.start) for box in boxes]
        if self.model.config.votes:
            lighting, shape = Lighting.of(backend, image).limited(backend, self.contrast), self.grid.model_shape
            prediction = predict(
                backend, self.model, image, lighting, self.contrast,
                seen=seen, block=block, shape=shape, parts=parts, outlines=outlines,
            )  # fmt: skip
        else:
            tiles = [t for t in block.snap(self.tile).split(self.tile) if any(t.intersect(p).size for p in parts)]
            prediction = predict_in_floats(
                backend, self.model, image, self.intensity, seen=seen, block=block, tiles=tiles
            )
        if wanted is not True:
            prediction.distance[...] *= wanted.view(np.uint8)
            if outlines and prediction.heads:
                prediction.heads["inside"][...] *= _folded(wanted)
        return prediction

    @property
    def _resamples_first(self) -> bool:
        return self.foreground.cells.input_shape != self.grid.input_shape

    def _input(self, block: Box) -> Box:
        """Return the input voxels that a block needs, before any are added for stripes."""
        source = self.grid.source(self._seen(block))
        return source if self._resamples_first else source.hull(self.foreground.source(block))

    def _seen(self, block: Box) -> Box:
        """Return a block with its halo, on the model's grid."""
        halo = self.model.config.halo + (CELL + REACH if self.model.config.votes else 0)
        seen = block.grow(halo).snap((CELL,) * 3).intersect(Box.of(self.grid.model_shape))
        return seen.hull(self.foreground.source(block)).snap((CELL,) * 3) if self._resamples_first else seen


def _body(backend: Backend, prediction: Prediction) -> Array:
    """Return a block's map as ``measuring.labels`` describes it, without its cores."""
    xp = backend.xp
    if not prediction.heads:
        return xp.asarray(LEVELS)[prediction.distance]
    inside = prediction.inside(backend)
    body, block = xp.zeros(inside.shape, np.uint32), prediction.block
    for slab in slabs(block, backend.batch_voxels):
        part = inside[slab.within(block)]
        # Only the bytes near an outline matter to it, and zeros take no room on the disk.
        near = xp.nonzero(part > _FAR_OUTSIDE)
        ways = prediction.votes([along + start for along, start in zip(near, slab.start, strict=True)])
        votes = pack_votes([xp.rint(way * HEADS["votes"].step).astype(np.int32) for way in ways])
        body[slab.within(block)][near] = votes | part[near]
    return body


def _folded(mask: Array) -> Array:
    """Rearrange a (z, y, x) mask as a head is: (z, y, x) cells, with a channel for each voxel of a cell."""
    z, y, x = (side // CELL for side in mask.shape)
    return mask.view(np.uint8).reshape(z, CELL, y, CELL, x, CELL).transpose(0, 2, 4, 1, 3, 5).reshape(z, y, x, -1)
