"""The error measures of Baker et al., "A Database and Evaluation Methodology for Optical Flow", IJCV 2011.

Displacements are shaped (section, 2, y, x), and images and masks (section, y, x).
"""

import numpy as np
from scipy import ndimage

_EPSILON = 1.0  # in grey levels per pixel, squared, for images from 0 to 255


def angular_error(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The angle in degrees between the vectors (dy, dx, 1), at each pixel."""
    lengths = np.sqrt((1 + np.square(found).sum(axis=1)) * (1 + np.square(truth).sum(axis=1)))
    return np.degrees(np.arccos(np.clip((1 + (found * truth).sum(axis=1)) / lengths, -1, 1)))


def endpoint_error(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.linalg.norm(found - truth, axis=1)


def interpolation_errors(images: np.ndarray, true_images: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    """The root-mean-square difference, plain and normalised by the true image's gradient."""
    squares = np.square(images - true_images)[mask]
    slopes = np.square(np.gradient(true_images, axis=(1, 2))).sum(axis=0)[mask]
    return float(np.sqrt(squares.mean())), float(np.sqrt((squares / (slopes + _EPSILON)).mean()))


def warp(images: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    places = displacements + np.indices(images.shape[1:])
    return np.array([ndimage.map_coordinates(*pair, mode="nearest") for pair in zip(images, places, strict=True)])
