"""Tell what changes steadily through a stack from what differs at random between its sections."""

import numpy as np
from scipy import special

from bigcount.registration.spline import Floats

_SECTIONS_A_TERM = 4
_SHORTEST = 5  # fewer sections show no trend, only a mean
_FEW = 8  # sections or series, which tell little of their scatter
_MOST_TERMS = 400
_FALSE_ALARMS = 1e-4


def of(values: Floats, most_terms: int = _MOST_TERMS) -> Floats:
    """Return the smooth part of (sections, series) values. It has as many terms as stand out from the scatter."""
    count, series = values.shape
    mean = values.mean(axis=0, dtype=float)
    if count < _SHORTEST:
        return np.tile(mean, (count, 1))
    terms = min(max(count // _SECTIONS_A_TERM, 2), most_terms)
    along = (np.arange(count) + 0.5) / count
    curves = [along**0, along, along**2, along**3, *(np.cos(np.pi * k * along) for k in range(3, terms))]
    shapes = np.linalg.qr(np.column_stack(curves[: terms + 1]))[0][:, 1:]
    amounts = shapes.T @ (values - mean)
    freedom = count - 1 - terms
    scatter = np.square(values - mean - shapes @ amounts).sum() / freedom
    explained = np.append(0, np.cumsum(np.square(amounts).sum(axis=1)))
    kept = int((explained - np.arange(terms + 1) * scatter * (6 if series < _FEW else 2)).argmax())
    if kept and min(count, series) < _FEW:  # Fisher's F-test
        independent = min(series, 4)
        critical = special.fdtri(independent * kept, independent * freedom, 1 - _FALSE_ALARMS)
        kept *= bool(explained[kept] > critical * kept * scatter)
    smooth: Floats = mean + shapes[:, :kept] @ amounts[:kept]
    return smooth
