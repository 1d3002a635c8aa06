"""Estimate the size of the nuclei, by asking the generator.

It finds nuclei from half to twice the size that it is told, and says how large each one is. So a few places are tried
at sizes an octave apart. From the most convincing one, the diameter follows the confident detections until it lies
midway between the small ones and the large ones, though never far above the small ones, which are lost first.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bigcount.blockwise.run import Runner
from bigcount.counting.calibration.contrast import (
    NucleiSample,
    blanks_around,
    boxes_around,
    clear_of_blanks,
    is_mask,
    lie_among_blanks,
    sample_in,
    sample_nuclei,
    windows_at,
)
from bigcount.counting.calibration.detections import Detections, Sampler, Trial, apart_from, are_sure, evidence, join
from bigcount.counting.calibration.survey import USUAL_DIAMETER, spread_over, survey, weighted_quantile
from bigcount.counting.lighting import find_stripes
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, PerAxis, Shape, as_lengths, as_shape
from bigcount.io.volume import Volume
from bigcount.networks.model import Model
from bigcount.text import Bar, Progress

_WIDTHS, _FLATNESSES = (4, 8, 16, 32, 64), (1, 2.5, 6)  # the first guesses: voxels in the plane, and that over z
_SMALLEST, _LARGEST = (1.5, 3, 3), 100  # voxels
_PLACES, _PLACE_NUCLEI, _PLACE_VOXELS = 3, 4.5, 2**23  # tried with each guess: their number, side and most voxels
_GUESSES_TRIED, _SMALLEST_SEEN = 4, 0.7  # the latter is a share of a guess
_STRIDE = 1.2  # the generator's sizes lean toward the diameter that it was told, so a step goes further than they say
_MOST_STEPS, _SETTLED = 5, 0.03
_OVER_SMALL = 1.33  # the most that the diameter exceeds the small nuclei, which are lost sooner than large ones
_KEPT_BY_STEP, _KEPT_WITHIN_MASK, _KEPT_WITHOUT_STRIPES = 0.25, 0.25, 0.6  # the least shares of the evidence
_DOUBTFUL_MIDDLE = 0.6  # the share of the light of doubtful detections that is in smaller ones than the diameter
FINER = 0.55  # of the diameter: where smaller nuclei are looked for
_DEEPEST_TRIED = 7  # of those smaller nuclei
_SECOND_POPULATION = 0.1  # of the number of nuclei
_FITTING = 1.1  # the most that fitting sizes differ from the diameter
_LEAST_REFINED, _MOST_REFINED = (1.25, 1.15, 1.15), 1.45  # the ratios by which a given diameter is corrected
_ALIKE = (1.4, 1.25, 1.25)  # the ratios up to which two diameters give much the same count


def sampler_for(runner: Runner, volume: Volume, model: Model) -> Sampler:
    """Return a sampler that removes any stripes, unless they are the gaps between rows of nuclei."""
    plain = Sampler(runner, volume, model)
    if volume.is_blank() or (axis := find_stripes(runner, volume)) is None:
        return plain
    evened = replace(plain, stripes_along=axis)
    if (spots := next(survey(runner, volume, USUAL_DIAMETER, lambda _: None, hurry=True), None)) is None:
        return evened
    (_, found, before), (_, _, after) = (_try_guesses(each, spread_over(spots)) for each in (plain, evened))
    return plain if are_sure(found[before.argmax()]) and after.max() < _KEPT_WITHOUT_STRIPES * before.max() else evened


def find_diameter(
    sampler: Sampler,
    *,
    progress: Progress,
    hurry: bool = False,
    shared: PerAxis | None = None,
) -> list[float]:
    """Estimate the diameter along z, y and x, in the spacing's units.

    The ``shared`` diameter of a batch stands unless this volume's nuclei are unlike it. In a ``hurry``, a nearly empty
    volume is not searched through.
    """
    steps = np.array(sampler.spacing)
    with Bar(progress, "Estimating the diameter", unit=" windows") as bar:
        if shared is not None and fits(sample_nuclei(sampler, as_lengths(shared / steps), bar.advance)):
            return list(np.broadcast_to(shared, 3).tolist())
        own = estimate_diameter(sampler, bar.advance, hurry=hurry)
    if shared is not None and (own is None or are_alike(own, shared / steps)):
        return list(np.broadcast_to(shared, 3).tolist())
    if own is None:
        raise BigcountError(
            f"{sampler.volume.name} is too empty to estimate the size of its nuclei from; pass --diameter."
        )
    # Three digits, so that passing what is shown as --diameter repeats the run.
    return [float(f"{length:.3g}") for length in own * steps]


def estimate_diameter(sampler: Sampler, advance: Callable[[int], object], *, hurry: bool = False) -> Lengths | None:
    """Return the diameter in voxels, or None if no size shows nuclei. They are taken to be round in the plane."""
    for spots in survey(sampler.runner, sampler.volume, USUAL_DIAMETER, advance, hurry=hurry):
        places = spread_over(spots)
        for guess in _best_guesses(sampler, places):
            if sample := sample_in(sampler, windows_at(places, sampler.volume.shape, guess), guess):
                sample = _taller(sampler, _settle(sampler, sample))
                return finer_diameter(sampler, sample) or sample.trial.diameter
    return None


def fits(sample: NucleiSample | None) -> bool:
    """Tell whether the generator is sure of a sample's nuclei, and finds them of the size that it was told."""
    if not sample or not are_sure(sample.found):
        return False
    return bool(abs(np.log(_size_ratios(sample.found, sample.trial.diameter))).max() < np.log(_FITTING))


