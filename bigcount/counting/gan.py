"""The paper's counter: a generator draws a distance map, and each of its cores is a nucleus."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bigcount.backend import Array, Backend
from bigcount.blockwise.run import Reader
from bigcount.blockwise.tiling import USUAL_BLOCK_VOXELS, choose_tile
from bigcount.counting.background import Relief
from bigcount.counting.components import NO_BLOCK_CORES, BlockCores, Cores, find_cores
from bigcount.counting.intensity import Intensity
from bigcount.counting.plan import Growth, Measures, Plan
from bigcount.counting.predict import draw, drawing_bytes, seen_from
from bigcount.counting.scale import Scale, read_resampled, reading_bytes, resampled_slabs, slabs
from bigcount.geometry import Box, Lengths, Shape
from bigcount.networks.weights import Model

# Labels that end at this level of the widened map have the volume of simulated nuclei.
_SURFACE, _REACH = 37, 0.5  # of 255; and the most diameters from a core
_CORE_BYTES = 16  # for each voxel of a block, while its cores are found
_SHRINKS = 3  # input voxels in a model voxel, from which resampling costs little beside reading


def plan_gan(shape: Shape, diameter_voxels: Lengths, measures: Measures, model: Model) -> Plan:
    scale = Scale.fit(shape, diameter_voxels, model.settings.diameter)
    tile = choose_tile(scale.model_shape, scale.step, model.generator.stride)
    growth = Growth(_SURFACE, _REACH * model.settings.diameter, is_widened=True)
    if not measures.intensity or measures.threshold is None:
        return Plan(scale, tile, None, growth)
    # Relief is sought in the input, so that background need not be resampled, unless that is the cheaper way.
    grid = scale.model_shape if math.prod(scale.step) >= _SHRINKS else shape
    relief = Relief.fit(grid, scale.model_shape, model.settings.diameter, measures.intensity, measures.noise)
    finder = _Gan(model, scale, measures.intensity, relief, tile, measures.threshold)
    # Larger blocks waste less on halos and on chunks that they share, and in bytes they take little memory.
    return Plan(scale, tile, finder, growth, block_voxels=USUAL_BLOCK_VOXELS * (3 if model.integer else 2) // 2)


@dataclass(frozen=True)
class _Gan:
    model: Model
    scale: Scale
    intensity: Intensity
    relief: Relief
    tile: Shape
    threshold: float

    def source(self, block: Box) -> Box:
        source = self.scale.source(self._seen(block))
        return source if self._resamples_first else source.hull(self.relief.source(block))

    def memory(self, block: Box, itemsize: int) -> int:
        seen = self._seen(block)
        voxels = 0 if self._resamples_first else itemsize * self.source(block).size
        resampling = 4 * seen.size + reading_bytes(self.scale, seen, itemsize) if self._resamples_first else 0
        return max(voxels + resampling + drawing_bytes(self.model, seen, block, self.tile), _CORE_BYTES * block.size)

    def find(self, backend: Backend, block: Box, read: Reader, *, mapped: bool = False) -> BlockCores:
        distance = self._distance(backend, block, read)
        if distance is None:
            return NO_BLOCK_CORES
        return find_cores(
            backend, distance, int(self.threshold * 255), block, self.scale.model_shape, distance if mapped else None
        )

    def accept(self, batches: Iterable[Cores]) -> Iterator[Cores]:
        return (cores.select(cores.sizes >= self.model.settings.min_core) for cores in batches)

    def _distance(self, backend: Backend, block: Box, read: Reader) -> Array | None:
        seen, source = self._seen(block), self.source(block)
        image: Iterable[tuple[Box, Array]]
        if self._resamples_first:
            whole = read_resampled(backend, read, self.scale, seen)
            wanted = self.relief.near(backend, _reader(whole, seen), block)
            image = ((part, whole[part.within(seen)]) for part in slabs(seen, backend.batch_voxels))
        else:
            read = _reader(backend.xp.asarray(read(source)), source)
            wanted = self.relief.near(backend, read, block)
            image = resampled_slabs(backend, read, self.scale, seen)
            del read  # so that the voxels are freed once they are resampled
        if wanted is False:
            return None
        mask = None if wanted is True else wanted
        return draw(backend, image, seen, block, model=self.model, intensity=self.intensity, tile=self.tile, mask=mask)

    @property
    def _resamples_first(self) -> bool:
        return self.relief.cells.input_shape != self.scale.input_shape

    def _seen(self, block: Box) -> Box:
        seen = seen_from(block, self.model, self.scale)
        return seen.hull(self.relief.source(block)) if self._resamples_first else seen


def _reader(voxels: Array, held: Box) -> Reader:
    return lambda box: voxels[box.within(held)]
