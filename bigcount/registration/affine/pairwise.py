"""Find the affine between each section and its neighbours and reference, at any rotation and in any stains.

``match_stack`` chooses the pairs and decides which matches to believe. ``match_images`` matches one pair.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bigcount.blockwise.checkpoint import Arrays
from bigcount.errors import BigcountError
from bigcount.registration.images import Frame, ImagePyramid, View, blur, correlation, gradients, outer
from bigcount.registration.sections import Section, Stack
from bigcount.registration.tasks import Tasks
from bigcount.registration.transforms import Floats, angle_of, rotation, scale_of, translation

#: Unrelated images score about 0.05, or up to 0.14 if their outlines are alike. Neighbours score from 0.13 in
#: different stains to 0.85 in the same. So a match must also reach a share of what is usual in its stack.
CHANCE, _SHARE = 0.1, 0.35
_REACH = 3  # sections to either side of a poor match, among which better ones are sought
_SHORT = 8  # in a stack no longer, too few matches say what is usual, so all within reach are tried
_FAINT = 0.15  # of the usual contrast
_SCALE_SAMPLES = 3

FINEST = 256  #: pixels across the tissue in the last fit
_READ_AT = 2 * FINEST
_COARSEST = 64
_ANGLES = 72
_CANDIDATES = 3
_POOLED = 32
_STEPS = 10
_MOST_STRETCH = 1.6
_RIGIDITY = 1000.0
_TIE = 0.03  # a half turn must match better by this share


@dataclass(frozen=True)
class Match:
    """The affine between two images, and how well they agree under it."""

    affine: Floats  #: from the fixed image to the moving one
    score: float  #: how well the directions of their edges agree: 1 at best, and about 0 by chance


@dataclass(frozen=True)
class StackMatches:
    """The matches within a stack, keyed by the sections' planes."""

    neighbours: dict[tuple[int, int], Match]  #: from the first plane's section to the later one's
    references: dict[int, Match]  #: from the reference to the section; only those to be believed
    least: float  #: the score from which a match between sections is believed
    centres: dict[int, Floats]  #: of the tissue, in each section that is not blank


def match_stack(tasks: Tasks, stack: Stack) -> StackMatches:
    """Match each section with the next and with its reference, and with further ones around a poor match."""
    sections = {z: section for z, section in enumerate(stack.sections) if section}
    planes = list(sections)

    def match_all(pairs: list[tuple[int, int]]) -> list[Arrays]:
        return tasks.map("Matching sections", _match_task, [(sections[a], sections[b], 1.0) for a, b in pairs])

    # Each task also measures its two sections: the centre (y, x) of the tissue, and the contrast.
    pairs = list(itertools.pairwise(planes))
    found = dict(zip(pairs, match_all(pairs), strict=True))
    stats = {z: row for pair, arrays in found.items() for z, row in zip(pair, arrays["stats"], strict=True)}
    blank = _blank({z: float(row[2]) for z, row in stats.items()}, {pair: _as_match(a) for pair, a in found.items()})
    planes = [z for z in planes if z not in blank]
    if not planes:
        raise BigcountError("Every section is blank; check that these are the right files.")
    across = [pair for pair in itertools.pairwise(planes) if pair not in found]
    found |= zip(across, match_all(across), strict=True)
    neighbours = {pair: _as_match(found[pair]) for pair in itertools.pairwise(planes)}
    least = _least_score(neighbours)
    poor = [i for i, match in enumerate(neighbours.values()) if match.score < least or len(planes) <= _SHORT]
    spans = {(a, b) for i in poor for a in range(i + 1 - _REACH, i + 1) for b in range(i + 1, a + _REACH + 1)}
    bridges = [(planes[a], planes[b]) for a, b in sorted(spans) if a >= 0 and a + 1 < b < len(planes)]
    neighbours |= zip(bridges, map(_as_match, match_all(bridges)), strict=True)
    centres = {z: stats[z][:2] for z in planes}
    return StackMatches(neighbours, _match_references(tasks, stack, planes), _least_score(neighbours), centres)


def _blank(contrasts: dict[int, float], matches: dict[tuple[int, int], Match]) -> set[int]:
    """Return the sections that show far less than most do, unless good matches join them to one that shows more."""
    usual = float(np.quantile(list(contrasts.values()), 0.75))
    faint = {z for z, contrast in contrasts.items() if contrast <= _FAINT * usual}
    scores = [match.score for pair, match in matches.items() if faint.isdisjoint(pair)]
    good = [pair for pair, match in matches.items() if match.score > max(CHANCE, np.median(scores or [0]) / 2)]
    for pair in (*good, *reversed(good)):
        if not faint.issuperset(pair):
            faint -= set(pair)
    return faint