def refine(sampler: Sampler, sample: NucleiSample) -> Lengths | None:
    """Return a better diameter near a given one, if that is a little off and the generator is sure of the nuclei."""
    given = np.array(sample.trial.diameter)
    if _bounded(given, sampler.volume.shape) != sample.trial.diameter:  # beyond what can be estimated
        return None
    if fits(sample) or not are_sure((settled := _settle(sampler, sample)).found):
        return None
    ratios = np.array(settled.trial.diameter) / given
    if (abs(np.log(ratios)) < np.log(_LEAST_REFINED)).all() or finer_diameter(sampler, settled):
        return None
    return as_lengths(float(f"{length:.3g}") for length in given * ratios.clip(1 / _MOST_REFINED, _MOST_REFINED))


def are_alike(one: ArrayLike, other: ArrayLike) -> bool:
    """Tell whether two diameters, each along z, y and x, give much the same count."""
    return bool((abs(np.log(np.divide(one, other))) <= np.log(_ALIKE)).all())


def finer_diameter(sampler: Sampler, sample: NucleiSample) -> Lengths | None:
    """Return a diameter that also suits smaller nuclei, if many sure ones are missed at the sample's; or else None."""
    if not are_sure(smaller := second_population(sampler, sample, FINER)):
        return None
    diameter = _bounded(np.multiply(sample.trial.diameter, FINER), sampler.volume.shape)
    midway = diameter * _size_ratios(join([smaller, sample.fullest(1).found]), diameter)
    return as_lengths(midway.clip(np.divide(diameter, _FITTING), sample.trial.diameter))


def second_population(sampler: Sampler, sample: NucleiSample, factor: float) -> Detections:
    """Return what shows only at ``factor`` times the diameter, or nothing if that is little beside the nuclei."""
    diameter = _bounded(np.multiply(sample.trial.diameter, factor), sampler.volume.shape)
    usual = sample.fullest(1)
    # The finer the grid, the more a window costs. So only its middle planes are tried.
    (whole,) = usual.windows
    excess = max(int((whole.shape[0] - _DEEPEST_TRIED * diameter[0]) / 2), 0)
    window = Box.spanning([(whole.start[0] + excess, whole.stop[0] - excess), *whole.spans[1:]])
    (found,) = sampler.run([window], [replace(sample.trial, diameter=diameter)])
    # A nucleus that is far too large may have left doubtful crumbs, which do not count it.
    found = apart_from(found, usual.found if factor < 1 else usual.found[usual.found["confidence"] > 0])
    least = max(_SECOND_POPULATION * usual.found["confidence"].sum() * window.size / whole.size, 3)
    return found if found["confidence"].sum() > least else found[:0]


def _try_guesses(
    sampler: Sampler, places: list[Shape], *, blanks: tuple[float, ...] = (), is_inverted: bool = False
) -> tuple[list[Lengths], list[Detections], NDArray[np.float64]]:
    """Return the first guesses at the diameter, what each finds around the places, and its evidence for each voxel."""
    shape, (y, x) = sampler.volume.shape, np.divide(min(sampler.spacing[1:]), sampler.spacing[1:])
    pairs = itertools.product(_WIDTHS, _FLATNESSES)
    guesses = sorted({_bounded((width / flatness, width * y, width * x), shape) for width, flatness in pairs})
    trials = []
    for guess in guesses:
        nuclei = min(_PLACE_NUCLEI, np.cbrt(_PLACE_VOXELS / np.prod(guess)))
        sides = as_shape(np.minimum(np.ceil(nuclei * np.array(guess)), shape))
        trials.append(
            (Trial(guess, blanks=blanks, is_inverted=is_inverted), boxes_around(places, sides, shape, _PLACES))
        )
    found, voxels = sampler.run_each(trials), [sum(box.size for box in boxes) for _, boxes in trials]
    # The generator takes far smaller things to be larger than they are. Those are left to the next guess.
    found = [f[(f["extent"] / guess).prod(axis=1) > _SMALLEST_SEEN**3] for f, guess in zip(found, guesses, strict=True)]
    if blanks:  # within a mask, its islands say nothing of the nuclei
        found = list(map(clear_of_blanks, found))
    return guesses, found, np.divide(list(map(evidence, found)), voxels)


