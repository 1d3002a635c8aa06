"""The paper's counter: a generator draws a distance map, and each of its cores is a nucleus."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bigcount.backend import Array, Backend
from bigcount.blockwise.run import Reader
from bigcount.blockwise.tiling import USUAL_BLOCK_VOXELS, choose_tile
from bigcount.counting.background import Relief
from bigcount.counting.components import NO_BLOCK_CORES, BlockCores, Cores
from bigcount.counting.cover import cover
from bigcount.counting.intensity import Intensity
from bigcount.counting.labels.maps import pack_votes
from bigcount.counting.lighting import Lighting
from bigcount.counting.plan import Growth, Measures, Plan
from bigcount.counting.predict import (
    CONTRAST_STEP,
    DISTANCES,
    Prediction,
    level_of,
    predict,
    predict_in_floats,
    seen_from,
)
from bigcount.counting.scale import Scale, read_resampled, reading_bytes, slabs
from bigcount.counting.stripes import Stripes
from bigcount.geometry import Box, Lengths, Shape
from bigcount.networks.distance_only import DistanceGenerator
from bigcount.networks.generator import CELL, HEADS, OUTPUT_ZERO
from bigcount.networks.weights import Model, Settings

_BY_VOTES = Growth(OUTPUT_ZERO, 4, follows_votes=True)
# Without votes: labels that end at this level of the widened map have the volume of simulated nuclei.
_SURFACE, _REACH = 37, 0.5  # of 255; and the most diameters from a core
_FAR_OUTSIDE = OUTPUT_ZERO // 2  # a byte of the map of what lies inside nuclei
_LEVELS = np.rint(255 * DISTANCES).astype(np.uint8)
_LAYER_BYTES, _CORE_BYTES = 12, 18  # for each voxel: while the generator runs, and while cores are found
_USUAL_THRESHOLD = 0.4
_SHRINKS = 3  # input voxels in a model voxel, from which resampling costs little beside reading


def plan_gan(shape: Shape, diameter_voxels: Lengths, measures: Measures, model: Model) -> Plan:
    scale = Scale.fit(shape, diameter_voxels, model.settings.diameter, CELL)
    scale = replace(scale, blanks=tuple(measures.blanks))
    tile = choose_tile(scale.model_shape, scale.step, CELL)
    growth = _BY_VOTES if model.integer else Growth(_SURFACE, _REACH * model.settings.diameter, is_widened=True)
    if not measures.intensity or measures.threshold is None:
        return Plan(scale, tile, None, growth)
    # Relief is sought in the input, so that background need not be resampled, unless that is the cheaper way.
    grid = scale.model_shape if math.prod(scale.step) >= _SHRINKS else shape
    relief = Relief.fit(grid, scale.model_shape, model.settings.diameter, measures.contrast)
    brightness = measures.intensity, measures.contrast, measures.least_contrast
    finder = Gan(model, scale, Stripes(shape, measures.stripes_along), *brightness, relief, tile, measures.threshold)
    # Larger blocks waste less on halos and on chunks that they share.
    return Plan(scale, tile, finder, growth, block_voxels=USUAL_BLOCK_VOXELS * (3 if model.integer else 2) // 2)


def nuclei_among(cores: Cores, settings: Settings, shape: Shape, level: int, least_contrast: float) -> Cores:
    """Keep the cores that are centred within a volume, are no specks, and rise well above their ``level``.

    Peaks become 255 for a distance of 1. The cores of a voting generator also need ``least_contrast``, as a share of a
    typical nucleus's.
    """
    keep = ((cores.centres >= -0.5) & (cores.centres < np.subtract(shape, 0.5))).all(axis=1)
    keep &= (cores.sizes >= settings.min_core) & (cores.peaks > level + settings.min_rise / HEADS["distance"].step)
    keep &= (cores.means[:, 3:] * CONTRAST_STEP > least_contrast).all(axis=1)
    return replace(cores, peaks=_LEVELS[cores.peaks]).select(keep)


@dataclass(frozen=True)
class Gan:
    """The ``Finder`` of the learned counter."""

    model: Model
    scale: Scale
    stripes: Stripes
    intensity: Intensity
    contrast: float
    least_contrast: float
    relief: Relief
    tile: Shape
    threshold: float

    def source(self, block: Box) -> Box:
        return self.stripes.source(self._input(block))

    def memory(self, block: Box, itemsize: int) -> int:
        seen, generator = self._seen(block), self.model.generator
        reading = itemsize * self._input(block).size
        if self._resamples_first:
            reading = reading_bytes(self.scale, seen, itemsize)
        reading += self.stripes.memory(self._input(block), itemsize)
        drawing = _LAYER_BYTES * block.size + 2 * seen.size
        if isinstance(generator, DistanceGenerator):
            drawing = 3 * block.size + generator.bytes_per_voxel * Box.of(self.tile).grow(generator.halo).size
        # Below the usual threshold, cores fill ever more of a block.
        cores = round(_CORE_BYTES * min(max(_USUAL_THRESHOLD / self.threshold, 1), 6)) * block.size
        return 4 * seen.size + max(reading, drawing, cores)

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        if not (prediction := self.predict(backend, block, read, outlines=mapped)):
            return NO_BLOCK_CORES
        body = _body(backend, prediction) if mapped else None
        return prediction.cores(backend, level_of(self.threshold), self.scale.model_shape, body)

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        rule = self.model.settings, self.scale.model_shape, level_of(self.threshold)
        return (nuclei_among(cores, *rule, self.least_contrast / self.contrast) for cores in batches)

    def predict(self, backend: Backend, block: Box, read: Reader, *, outlines: bool = False) -> Prediction | None:
        """Run the generator where a block of whole cells has relief, or return None if it has none."""
        seen, source = self._seen(block), self._input(block)
        read = self.stripes.removed(read, self.scale.blanks)
        if self._resamples_first:
            image = read_resampled(backend, read, self.scale, seen)
            wanted = self.relief.near(backend, reader_of(image, seen), block)
        else:
            read = reader_of(backend.xp.asarray(read(source)), source)
            wanted = self.relief.near(backend, read, block)
            image = None if wanted is False else read_resampled(backend, read, self.scale, seen)
            del read  # which frees the voxels
        if wanted is False:
            return None
        # On average, a layer computes half of the halo.
        boxes = [Box.of(block.shape)] if wanted is True else cover(backend, wanted, self.model.generator.halo // 2)
        parts = [box.shift(block.start) for box in boxes]
        if self.model.integer:
            lighting, shape = Lighting.of(backend, image).limited(backend, self.contrast), self.scale.model_shape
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
        return self.relief.cells.input_shape != self.scale.input_shape

    def _input(self, block: Box) -> Box:
        source = self.scale.source(self._seen(block))
        return source if self._resamples_first else source.hull(self.relief.source(block))

    def _seen(self, block: Box) -> Box:
        seen = seen_from(block, self.model, self.scale.model_shape)
        return seen.hull(self.relief.source(block)).snap((CELL,) * 3) if self._resamples_first else seen


def _body(backend: Backend, prediction: Prediction) -> Array:
    """Return a block's map as ``labels.maps`` describes it, without its cores."""
    xp = backend.xp
    if not prediction.heads:
        return xp.asarray(_LEVELS)[prediction.distance]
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
    z, y, x = (side // CELL for side in mask.shape)
    return mask.view(np.uint8).reshape(z, CELL, y, CELL, x, CELL).transpose(0, 2, 4, 1, 3, 5).reshape(z, y, x, -1)


def reader_of(voxels: Array, held: Box) -> Reader:
    """Return a reader of any box within ``held``, whose voxels are in memory."""
    return lambda box: voxels[box.within(held)]
