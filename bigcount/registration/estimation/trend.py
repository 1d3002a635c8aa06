"""Tell what changes steadily through a stack from what differs at random between its sections."""

import numpy as np

from bigcount.registration.spline import Floats

_SECTIONS_A_TERM = 4
_SHORTEST = 8  # fewer sections show no trend, only a mean
_MOST_TERMS = 400
_ABOVE_CHANCE = 6.0


def of(values: Floats, most_terms: int = _MOST_TERMS) -> Floats:
    """Return the smooth part of (sections, series) values. It has as many terms as stand out from the scatter."""
    count, series = values.shape
    mean = values.mean(axis=0, dtype=float)
    if count < _SHORTEST:
        return np.tile(mean, (count, 1))
    along = (np.arange(count) + 0.5) / count
    terms = [along**0, along, along**2, along**3, *(np.cos(np.pi * k * along) for k in range(3, _MOST_TERMS))]
    shapes = np.linalg.qr(np.column_stack(terms[: min(count // _SECTIONS_A_TERM, most_terms) + 1]))[0][:, 1:]
    amounts = shapes.T @ (values - mean)
    scatter = np.square(values - mean - shapes @ amounts).sum() / (count - 1 - len(amounts))
    chance = scatter * (_ABOVE_CHANCE if series < _SHORTEST else _ABOVE_CHANCE / 3)
    kept = np.append(0, np.cumsum(np.square(amounts).sum(axis=1) - chance)).argmax()
    smooth: Floats = mean + shapes[:, :kept] @ amounts[:kept]
    return smooth
