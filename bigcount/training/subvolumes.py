"""Pick the real subvolumes that a SpCycleGAN learns from, on the counter's grid and intensity scale."""

import functools
import logging
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import cKDTree
from torch import Tensor

from bigcount.backend import get_backend
from bigcount.blockwise.cluster import Cluster
from bigcount.counting.calibration.contrast import sample_nuclei
from bigcount.counting.calibration.detections import Sampler
from bigcount.counting.calibration.diameter import find_diameter, sampler_for
from bigcount.counting.options import log_diameter
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, Reader, Shape, as_lengths, as_shape
from bigcount.io.sources import open_volume
from bigcount.io.volume import Volume
from bigcount.networks.model import Model
from bigcount.progress import Progress
from bigcount.resample import Resampling, read_resampled
from bigcount.synthetic.fields import Field, blur
from bigcount.text import show

_MOST_SUBVOLUMES = 16
_DEPTH = 48  # of a subvolume, in model voxels
_LEAST_EXTENT = (1, 2.7, 2.7)  # diameters
_FEWEST_NUCLEI = 20
logger = logging.getLogger("bigcount")


@dataclass(frozen=True)
class Specimen:
    """What synthetic masks must have in common with a real volume, on the counter's grid."""

    diameter: float
    step: Lengths  #: voxels of this grid in one of the microscope's, at least 1
    blur_z: float  #: σ, in diameters, by which its images are smoother along z than in the plane
    fill: float  #: share of the tissue that is nuclei
    nuclei_per_voxel: float  #: in the subvolumes, tissue or not

    def __post_init__(self) -> None:
        sizes = 2 <= self.diameter <= 64 and min(self.step) >= 1 and 0 <= self.blur_z <= 1
        if not (sizes and 0 < self.fill < 1 and self.nuclei_per_voxel > 0):
            raise ValueError("specimen out of range")


@dataclass(frozen=True)
class Subvolume:
    slices: Tensor  #: (z, channels, y, x)
    centres: NDArray[np.float64]  #: (n, 3): about where its nuclei are


@dataclass(frozen=True)
class Sample:
    subvolumes: list[Subvolume]
    specimen: Specimen


def pick_subvolumes(
    volume: Volume,
    model: Model,
    side: int,
    *,
    diameter: PerAxis | None = None,
    spacing: PerAxis | None = None,
    progress: Progress = False,
) -> Sample:
    """Take the boxes, up to ``side`` model voxels wide, in which the calibration met most nuclei."""
    volume = volume.with_spacing(spacing)
    too_empty = f"{volume.name} is too empty to learn from"
    with Cluster("cpu").start() as runner:
        lengths = find_diameter(sampler_for(runner, volume, model), progress=progress) if diameter is None else diameter
        diameter_voxels = log_diameter(volume, lengths, is_estimated=diameter is None)
        extent = np.divide(volume.shape, diameter_voxels)
        if (extent < _LEAST_EXTENT).any():
            raise BigcountError(
                f"{volume.name} is too small to learn from: it spans {show(extent.round(1))} nuclei and needs "
                f"{show(_LEAST_EXTENT)}; give a larger volume, or check --diameter."
            )
        if not (calibration := sample_nuclei(Sampler(runner, volume, model), diameter_voxels, lambda _: None)):
            raise BigcountError(f"{too_empty}: nothing stands out from its noise; check --channel and --diameter.")
        scale = Resampling.fit(volume.shape, diameter_voxels, model.config.diameter)
        boxes = _busiest(calibration.found["place"] / scale.step, (_DEPTH, side, side), scale.model_shape)
        pieces = ((box, [scale.source(box)]) for box in boxes)
        images = dict(runner.map(volume, functools.partial(_read, scale), pieces))
        trial = replace(calibration.trial, diameter=as_lengths([model.config.diameter] * 3), blanks=())
        found = (Sampler(runner, open_volume(images[box]), model).run([Box.of(box.shape)], [trial]) for box in boxes)
        centres = {box: each["place"] + box.start for box, (each,) in zip(boxes, found, strict=True)}

    subvolumes = [
        Subvolume(calibration.intensity.apply(torch.tensor(images[box]))[:, None], places - box.start)
        for box, places in centres.items()
        if len(places)
    ]
    # Boxes overlap at the far faces, where a nucleus must not count twice.
    places = np.concatenate(list(centres.values()))
    tree = cKDTree(places)
    places = np.delete(places, tree.query_pairs(2, output_type="ndarray")[:, 1], axis=0)
    if len(places) < _FEWEST_NUCLEI:
        raise BigcountError(
            f"{too_empty}: its fullest parts hold about {len(places)} nuclei and need {_FEWEST_NUCLEI}; "
            "give a volume with more, or check --channel and --diameter."
        )
    logger.info("Learning  from %d subvolumes with about %d nuclei", len(subvolumes), len(places))
    apart = np.median(cKDTree(places).query(places, 2)[0][:, 1]) / model.config.diameter
    specimen = Specimen(
        diameter=model.config.diameter,
        step=as_lengths(np.maximum(1 / np.array(scale.step), 1)),
        blur_z=axial_blur([part.slices[:, 0].numpy() for part in subvolumes], model.config.diameter),
        fill=float(np.clip(0.36 / apart**3, 0.005, 0.5)),  # placed nuclei with this fill lie that far apart
        nuclei_per_voxel=sum(len(part.centres) for part in subvolumes) / (len(subvolumes) * boxes[0].size),
    )
    return Sample(subvolumes, specimen)


def axial_blur(images: list[Field], diameter: float) -> float:
    """Compare gradients along z and in the plane, taking nuclei for Gaussians. Slices alone cannot show this."""
    smooth = [blur(image, [0.12 * diameter] * 3) for image in images]
    z, y, x = (np.mean([np.square(np.diff(image, axis=axis)).mean() for image in smooth]) for axis in range(3))
    return float(0.2 * np.sqrt(np.clip((y + x) / (2 * z + 1e-12) - 1, 0, 6)))


def _busiest(places: NDArray[np.float64], cell: Shape, shape: Shape) -> list[Box]:
    sides = np.minimum(cell, shape)
    starts = Counter(map(as_shape, np.minimum(places // sides * sides, shape - sides)))
    return sorted(Box(start, as_shape(start + sides)) for start, _ in starts.most_common(_MOST_SUBVOLUMES))


def _read(scale: Resampling, box: Box, read: Reader) -> NDArray[np.float32]:
    return np.asarray(read_resampled(get_backend("cpu"), read, scale, box))
