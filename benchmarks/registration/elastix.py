"""Pairwise registration by elastix, which needs ``pip install itk-elastix``."""

import functools
import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.registration.common import read_grey


@dataclass(frozen=True)
class Recipe:
    """An affine stage and a B-spline stage. The defaults are the plain recipe that tuning starts from."""

    grid: float = 48  #: the finest spacing of control points, in pixels
    levels: int = 3
    affine_iterations: int = 250  #: at each level; 0 leaves the stage out
    iterations: int = 500
    samples: int = 2048
    metric: str = "AdvancedMattesMutualInformation"
    bins: int = 32
    bending: float = 0  #: the weight of the bending energy
    moving_blur: float = 0  #: σ in pixels
    fixed_blur: float = 0
    inverted: bool = False  #: negate the moving image, as correlation needs where the contrast is reversed
    centred: bool = False  #: start with a rigid stage from matched centres of mass, with the background made dark

    def __str__(self) -> str:
        changes = [f"{name} {value}" for name, value in vars(self).items() if value != getattr(Recipe, name)]
        return ", ".join(changes) or "plain"


def register_pairs(pairs: Sequence[tuple[Path, Path]], recipe: Recipe, workers: int) -> tuple[np.ndarray, float]:
    """For each (fixed, moving), find the (dy, dx) for which moving(p + d(p)) matches fixed(p).

    Also return the mean core-seconds a pair. They leave out loading ITK, reading, resampling and writing, which
    favours elastix.
    """
    fields, seconds = zip(*_pool(workers).map(functools.partial(_register, recipe), pairs), strict=True)
    return np.array(fields), float(np.mean(seconds))


@functools.cache
def _pool(workers: int) -> ProcessPoolExecutor:
    """One for all parts, since ITK takes many seconds to load."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def _register(recipe: Recipe, pair: tuple[Path, Path]) -> tuple[np.ndarray, float]:
    import itk

    fixed, moving = map(read_grey, pair)
    itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(1)  # its threads cost core-seconds
    moving = 255 - moving if recipe.inverted else moving
    images = [
        itk.image_from_array(_prepare(image, blur, recipe))
        for image, blur in ((fixed, recipe.fixed_blur), (moving, recipe.moving_blur))
    ]
    parameters = itk.ParameterObject.New()
    for transform, changes in _stages(recipe):
        stage = parameters.GetDefaultParameterMap(transform, recipe.levels)
        if "GridSpacingSchedule" in stage:
            del stage["GridSpacingSchedule"]  # so that the grid halves at each level
        for name, value in changes.items():
            stage[name] = [str(each) for each in (value if isinstance(value, list) else [value])]
        parameters.AddParameterMap(stage)
    method = itk.ElastixRegistrationMethod.New(*images, parameter_object=parameters, log_to_console=False)
    start = time.process_time()
    method.Update()
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        found = method.GetTransformParameterObject()
        field = itk.transformix_deformation_field(images[1], found, output_directory=folder, log_to_console=False)
    return np.moveaxis(itk.array_from_image(field), -1, 0)[::-1], seconds


def _prepare(image: np.ndarray, blur: float, recipe: Recipe) -> np.ndarray:
    if recipe.centred:
        image = np.maximum(np.percentile(image, 90) - image, 0)
    return ndimage.gaussian_filter(image, blur).astype(np.float32)


def _stages(recipe: Recipe) -> list[tuple[str, dict]]:
    common = {
        "Metric": recipe.metric,
        "NumberOfHistogramBins": recipe.bins,
        "NumberOfSpatialSamples": recipe.samples,
        "WriteResultImage": "false",
    }
    linear = common | {"MaximumNumberOfIterations": recipe.affine_iterations}
    spline = common | {"MaximumNumberOfIterations": recipe.iterations, "FinalGridSpacingInPhysicalUnits": recipe.grid}
    if recipe.bending:
        spline |= {"Metric": [recipe.metric, "TransformBendingEnergyPenalty"], "Metric1Weight": recipe.bending}
    else:
        spline |= {"Registration": "MultiResolutionRegistration"}
    centring = {"AutomaticTransformInitialization": "true", "AutomaticTransformInitializationMethod": "CenterOfGravity"}
    return [
        *([("rigid", linear | centring)] if recipe.centred else []),
        *([("affine", linear)] if recipe.affine_iterations else []),
        ("bspline", spline),
    ]
