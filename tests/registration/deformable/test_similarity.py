import numpy as np
import torch
from scipy import ndimage

from bigcount.registration.deformable.similarity import BinnedPair


def test_the_pixel_costs_are_least_at_the_true_shift_whatever_the_tones():
    grey = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 3)
    grey = (grey - grey.min()) / np.ptp(grey)
    images = np.roll(grey, (1, -1), (0, 1)), 2 * np.abs(grey - 0.5)
    pair = BinnedPair(*(torch.tensor(47 * image).round().int() for image in images), torch.ones(128, 128))
    aligned = BinnedPair(pair.section.roll((-1, 1), (0, 1)), pair.reference, pair.weights)
    assert 1 < pair.nmi() < aligned.nmi() < 2
    costs = pair.shifted_costs([-2, -1, 0, 1, 2], lambda images: images.sum((1, 2)))
    assert divmod(costs.argmin().item(), 5) == (3, 1)