def _least_score(matches: dict[tuple[int, int], Match]) -> float:
    """Return the score from which a match between sections is believed."""
    best: dict[int, float] = {}
    for pair, match in matches.items():
        best |= {z: max(best.get(z, 0), match.score) for z in pair}
    return _threshold(list(best.values()))


def _threshold(scores: list[float]) -> float:
    return max(CHANCE, _SHARE * float(np.median(scores or [0])))


def _match_references(tasks: Tasks, stack: Stack, planes: list[int]) -> dict[int, Match]:
    if not stack.references:
        return {}
    pairs = [(stack.references[z], stack.sections[z]) for z in planes]
    some = sorted({len(pairs) * (i + 1) // (_SCALE_SAMPLES + 1) for i in range(_SCALE_SAMPLES)})
    trials = map(_as_match, tasks.map("Finding the references' scale", _match_task, [(*pairs[i], None) for i in some]))
    scale = scale_of(max(trials, key=lambda trial: trial.score).affine)
    matches = list(map(_as_match, tasks.map("Matching references", _match_task, [(*pair, scale) for pair in pairs])))
    least = _threshold([match.score for match in matches])
    return {z: match for z, match in zip(planes, matches, strict=True) if match.score >= least}


def _match_task(device: torch.device, fixed: Section, moving: Section, scale: float | None) -> Arrays:
    one, other = ImagePyramid(fixed, _READ_AT, device), ImagePyramid(moving, _READ_AT, device)
    found = match_images(one, other, scale) if scale else find_scale(one, other)
    stats = [[*image.tissue[0], image.contrast] for image in (one, other)]
    return {"affine": found.affine, "score": np.array([found.score]), "stats": np.array(stats)}


def _as_match(arrays: Arrays) -> Match:
    return Match(arrays["affine"], arrays["score"].item())


def match_images(fixed: ImagePyramid, moving: ImagePyramid, scale: float = 1.0) -> Match:
    """Find the affine between two images. ``scale`` is about how many pixels of ``moving`` span one of ``fixed``."""
    square = _Square(fixed, moving, scale)
    fits = [square.fit(start.affine, _COARSEST) for start in square.search()]
    best = max(fits, key=lambda fit: square.score(fit, _COARSEST) * square.plausibility(fit))
    best = square.fit(square.fit(best, FINEST // 2), FINEST)
    return Match(best @ np.linalg.inv(square.fixed.affine), square.score(best, FINEST // 2))


def find_scale(fixed: ImagePyramid, moving: ImagePyramid) -> Match:
    """Find the affine between two images whose scale is not known, by trying a range of scales."""
    guess = moving.tissue[1] / fixed.tissue[1]
    scales = [guess * 2 ** (sixth / 6) for sixth in range(-6, 7)]
    scales.sort(key=lambda scale: -_Square(fixed, moving, scale).search()[0].score)
    return max((match_images(fixed, moving, scale) for scale in scales[:3]), key=lambda found: found.score)


class _Square:
    """A frame of side 1 around the tissue. Its affines lead from there to the moving image."""

    def __init__(self, fixed: ImagePyramid, moving: ImagePyramid, scale: float) -> None:
        (centre, side), (self._centre, other) = fixed.tissue, moving.tissue
        side = float(np.clip(other / scale, side, 1.5 * side))
        self.fixed, self._moving, self._scale = View(fixed, _placing(centre, 0, side)), moving, side * scale

    def search(self) -> list[Match]:
        """Try every rotation and shift. Return the best few, the best first, and last the best that does not turn."""
        # The tissues' centres meet already, so the correlation may wrap around for shifts of over half the frame.
        size, angles = 3 * _COARSEST // 2, np.arange(_ANGLES) * 2 * np.pi / _ANGLES
        target = _spectra(_directions(self.fixed, _COARSEST), size).conj().resolve_conj()
        # The moving image is wider, so that its corners are there to turn into the frame.
        wide = _directions(View(self._moving, _placing(self._centre, 0, 1.5 * self._scale)), size)
        found = [
            torch.fft.ifft2(_spectra(_turn_directions(wide, some), size).mul_(target)).real.flatten(1).max(1)
            for some in np.split(angles, _ANGLES // 8)  # which stay in the cache
        ]
        peaks, places = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
        offsets = (np.stack(np.divmod(places, size), axis=1) + size // 2) % size - size // 2
        is_peak = (peaks >= np.roll(peaks, 1)) & (peaks >= np.roll(peaks, -1)) & (peaks >= 0.6 * peaks.max())
        best = [index for index in np.argsort(-peaks, kind="stable") if is_peak[index]][:_CANDIDATES]
        return [
            Match(_placing(self._centre, angles[i], self._scale) @ translation(offsets[i] / _COARSEST), float(peaks[i]))
            for i in best + [0] * ((0 not in best and bool(peaks[0] >= 0.6 * peaks.max())) or not best)
        ]

    def fit(self, affine: Floats, size: int) -> Floats:
        """Improve an affine by Gauss-Newton steps on the edges' directions, with a little pull toward rigidity."""

        def pool(images: Tensor) -> Tensor:
            return functional.avg_pool2d(images, size // _POOLED, divisor_override=1)

        target = _directions(self.fixed, size)
        target_slopes = gradients(target).mul_(size)
        cells = (np.indices((_POOLED, _POOLED)).reshape(2, -1) + 0.5) / _POOLED - 0.5
        terms = np.vstack([cells, np.ones(_POOLED**2)])
        strains = np.array([[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0], [0, 0.7, 0, 0.7, 0, 0]])
        for _ in range(_STEPS):
            seen = _directions(View(self._moving, affine), size)
            slopes = gradients(seen).mul_(size)
            twist = (seen[:, None] * target_slopes - target[:, None] * slopes).sum(0)
            both = slopes + target_slopes
            # Only the share of the slopes that both images have resists a move.
            alike = 0.4 + 0.6 * correlation(seen, target).clamp_min(0)
            derivatives = pool(torch.cat([twist, (outer(both[0]) + outer(both[1])) * (alike / (1 + alike))]))
            forces, curvatures = np.split(derivatives.flatten(1).cpu().numpy(), [2])
            yy, yx, xx = (terms * curvatures[:, None]) @ terms.T
            strain = (rotation(-angle_of(affine)) @ affine / self._scale - np.eye(3))[:2].ravel()
            stiff = _RIGIDITY * strains.T @ strains
            curvature = np.block([[yy, yx], [yx, xx]]) + stiff + _RIGIDITY * np.eye(6)
            step = np.linalg.solve(curvature, -(forces @ terms.T).ravel() - stiff @ strain)
            change = np.eye(3) + np.append(step, [0, 0, 0]).reshape(3, 3)
            moved = affine @ translation(0.5) @ change @ translation(-0.5)
            if self._stretch(moved) > _MOST_STRETCH:
                break
            affine = moved
            if np.abs(step).max() * size < 0.05:
                break
        return affine

    def score(self, affine: Floats, size: int) -> float:
        """Return how well the edges' directions agree, on ``size`` pixels a side."""
        one, other = _directions(self.fixed, size), _directions(View(self._moving, affine), size)
        return correlation(one, other).item()

    def plausibility(self, affine: Floats) -> float:
        """Return a factor that breaks ties, or a round object would spin and an oval one stretch, not turn."""
        return (1 - _TIE * math.sqrt(abs(math.sin(angle_of(affine) / 2)))) / math.sqrt(self._stretch(affine))

    def _stretch(self, affine: Floats) -> float:
        return math.exp(np.abs(np.log(np.linalg.svd(affine[:2, :2])[1] / self._scale)).max())


def _placing(centre: Floats, angle: float, side: float) -> Floats:
    return translation(centre) @ rotation(angle, side) @ translation(-0.5)


def _directions(view: View, size: int) -> Tensor:
    """Return the edges as (2, y, x) vectors of twice their angle, so that it does not matter which side is darker."""
    grey, inside = view.grey(Frame((1, 1), 1 / size).positions(view.pyramid.device), 1 / size)
    yy, yx, xx = outer(gradients(blur(grey, 0.8))).mul_(blur(inside, 1.0) > 0.9)
    strength = yy + xx
    return torch.stack([yy - xx, 2 * yx]).div_(strength + (0.5 * strength.sum() / inside.sum().clamp_min(1) + 1e-9))


def _turn_directions(wide: Tensor, angles: Floats) -> Tensor:
    """Return the middle of the (2, y, x) directions ``wide``, rotated by each angle."""
    matrices = np.array([rotation(-angle, _COARSEST / wide.shape[-1])[:2] for angle in angles])  # torch has x before y
    grid = functional.affine_grid(wide.new_tensor(matrices), [len(angles), 2, _COARSEST, _COARSEST], False)
    turned = functional.grid_sample(wide.expand(len(angles), -1, -1, -1), grid, align_corners=False)
    doubled = wide.new_tensor(np.array([rotation(-2 * angle)[:2, :2] for angle in angles]))  # the vectors turn too
    return (doubled @ turned.flatten(2)).view_as(turned)


def _spectra(directions: Tensor, size: int) -> Tensor:
    """Scale each of (..., 2, y, x) images to length 1, and transform it as complex numbers, padded to ``size``."""
    units = directions / directions.square().sum((-3, -2, -1), keepdim=True).sqrt().clamp_min(1e-6)
    spectra: Tensor = torch.fft.fft2(torch.complex(*units.unbind(-3)), (size, size))
    return spectra
