"""Random numbers, smooth random fields and blur: the simulator's raw material."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from bigcount.geometry import Shape

Field = NDArray[np.float32]  #: (z, y, x)
_lock, _limit = threading.Lock(), contextlib.ExitStack()
_users = 0


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draw a number between ``low`` and ``high`` whose logarithm is uniform."""
    return float(low * (high / low) ** rng.random())


def sometimes(rng: np.random.Generator, chance: float, low: float, high: float) -> float:
    """Draw log-uniformly with the given chance, and return 0 otherwise."""
    return log_uniform(rng, low, high) if rng.random() < chance else 0.0


def texture(rng: np.random.Generator, shape: Shape, sigma: float, strength: float) -> Field:
    """Return a positive field of mean 1, with grains of ``sigma`` voxels and a log-normal σ of ``strength``."""
    return np.exp(strength * smooth_noise(rng, shape, sigma) - strength**2 / 2)


def smooth_noise(rng: np.random.Generator, shape: Shape, sigma: float) -> Field:
    """Return a Gaussian random field of unit variance: white noise blurred by ``sigma`` voxels."""
    pitch = max(1.3 * sigma, 1)
    knots = [int(size / pitch) + 5 for size in shape]
    matrices = []
    for size, count in zip(shape, knots, strict=True):
        weights = _gaussians(np.arange(size) / pitch + 1.5 + rng.random(), count, sigma / pitch)
        matrices.append(weights / np.linalg.norm(weights, axis=1, keepdims=True))
    return _along_axes(rng.standard_normal(knots, dtype=np.float32), matrices)


def blur(field: Field, sigma: Sequence[float], shape: Shape | None = None, shift_z: float = 0, trim: int = 0) -> Field:
    """Blur by ``sigma`` voxels, and sample the same extent, less ``trim`` voxels at each face, at ``shape`` points."""
    matrices = []
    for size, samples, width, shift in zip(field.shape, shape or field.shape, sigma, (shift_z, 0, 0), strict=True):
        at = (np.arange(samples) + 0.5) * (size - 2 * trim) / samples - 0.5 + shift + trim
        weights = _gaussians(at, size, max(width, 0.2))
        matrices.append(weights / weights.sum(axis=1, keepdims=True))
    return _along_axes(field, matrices)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep NumPy's matrix products on the calling thread, where their last bits do not depend on the cores.

    The simulator's products are many and small, and BLAS threads take ten times as long when torch wants the same
    cores. The setting is the whole process's, so the first thread to come makes it and the last to leave undoes it.
    """
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _gaussians(at: NDArray[np.floating], size: int, sigma: float) -> NDArray[np.floating]:
    """Return one row for each position: Gaussian weights of the ``size`` samples around it."""
    # The cap keeps weights clear of denormal numbers, which are slow.
    return np.exp(-np.minimum(0.5 * ((at[:, None] - np.arange(size)) / sigma) ** 2, 20))


@one_blas_thread()
def _along_axes(field: Field, matrices: Iterable[NDArray[np.floating]]) -> Field:
    z, y, x = (matrix.astype(np.float32) for matrix in matrices)
    planes = y @ (field @ x.T)
    return (z @ planes.reshape(len(field), -1)).reshape(len(z), len(y), len(x))
