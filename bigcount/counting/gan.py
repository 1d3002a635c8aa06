"""The paper's counter: a generator draws a distance map, and each of its cores is a nucleus."""

from dataclasses import dataclass

from bigcount.backend import Backend
from bigcount.blockwise.run import Reader
from bigcount.blockwise.tiling import choose_tile
from bigcount.counting.calibrate import Calibration
from bigcount.counting.components import BlockCores, Cores, find_cores
from bigcount.counting.intensity import Intensity
from bigcount.counting.plan import Plan
from bigcount.counting.predict import predict, seen_from
from bigcount.counting.scale import Scale
from bigcount.geometry import Box, Shape
from bigcount.io.volume import Volume
from bigcount.networks.weights import Model


def plan_gan(volume: Volume, calibration: Calibration, model: Model, threshold: float | None) -> Plan:
    threshold = float(threshold or model.settings.threshold)
    scale = Scale.fit(volume.shape, calibration.diameter_voxels, model.settings.diameter)
    tile = choose_tile(scale.model_shape, scale.step, model.generator.stride)
    intensity = calibration.intensity
    finder = _Gan(model, scale, intensity, tile, threshold) if intensity else None
    return Plan(scale, tile, threshold, intensity, finder)


@dataclass(frozen=True)
class _Gan:
    model: Model
    scale: Scale
    intensity: Intensity
    tile: Shape
    threshold: float

    def source(self, block: Box) -> Box:
        return self.scale.source(seen_from(block, self.model, self.scale))

    def find(self, backend: Backend, block: Box, read: Reader) -> BlockCores:
        distance = predict(
            backend, read, block, model=self.model, scale=self.scale, intensity=self.intensity, tile=self.tile
        )
        return find_cores(backend, distance, int(self.threshold * 255), block, self.scale.model_shape)

    def accept(self, cores: Cores) -> Cores:
        return cores.select(cores.sizes >= self.model.settings.min_core)
