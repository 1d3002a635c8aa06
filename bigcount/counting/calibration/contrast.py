"""Find how bright a volume's nuclei are, from the generator's confident detections in a sample of windows.

Noise and texture have as many dark bumps as bright ones, and nuclei do not. So each window is also tried with its
intensities inverted, and only what the generator finds beyond that speaks for nuclei.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bigcount.counting.calibration.detections import Detections, Sampler, Trial, are_sure, join
from bigcount.counting.calibration.survey import find_spots, look_at, spread_over, survey, weighted_quantile
from bigcount.errors import BigcountError
from bigcount.geometry import Box, Lengths, Shape, as_shape
from bigcount.networks.model import Intensity

_WINDOW_NUCLEI, _MOST_WINDOWS = 7, 4  # the side of a window in diameters, and their number
_MOST_VOXELS = 2**25  # of the input in one window, however large the nuclei
_ONE_NUCLEUS, _SOME_NUCLEI = 0.5, 3  # summed confidence
_LEAST_WEIGHT = 0.05  # of a detection without any confidence
_CLEAR_EXCESS = 2  # of bright detections over dark ones, or the reverse
_FAIRLY_SURE, _FEW_OPPOSITES = 0.2, 0.25  # mean confidence; and a share of the detections
_RESOLVED = 3  # voxels along y and x
_SIGMAS = 3  # of an excess that is no chance
_NOISE_RANGE = 3.5  # the most that the highest bump of noise is over the median one
_LENIENT, _FEWEST_DIPS = 0.3, 20  # the threshold at which texture is measured, and the dark bumps that it takes
_TEXTURE_MARGIN = 1.3  # over the dark bumps in the sample, for the stronger ones in the rest of the volume
_MOST_TEXTURE = 0.35  # of a typical nucleus's contrast
_BESIDE_BLANKS = 0.25  # the share of the nuclei's surroundings from which a blank value is their background
_ISLAND = 0.03  # of a typical contrast; within a mask, what is flatter is an island without a nucleus


class DarkNucleiError(BigcountError):
    """The volume shows dark nuclei on a bright ground."""


@dataclass(frozen=True, eq=False)
class NucleiSample:
    """A few windows of a volume, and the nuclei that the generator finds in them."""

    windows: list[Box]
    trial: Trial  #: how the volume is best shown to the generator
    found: Detections  #: in the windows

    def fullest(self, most: int) -> "NucleiSample":
        """Keep the windows that hold the most nuclei, the fullest first."""
        held = {window: self.found[self.found["window"] == window] for window in self.windows}
        windows = sorted(held, key=lambda window: -held[window]["confidence"].sum())[:most]
        return NucleiSample(windows, self.trial, join(held[window] for window in windows))

    @property
    def intensity(self) -> Intensity:
        """The ground in the darkest places that hold nuclei, and the level of a typical nucleus."""
        weights = self.found["confidence"] + 1e-9
        level = weighted_quantile(self.found["ground"], 0.5, weights) + (self.trial.contrast or 0)
        return Intensity(weighted_quantile(self.found["ground"], 0.05, weights), level)


def sample_nuclei(sampler: Sampler, diameter: Lengths, advance: Callable[[int], object]) -> NucleiSample | None:
    """Search a volume for windows with nuclei of about ``diameter`` voxels, or return None if there are none."""
    for windows in _samples(sampler, diameter, advance):
        if sample := sample_in(sampler, windows, diameter):
            return sample
    return None


def sample_in(sampler: Sampler, windows: list[Box], diameter: Lengths) -> NucleiSample | None:
    """Find the nuclei in some windows, or return None if there are none. Dark nuclei raise ``DarkNucleiError``."""
    (bright,) = sampler.run(windows, [Trial(diameter)])
    is_plain = are_sure(bright) and bright["confidence"].sum() >= _SOME_NUCLEI  # one grain could lie among dark nuclei
    dark = join([]) if is_plain else sampler.run(windows, [Trial(diameter, is_inverted=True)])[0]

    def spots_of(found: Detections) -> NDArray[np.void]:
        look = functools.partial(find_spots, diameter, is_inverted=found is not bright)
        return np.concatenate(look_at(sampler.runner, sampler.volume, windows, look))

    def are_nuclei(found: Detections, opposite: Detections, least: float) -> bool:
        is_brighter = found is bright and _outshines(found, opposite)
        if not (_outweighs(found, opposite, least) or is_brighter):
            return False
        if lie_among_blanks(found):  # a clipped background has no dark bumps to go by
            if _are_like_noise(found):
                return False
        elif _are_resolved(found) and (are_sure(found) or (found is bright and _is_unopposed(found, opposite))):
            return True
        # Noise can be lopsided, as rare photons are, but it makes no spot that is a nucleus wide.
        spots = spots_of(found)
        if are_sure(found) or is_brighter or _is_beyond_chance(found, opposite):
            return bool(spots["stands_out"].any())
        # A few doubtful detections may be chance. Smooth noise has spots too, but dips that are as deep.
        clear = spots["contrast"][spots["is_clear"]]
        return bool(len(clear) and clear.max() > _CLEAR_EXCESS * spots_of(opposite)["contrast"].max(initial=0))

    if are_nuclei(dark, bright, _SOME_NUCLEI):
        raise DarkNucleiError(
            f"The nuclei in {sampler.volume.name} are darker than their surroundings, and bigcount counts bright "
            "ones; check --channel, or invert the image."
        )
    dark = dark[:0] if are_sure(bright) else dark
    if not are_nuclei(bright, dark, _ONE_NUCLEUS):
        return None
    trial = _first_trial(sampler, windows, diameter, bright, dark)
    found, bumps = sampler.run(windows, [trial, replace(trial, threshold=_LENIENT)])
    most = _MOST_TEXTURE * (trial.contrast or 0)
    if (bumps["contrast"] < most).sum() >= _FEWEST_DIPS:
        (dips,) = sampler.run(windows, [Trial(diameter, trial.contrast, threshold=_LENIENT, is_inverted=True)])
        trial = replace(trial, least_contrast=max(_texture_contrast(bumps, dips, most), trial.least_contrast))
        found = found[found["contrast"] > trial.least_contrast]
    return NucleiSample(windows, trial, found) if len(found) else None


def _first_trial(
    sampler: Sampler, windows: list[Box], diameter: Lengths, bright: Detections, dark: Detections
) -> Trial:
    """Find a typical nucleus's contrast, and whether blank values are its background or no data."""
    blanks = blanks_around(bright)
    if (bright["beside_blanks"] <= _BESIDE_BLANKS).all():
        return Trial(diameter, _typical_contrast(bright, dark), blanks)
    (within,) = sampler.run(windows, [Trial(diameter, blanks=blanks)])
    if lie_among_blanks(bright) and not is_mask(within, bright):
        # Clipping at the ground takes the dark bumps away, so only confidence and contrast tell nuclei from noise.
        weights = (bright["confidence"] ** 2 + 1e-9) * bright["contrast"]
        return Trial(diameter, weighted_quantile(bright["contrast"], 0.5, weights))
    clear = clear_of_blanks(within)
    contrast = _typical_contrast(clear if len(clear) else bright, dark)
    return Trial(diameter, contrast, blanks, least_contrast=_ISLAND * contrast)