def _best_guesses(sampler: Sampler, places: list[Shape]) -> Iterator[Lengths]:
    guesses, found, merits = _try_guesses(sampler, places)
    if lie_among_blanks(best := found[merits.argmax()]):
        _, within, merits_within = _try_guesses(sampler, places, blanks=blanks_around(best))
        if merits_within.max() > _KEPT_WITHIN_MASK * merits.max() and is_mask(within[merits_within.argmax()], best):
            found, merits = within, merits_within
    if not are_sure(found[merits.argmax()]):
        # What also shows in the inverted image is noise. Dark nuclei may win, and are refused later.
        _, dark, against = _try_guesses(sampler, places, is_inverted=True)
        found, merits = found + dark, np.r_[merits - 2 * against, against - 2 * merits]
    for index in np.argsort(-merits, kind="stable")[:_GUESSES_TRIED]:
        if merits[index] > 0:
            guess = guesses[index % len(guesses)]
            yield _bounded(guess * _size_ratios(found[index], guess), sampler.volume.shape)


def _settle(sampler: Sampler, sample: NucleiSample) -> NucleiSample:
    """Move the diameter toward the detections' size, unless they become far less convincing."""
    for _ in range(_MOST_STEPS):
        trial = replace(sample.trial, diameter=_next_diameter(sample, sampler.volume.shape))
        if np.allclose(trial.diameter, sample.trial.diameter, rtol=_SETTLED):
            break
        (found,) = sampler.run(sample.windows, [trial])
        # Among debris of all sizes, the steps could go on and on.
        if evidence(found) <= _KEPT_BY_STEP * evidence(sample.found):
            break
        sample = NucleiSample(sample.windows, trial, found)
    return sample


def _taller(sampler: Sampler, sample: NucleiSample) -> NucleiSample:
    """Settle at twice the height if that is more convincing. Dark planes cut nuclei into halves that look whole."""
    diameter = _bounded(np.multiply(sample.trial.diameter, (2, 1, 1)), sampler.volume.shape)
    trial = replace(sample.trial, diameter=diameter)
    (found,) = sampler.run(sample.windows, [trial])
    if not are_sure(found) or evidence(found) <= evidence(sample.found):
        return sample
    taller = _settle(sampler, NucleiSample(sample.windows, trial, found))
    # One bright blob can outweigh all nuclei, but does not make the generator surer of them.
    is_surer = taller.found["confidence"].mean() > sample.found["confidence"].mean()
    return taller if is_surer and evidence(taller.found) > evidence(sample.found) else sample


def _next_diameter(sample: NucleiSample, shape: Shape) -> Lengths:
    diameter = sample.trial.diameter
    return _bounded(diameter * _size_ratios(sample.found, diameter, _STRIDE), shape)


def _size_ratios(found: Detections, diameter: Lengths, stride: float = 1) -> NDArray[np.float64]:
    """Return the middle of the detections' extents over the diameter, for z, y and x. The last two are equal.

    A ``stride`` over 1 goes beyond that middle. Either way, the ratios stay within reach of the small nuclei.
    """
    logs, weights = np.log(found["extent"] / diameter), found["confidence"] + 1e-9
    sizes = logs.mean(axis=1)
    # Small nuclei matter by their number, and large ones by their area.
    small, large = weighted_quantile(sizes, 0.15, weights), weighted_quantile(sizes, 0.75, weights * np.exp(2 * sizes))
    middle = min(stride * (small + large) / 2, small + np.log(_OVER_SMALL))
    if not are_sure(found):  # doubtful small things are as likely to be debris, so sizes go by their light
        middle = stride * weighted_quantile(sizes, _DOUBTFUL_MIDDLE, weights * found["contrast"] * np.exp(3 * sizes))
    z, y, x = middle + stride * np.average(logs - sizes[:, None], axis=0, weights=weights)
    return np.exp([z, (y + x) / 2, (y + x) / 2])


def _bounded(diameter: ArrayLike, shape: Shape) -> Lengths:
    most = np.minimum(1.5 * np.array([shape[0], min(shape[1:]), min(shape[1:])]), _LARGEST)
    return as_lengths(np.clip(diameter, _SMALLEST, np.maximum(most, _SMALLEST)))
