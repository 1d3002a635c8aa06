import numpy as np
import pytest
import torch
from scipy import ndimage

from bigcount.registration.affine.pairwise import CHANCE, find_scale, match_images
from bigcount.registration.images import ImagePyramid
from bigcount.registration.sections import open_stack
from bigcount.registration.transforms import apply_affine, corners, rotation, translation

CPU = torch.device("cpu")


def tissue(seed):
    noise = np.random.default_rng(seed).normal(size=(2, 200, 200))
    texture = ndimage.gaussian_filter(noise[0], 2.5) * 1.5 + 0.5
    return texture * (np.hypot(*np.indices((200, 200)) - 100) < 70 + 300 * ndimage.gaussian_filter(noise[1], 12))


def pictures(*images):
    return [ImagePyramid(section, 512, CPU) for section in open_stack(list(images)).sections]


@pytest.mark.parametrize(("degrees", "scale"), [(0, 1), (47, 1), (-122, 1.06), (180, 0.95), (80, 2.6), (-20, 0.6)])
def test_a_match_finds_any_rotation_in_an_opposite_stain(degrees, scale):
    shape = round(230 * scale), round(210 * scale)
    true = translation(np.multiply(shape, (0.55, 0.46))) @ rotation(np.radians(degrees), scale)
    true = true @ np.diag([1.04, 0.98, 1]) @ translation(-100)
    back = translation(-0.5) @ np.linalg.inv(true) @ translation(0.5)
    moved = 1 - ndimage.affine_transform(tissue(0), back, output_shape=shape, order=1).clip(0) ** 0.6
    found = (match_images if abs(scale - 1) < 0.1 else find_scale)(*pictures(tissue(0), moved))
    points = corners((100, 100)) + 50
    np.testing.assert_allclose(apply_affine(found.affine, points), apply_affine(true, points), atol=0.6 * max(scale, 1))
    assert found.score > 5 * CHANCE