def blanks_around(found: Detections) -> tuple[float, ...]:
    """Return the values that may be a mask's or a margin's, in the windows of these detections."""
    return tuple(sorted({0.0, *found["blank"].tolist()}))


def clear_of_blanks(found: Detections) -> Detections:
    """Return the detections that have few blank values around them."""
    return np.asarray(found[found["beside_blanks"] <= _BESIDE_BLANKS])


def lie_among_blanks(found: Detections) -> bool:
    """Tell whether the brighter detections have blank values for their background."""
    return bool(found["beside_blanks"] @ _brilliance(found) > _BESIDE_BLANKS * _brilliance(found).sum())


def is_mask(within: Detections, on_blanks: Detections) -> bool:
    """Tell whether blank values are no data, from what is found ``within`` them when they are taken to be none.

    The islands that a mask leaves look like nuclei on a blank ground, but then brighter, true nuclei lie on them.
    """
    return not lie_among_blanks(within) and bool(_brilliance(within).sum() > _brilliance(on_blanks).sum())


def _brilliance(found: Detections) -> NDArray[np.float64]:
    return np.asarray(_weights(found) * found["contrast"] ** 2)


def _weights(found: Detections) -> NDArray[np.float64]:
    """Return a weight for each detection, such that neither many faint bumps nor one brilliant grain decide."""
    return np.asarray((found["confidence"] + _LEAST_WEIGHT) * np.sqrt(found["contrast"]))


def _outweighs(found: Detections, opposite: Detections, least: float) -> bool:
    return bool(found["confidence"].sum() >= least and _weights(found).sum() > _CLEAR_EXCESS * _weights(opposite).sum())


