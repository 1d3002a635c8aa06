"""Say why a count may be wrong, and what to do about it.

Each warning comes from counting the calibration's fullest windows once more in another way. ``docs/accuracy.md`` gives
how often warnings come with wrong counts and with right ones.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bigcount.counting.calibration.contrast import DarkNucleiError, NucleiSample, sample_nuclei
from bigcount.counting.calibration.detections import Sampler, are_sure
from bigcount.counting.calibration.diameter import FINER, are_alike, estimate_diameter, fits, second_population
from bigcount.errors import BigcountError, FatalError
from bigcount.geometry import Box, Lengths, Reader, Shape, as_lengths
from bigcount.io.volume import Volume
from bigcount.resample import Resampling, regrid
from bigcount.results.result import MethodInfo
from bigcount.text import show

_WINDOWS = 2
_OTHER_SIZES, _OTHER_THRESHOLDS = (0.8, 1.25), (-0.05, 0.05)
#: By how much the count must move, as a share: at a fitting diameter, at other sizes, and at other thresholds.
_MISFIT, _SIZE_SWING, _THRESHOLD_SWING = 0.12, 0.25, 0.25
_OTHER_POPULATIONS = {"small": (FINER, 0.33), "large": (3,)}  # the sizes that are tried, in diameters
_FEW_NUCLEI = 2  # a difference that says nothing
_BLEEDING_CORRELATION, _BLEEDING_SHARE = 0.9, 0.25


def nothing_found(method: MethodInfo, *, has_threshold: bool) -> str:
    """Return the warning for a count of 0."""
    options = "--threshold, --diameter" if has_threshold else "--diameter"
    remedy = ", or pass --threshold" * (not method.runs_network and not has_threshold)
    return f"No nucleus of this size stands out from the noise; if you see some, check {options} and --channel{remedy}."


def judge(
    sampler: Sampler, sample: NucleiSample | None, diameter: Lengths, threshold: float, *, is_given: bool
) -> list[str]:
    """Return the warnings for a count at ``diameter`` voxels, which the user gave or else was estimated."""
    fullest = sample and sample.fullest(_WINDOWS)
    if is_given and not fits(sample) and (warning := _misfit(sampler, fullest, diameter)):
        return [warning]
    if not (sample and fullest):
        return []
    warnings = [*_left_out(sampler, sample), *_bleed_through(sampler, fullest)]
    if not sample.trial.blanks and not are_sure(sample.found):
        warnings.append(
            "The background is cut off at one value, so faint nuclei cannot be told from noise, and most that were "
            "counted are doubtful; count the image as it was before its background was subtracted."
        )
    return [*warnings, *_swings(sampler, fullest, threshold)]


def _left_out(sampler: Sampler, sample: NucleiSample) -> Iterator[str]:
    """Warn of a second population that is too small or too large to be found."""
    for kind, factors in _OTHER_POPULATIONS.items():
        if any(are_sure(second_population(sampler, sample, factor)) for factor in factors):
            yield (
                f"Many objects look like nuclei, but are too {kind} for this diameter and were left out; if they are "
                "nuclei, pass a --diameter midway between both sizes, or count each size in a run of its own."
            )


def _misfit(sampler: Sampler, fullest: NucleiSample | None, diameter: Lengths) -> str | None:
    """Compare the count at a given diameter with that at the estimated one."""
    try:
        better = estimate_diameter(sampler, lambda _: None, hurry=True)
        other = sample_nuclei(sampler, better, lambda _: None) if better and not are_alike(better, diameter) else None
    except DarkNucleiError:  # dark holes of another size say nothing against the nuclei of this one
        if fullest:
            return None
        raise
    if not (better and other):
        return None
    # Both are counted in the windows of the smaller size, which are small at either.
    windows = (other if not fullest or np.prod(better) < np.prod(diameter) else fullest).fullest(_WINDOWS).windows
    expected, *counts = map(len, sampler.run(windows, [other.trial, *([fullest.trial] if fullest else [])]))
    found = sum(counts)
    if fullest and not _differ(found, expected, _MISFIT):
        return None
    lengths = ",".join(f"{length:.3g}" for length in np.multiply(better, sampler.spacing))
    return (
        f"The diameter does not fit: the nuclei measure {show(np.round(better, 1).tolist())} voxels, and at that size "
        f"a sample holds {expected} of them and not {found}; leave out --diameter, or pass {lengths}."
    )


def _swings(sampler: Sampler, fullest: NucleiSample, threshold: float) -> Iterator[str]:
    usual = replace(fullest.trial, threshold=threshold)
    thresholds = [replace(usual, threshold=float(np.clip(threshold + by, 0.01, 0.99))) for by in _OTHER_THRESHOLDS]
    sizes = [replace(usual, diameter=as_lengths(np.multiply(usual.diameter, factor))) for factor in _OTHER_SIZES]
    count, lower, higher, smaller, larger = map(len, sampler.run(fullest.windows, [usual, *thresholds, *sizes]))
    if _differ(smaller, count, _SIZE_SWING) or _differ(larger, count, _SIZE_SWING):
        yield (
            f"The count hangs on the size: a sample of {count} nuclei gives {smaller} at a diameter a fifth smaller, "
            f"and {larger} at one a quarter larger; check the rings in the report, and measure a few nuclei for "
            "--diameter."
        )
    if _differ(lower, higher, _THRESHOLD_SWING):
        yield (
            f"The count hangs on the threshold: a sample gives {lower} at {thresholds[0].threshold:.2g} "
            f"and {higher} at {thresholds[1].threshold:.2g}, so many are faint or unlike nuclei; run `bigcount audit`, "
            "and use one --threshold for all volumes that you compare."
        )


def _differ(one: int, other: int, share: float) -> bool:
    return abs(one - other) > max(share * (one + other) / 2, _FEW_NUCLEI)


def _bleed_through(sampler: Sampler, fullest: NucleiSample) -> Iterator[str]:
    """Warn where another channel shows the same picture, far brighter."""
    volume = sampler.volume
    others = [channel for channel in volume.all_channels() if channel.channel_index != volume.channel_index]
    if not others or (own := _overview(sampler, volume, fullest)) is None:
        return
    for channel in others:
        other = _overview(sampler, channel, fullest)
        if other is None or (usable := np.isfinite(own) & np.isfinite(other)).sum() < 2:
            continue
        (own_variance, shared), (_, variance) = np.cov(own[usable], other[usable])
        if 0 < shared < _BLEEDING_SHARE * variance and shared**2 > _BLEEDING_CORRELATION**2 * own_variance * variance:
            name = channel.channel or channel.channel_index
            yield (
                f"This channel looks like mere bleed-through: it shows channel {name} at {shared / variance:.0%} of "
                f"its brightness; to count all nuclei, pass --channel {name}."
            )


def _overview(sampler: Sampler, channel: Volume, fullest: NucleiSample) -> NDArray[np.float32] | None:
    """Return a channel's voxels in the fullest window, two to a nucleus; or None if that channel is damaged."""
    window = fullest.windows[0]
    shrink = functools.partial(_shrink, Resampling.fit(window.shape, fullest.trial.diameter, 2).model_shape)
    try:
        ((_, voxels),) = sampler.runner.map(channel, shrink, [(window, [window])])
    except FatalError:
        raise
    except BigcountError:
        return None
    return voxels


def _shrink(shape: Shape, window: Box, read: Reader) -> NDArray[np.float32]:
    return regrid(read(window), shape)
