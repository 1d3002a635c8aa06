"""Find the affine map between two images, at any rotation and in any stains."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bigcount.registration.estimation import correlation
from bigcount.registration.estimation.affines import angle_of, shift, turn
from bigcount.registration.estimation.filters import blur, outer, slope
from bigcount.registration.estimation.picture import Frame, Picture, View
from bigcount.registration.spline import Floats

FINEST = 256  #: pixels across the tissue in the last fit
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
    affine: Floats  #: from the fixed image to the moving one
    score: float  #: how well the directions of their edges agree: 1 at best, and about 0 by chance


def match(fixed: Picture, moving: Picture, scale: float = 1.0) -> Match:
    """``scale`` is roughly how many pixels of ``moving`` span one of ``fixed``."""
    square = _Square(fixed, moving, scale)
    fits = [square.fit(start.affine, _COARSEST) for start in square.search()]
    best = max(fits, key=lambda fit: square.score(fit, _COARSEST) * square.plausibility(fit))
    best = square.fit(square.fit(best, FINEST // 2), FINEST)
    return Match(best @ np.linalg.inv(square.fixed.affine), square.score(best, FINEST // 2))


def find_scale(fixed: Picture, moving: Picture) -> Match:
    """As ``match``, where the scale is not known."""
    guess = moving.tissue[1] / fixed.tissue[1]
    scales = [guess * 2 ** (sixth / 6) for sixth in range(-6, 7)]
    scales.sort(key=lambda scale: -_Square(fixed, moving, scale).search()[0].score)
    return max((match(fixed, moving, scale) for scale in scales[:3]), key=lambda found: found.score)


class _Square:
    """A frame of side 1 around the tissue. Its affines lead from there to the moving image."""

    def __init__(self, fixed: Picture, moving: Picture, scale: float) -> None:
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
            Match(_placing(self._centre, angles[i], self._scale) @ shift(offsets[i] / _COARSEST), float(peaks[i]))
            for i in best + [0] * ((0 not in best and bool(peaks[0] >= 0.6 * peaks.max())) or not best)
        ]

    def fit(self, affine: Floats, size: int) -> Floats:
        """Improve an affine by Gauss-Newton steps on the edges' directions, with a little pull toward rigidity."""

        def pool(images: Tensor) -> Tensor:
            return functional.avg_pool2d(images, size // _POOLED, divisor_override=1)

        target = _directions(self.fixed, size)
        target_slopes = slope(target).mul_(size)
        cells = (np.indices((_POOLED, _POOLED)).reshape(2, -1) + 0.5) / _POOLED - 0.5
        terms = np.vstack([cells, np.ones(_POOLED**2)])
        strains = np.array([[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0], [0, 0.7, 0, 0.7, 0, 0]])
        for _ in range(_STEPS):
            seen = _directions(View(self._moving, affine), size)
            slopes = slope(seen).mul_(size)
            twist = (seen[:, None] * target_slopes - target[:, None] * slopes).sum(0)
            both = slopes + target_slopes
            # Only the share of the slopes that both images have resists a move.
            alike = 0.4 + 0.6 * correlation.overall(seen, target).clamp_min(0)
            pulls = pool(torch.cat([twist, (outer(both[0]) + outer(both[1])) * (alike / (1 + alike))]))
            forces, curvatures = np.split(pulls.flatten(1).cpu().numpy(), [2])
            yy, yx, xx = (terms * curvatures[:, None]) @ terms.T
            strain = (turn(-angle_of(affine)) @ affine / self._scale - np.eye(3))[:2].ravel()
            stiff = _RIGIDITY * strains.T @ strains
            curvature = np.block([[yy, yx], [yx, xx]]) + stiff + _RIGIDITY * np.eye(6)
            step = np.linalg.solve(curvature, -(forces @ terms.T).ravel() - stiff @ strain)
            moved = affine @ shift(0.5) @ (np.eye(3) + np.append(step, [0, 0, 0]).reshape(3, 3)) @ shift(-0.5)
            if self._stretch(moved) > _MOST_STRETCH:
                break
            affine = moved
            if np.abs(step).max() * size < 0.05:
                break
        return affine

    def score(self, affine: Floats, size: int) -> float:
        one, other = _directions(self.fixed, size), _directions(View(self._moving, affine), size)
        return correlation.overall(one, other).item()

    def plausibility(self, affine: Floats) -> float:
        """Break ties: or else a round object would spin, and an oval one would be stretched and not turned."""
        return (1 - _TIE * math.sqrt(abs(math.sin(angle_of(affine) / 2)))) / math.sqrt(self._stretch(affine))

    def _stretch(self, affine: Floats) -> float:
        return math.exp(np.abs(np.log(np.linalg.svd(affine[:2, :2])[1] / self._scale)).max())


def _placing(centre: Floats, angle: float, side: float) -> Floats:
    return shift(centre) @ turn(angle, side) @ shift(-0.5)


def _directions(view: View, size: int) -> Tensor:
    """Return the edges as (2, y, x) vectors of twice their angle, so that it is all one which side is darker."""
    grey, inside = view.grey(Frame((1, 1), 1 / size).positions(view.picture.device), 1 / size)
    yy, yx, xx = outer(slope(blur(grey, 0.8))).mul_(blur(inside, 1.0) > 0.9)
    strength = yy + xx
    return torch.stack([yy - xx, 2 * yx]).div_(strength + (0.5 * strength.sum() / inside.sum().clamp_min(1) + 1e-9))


def _turn_directions(wide: Tensor, angles: Floats) -> Tensor:
    """Return the middle of ``wide`` at each angle."""
    matrices = np.array([turn(-angle, _COARSEST / wide.shape[-1])[:2] for angle in angles])  # torch has x before y
    grid = functional.affine_grid(wide.new_tensor(matrices), [len(angles), 2, _COARSEST, _COARSEST], False)
    turned = functional.grid_sample(wide.expand(len(angles), -1, -1, -1), grid, align_corners=False)
    return (wide.new_tensor(np.array([turn(-2 * angle)[:2, :2] for angle in angles])) @ turned.flatten(2)).view_as(
        turned
    )


def _spectra(directions: Tensor, size: int) -> Tensor:
    """Scale each of (..., 2, y, x) images to length 1, and transform it as complex numbers, padded to ``size``."""
    units = directions / directions.square().sum((-3, -2, -1), keepdim=True).sqrt().clamp_min(1e-6)
    spectra: Tensor = torch.fft.fft2(torch.complex(*units.unbind(-3)), (size, size))
    return spectra