def _outshines(found: Detections, opposite: Detections) -> bool:
    """Tell whether a nucleus is far brighter than any of several opposite bumps is dark, however many they are."""
    brighter = found["contrast"] > _CLEAR_EXCESS * opposite["contrast"].max(initial=0)
    return len(opposite) >= _SOME_NUCLEI and bool(found["confidence"][brighter].sum() >= _ONE_NUCLEUS)


def _are_resolved(found: Detections) -> bool:
    """Tell whether detections are wider than single bright voxels look, of which the generator may be sure too."""
    return bool(np.median(found["extent"][:, 1:]) >= _RESOLVED)


def _is_unopposed(found: Detections, opposite: Detections) -> bool:
    """Tell whether detections are fairly sure and have few opposites, as hollow nuclei do, which make no spot."""
    return bool(found["confidence"].mean() > _FAIRLY_SURE and len(opposite) < _FEW_OPPOSITES * len(found))


def _are_like_noise(found: Detections) -> bool:
    """Tell whether detections are many, doubtful, and all about as bright."""
    is_crowd = len(found) >= _FEWEST_DIPS and not are_sure(found)
    return is_crowd and bool(found["contrast"].max() < _NOISE_RANGE * np.median(found["contrast"]))


def _is_beyond_chance(found: Detections, opposite: Detections) -> bool:
    ours, theirs = _weights(found), _weights(opposite)
    return bool(ours.sum() - theirs.sum() > _SIGMAS * np.linalg.norm(np.r_[ours, theirs]))


def _typical_contrast(bright: Detections, dark: Detections) -> float:
    """Return the median contrast of the bright detections, after taking away as many as there are dark ones."""
    contrasts = np.r_[bright["contrast"], dark["contrast"]]
    order = np.argsort(-contrasts, kind="stable")
    excess = np.r_[bright["confidence"] + _LEAST_WEIGHT, -dark["confidence"] - _LEAST_WEIGHT][order].cumsum()
    return float(contrasts[order][np.argmax(excess >= excess.max() / 2)])


def _texture_contrast(bright: Detections, dark: Detections, most: float) -> float:
    """Return the contrast up to which bright bumps are about as common as dark ones, and so are no nuclei."""
    limits = _TEXTURE_MARGIN * np.sort(dark["contrast"])
    bumps, dips = (np.searchsorted(np.sort(each["contrast"]), limits, "right") for each in (bright, dark))
    return float(limits[(limits <= most) & (dips >= _FEWEST_DIPS) & (bumps <= _CLEAR_EXCESS * dips)].max(initial=0))


def _samples(sampler: Sampler, diameter: Lengths, advance: Callable[[int], object]) -> Iterator[list[Box]]:
    """Yield the windows to try: all of a small volume, or else those around the spots of an ever wider survey."""
    volume = sampler.volume
    if (_grid(volume.shape, diameter).prod() <= _MOST_WINDOWS) and not volume.is_blank():
        yield windows_at([], volume.shape, diameter)
        return
    tried = None
    for spots in survey(sampler.runner, volume, diameter, advance):
        if (windows := windows_at(spread_over(spots), volume.shape, diameter)) != tried:
            yield (tried := windows)


def windows_at(places: list[Shape], shape: Shape, diameter: Lengths) -> list[Box]:
    """Return windows that make up a small volume, or else that lie around the first few ``places``."""
    grid = _grid(shape, diameter)
    if grid.prod() <= _MOST_WINDOWS:
        cuts = [np.linspace(0, size, count + 1).round() for size, count in zip(shape, grid, strict=True)]
        return [Box.spanning(at[i : i + 2] for at, i in zip(cuts, cell, strict=True)) for cell in np.ndindex(*grid)]
    return boxes_around(places, as_shape(np.ceil(shape / grid)), shape, _MOST_WINDOWS)


def boxes_around(places: list[Shape], sides: Shape, shape: Shape, most: int) -> list[Box]:
    """Centre a box on each place that no earlier box holds, as far as the volume allows."""
    boxes: list[Box] = []
    for place in places:
        if not any(box.intersect(Box(place, as_shape(np.add(place, 1)))).size for box in boxes):
            boxes.append(Box.around(place, sides, shape))
        if len(boxes) == most:
            break
    return boxes


def _grid(shape: Shape, diameter: Lengths) -> NDArray[np.int64]:
    """Return how many windows fit along each axis. Those of a thin volume are wider."""
    nuclei, grid = np.divide(shape, diameter), np.ones(3, np.int64)
    most = min(_WINDOW_NUCLEI**3 * 1.5, _MOST_VOXELS / np.prod(diameter))
    while (nuclei / grid).prod() > most:
        longest = (nuclei / grid).argmax()
        grid[longest] = np.ceil(1.05 * grid[longest])
    return grid
