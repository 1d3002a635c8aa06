"""Estimate the size of the nuclei, by asking the model.

The model knows one size. Shown nuclei at that size it draws tall, separate peaks; shown them too large or too
small it draws low, smeared ones. So a few places are resampled under many guesses, and the guess that gives the
sharpest distance map wins.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bigcount.backend import get_backend
from bigcount.blockwise.run import Reader, Runner
from bigcount.counting.components import find_cores
from bigcount.counting.predict import predict
from bigcount.counting.readings import blobs_in, intensity_of
from bigcount.counting.scale import Scale
from bigcount.counting.survey import USUAL_DIAMETER, survey
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Shape, as_lengths, as_shape
from bigcount.io.volume import Volume
from bigcount.networks.weights import Model

#: The nucleus's extent in z and in the plane, each as steps of a third of an octave above one voxel.
Guess = tuple[int, int]

_STEPS_PER_OCTAVE = 3
_WIDTHS = range(6, 20, 2)  # the first guesses in the plane: 4 to 64 voxels
_FLATNESSES = (0, 3, 6, 9)  # and how much less in z: down to an eighth
_LEAST_DEPTH, _LEAST_WIDTH = 1.5, 3  # voxels
_PLACES = (0.4, 0.55, 0.7)  # probes lie around the blobs at these quantiles of contrast
_PROBE_NUCLEI = 5  # the side of a probe, in diameters
_TALL = 153  # 0.6 on the distance map
_BOUNDS = np.array([[0.95], [1.2]])  # the least and the greatest diameter, in widths at half maximum
_CONVINCING, _TOO_VAGUE = 0.07, 0.015  # sharpness; the right size gives about 0.15


@dataclass(frozen=True)
class _Probe:
    """What the model made of one box under one guess."""

    tall: int  #: the sum of the distance map where it is tall
    whole: int  #: its whole sum
    profiles: tuple[NDArray[np.float64], ...]  #: (peaks, n) for z, y and x: the image along a line through each


def estimate_diameter(
    runner: Runner, volume: Volume, model: Model, advance: Callable[[int], object], *, hurry: bool = False
) -> Lengths:
    """Return a typical nucleus's extent in voxels. Nuclei are taken to be as wide in y as in x."""
    blobs = blobs_in(survey(runner, volume, USUAL_DIAMETER, lambda _: None, hurry=hurry))
    if not blobs:
        raise BigcountError(f"{volume.name} is too empty to estimate the size of its nuclei from; pass --diameter.")
    places = [as_shape(blobs.place_at(share)) for share in _PLACES]
    sharpness: dict[Guess, float] = {}
    probes: dict[Guess, list[_Probe]] = {}

    def judge(guesses: list[Guess], model: Model) -> float:
        new = [guess for guess in guesses if guess not in sharpness and _fits(guess, volume.shape)]
        probes.update(_run_probes(runner, volume, model, places, new))
        sharpness.update({guess: _sharpness(probes[guess]) for guess in new})
        advance(len(new))
        return max((sharpness.get(guess, 0) for guess in guesses), default=0)

    # Large guesses read the most, so the search stops as soon as it is past a clear peak.
    peak = 0.0
    for width in _WIDTHS:
        best_here = judge([(width - flatness, width) for flatness in _FLATNESSES], model)
        peak = max(peak, best_here)
        if peak > _CONVINCING and best_here < 0.6 * peak:
            break
    if not sharpness:
        raise BigcountError(f"{volume.name} is too small to estimate the size of its nuclei from; pass --diameter.")

    # The last steps weigh small differences, which the rounding to integers would blur.
    unrounded = replace(model, integer=None)
    first = max(sorted(sharpness), key=sharpness.__getitem__)
    sharpness.clear()
    while True:
        best = max(sorted(sharpness), key=sharpness.__getitem__, default=first)
        around = [(best[0] + z, best[1] + xy) for z, xy in itertools.product((-1, 0, 1), repeat=2)]
        if judge(around, unrounded) <= sharpness[best]:
            break
    if sharpness[best] < _TOO_VAGUE:
        raise BigcountError(f"No size of nucleus stands out in {volume.name}; check --channel, or pass --diameter.")
    near = [guess for guess in around if guess in sharpness]
    centre = np.average(near, axis=0, weights=[sharpness[guess] ** 6 for guess in near])
    # On clean images the model is sure over a wide range of sizes. The width of what it found narrows that down.
    if (widths := _widths(probes[best])).all():
        centre = np.clip(
            centre, *_STEPS_PER_OCTAVE * np.log2(np.maximum(_BOUNDS * widths, (_LEAST_DEPTH, _LEAST_WIDTH)))
        )
    # Rounding keeps the last bits of a convolution, which differ between CPUs, out of the estimate.
    return _lengths(np.rint(centre * 2) / 2)


def _lengths(guess: Iterable[float]) -> Lengths:
    depth, width = (2 ** (steps / _STEPS_PER_OCTAVE) for steps in guess)
    return as_lengths((depth, width, width))


def _fits(guess: Guess, shape: Shape) -> bool:
    depth, width, _ = _lengths(guess)
    return _LEAST_DEPTH <= depth <= min(1.5 * shape[0], 100) and _LEAST_WIDTH <= width <= min(min(shape[1:]) / 1.5, 100)


def _sharpness(probes: list[_Probe]) -> float:
    """Return the share of the distance map that lies in tall peaks, discounted where those are few."""
    peaks = sum(len(probe.profiles[0]) for probe in probes)
    return peaks and sum(p.tall for p in probes) / sum(p.whole for p in probes) * peaks / (peaks + 2)


def _widths(probes: list[_Probe]) -> NDArray[np.float64]:
    """Return the width at half maximum of the mean nucleus, in z and in the plane; 0 where it is flat."""
    widths = []
    for axes in ((0,), (1, 2)):
        lines = [line for probe in probes for axis in axes for line in probe.profiles[axis]]
        profile = np.mean(lines, axis=0) if lines else np.zeros(1)
        outward = (profile + profile[::-1])[len(profile) // 2 :]
        outward = outward[: outward.argmin() + 1]
        half = (outward.max() + outward.min()) / 2
        if (above := np.flatnonzero(outward > half)).size:
            last = above[-1]
            widths.append(2 * (last + (outward[last] - half) / (outward[last] - outward[last + 1])))
        else:
            widths.append(0)
    return np.array(widths)


def _run_probes(
    runner: Runner, volume: Volume, model: Model, places: list[Shape], guesses: list[Guess]
) -> dict[Guess, list[_Probe]]:
    pieces = {(guess, _around(place, guess, volume.shape)) for guess in guesses for place in places}
    done = dict(runner.map(volume, functools.partial(_probe, model), ((p, [p[1]]) for p in pieces)))
    return {guess: [probe for p in sorted(done) if p[0] == guess and (probe := done[p])] for guess in guesses}


def _around(place: Shape, guess: Guess, shape: Shape) -> Box:
    sides = np.minimum(np.ceil(_PROBE_NUCLEI * np.array(_lengths(guess))), shape)
    start = np.clip(place - sides // 2, 0, shape - sides)
    return Box(as_shape(start), as_shape(start + sides))


def _probe(model: Model, piece: tuple[Guess, Box], read: Reader) -> _Probe | None:
    guess, box = piece
    voxels, diameter = read(box), _lengths(guess)
    intensity = intensity_of(voxels, diameter)
    if not intensity:
        return None
    backend = get_backend("cpu")  # on every device, so that all of them arrive at one estimate
    scale = Scale.fit(box.shape, diameter, model.settings.diameter)
    whole = Box.of(scale.model_shape)
    tile = whole.snap((model.generator.stride,) * 3).shape
    distance = predict(
        backend, lambda part: voxels[part.slices], whole, model=model, scale=scale, intensity=intensity, tile=tile
    )
    cores = find_cores(backend, distance, _TALL, whole, whole.shape).cores
    centres = np.rint(scale.to_input(cores.centres)).astype(int)
    profiles = []
    for axis, across in enumerate(diameter):
        steps = np.arange(-round(across), round(across) + 1)[:, None] * np.eye(3, dtype=int)[axis]
        lines = voxels[*np.moveaxis(np.clip(centres[:, None] + steps, 0, np.array(box.shape) - 1), -1, 0)]
        lines = (lines.astype(float) - intensity.background) / (intensity.nucleus - intensity.background)
        profiles.append(np.nan_to_num(lines).clip(0, 2))
    return _Probe(int(distance[distance > _TALL].sum()), int(distance.sum()), tuple(profiles))
