import numpy as np
import pytest
import torch
from scipy import ndimage

from bigcount.registration.affine.pairwise import CHANCE, find_scale, match_images
from bigcount.registration.affine.stack import find_trend, remove_drift
from bigcount.registration.deformable.grid import Grid
from bigcount.registration.deformable.similarity import BinnedPair
from bigcount.registration.images import ImagePyramid, blur, dilate
from bigcount.registration.sections import open_stack
from bigcount.registration.transforms import Transform, apply_affine, corners, rotation, translation

CPU = torch.device("cpu")


def random_controls(seed, size):
    rng = np.random.default_rng(seed)
    grid = Grid(tuple(rng.integers(20, 90, 2).tolist()), rng.uniform(6, 30), CPU)
    return grid, torch.tensor(rng.normal(0, size * grid.spacing, (2, *grid.shape)), dtype=torch.float32)


@pytest.mark.parametrize("seed", range(8))
def test_a_finer_grid_holds_the_same_deformation(seed):
    grid, controls = random_controls(seed, 1)
    finer = grid.halved().at(1).displacement(grid.halve(controls))
    np.testing.assert_allclose(finer, grid.at(1).displacement(controls), atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_no_deformation_folds_and_each_can_be_undone(seed):
    grid, controls = random_controls(seed, 3)
    controls = grid.unfolded(controls)
    transform = Transform(np.eye(3)[:2], controls.numpy(), grid.spacing)
    mapped = transform.grid(*(np.arange(side, dtype=float) for side in grid.extent))
    np.testing.assert_allclose(mapped + 0.5, grid.at(1).positions(controls), atol=1e-3)
    (yy, yx), (xy, xx) = map(np.gradient, mapped)
    assert (yy * xx - yx * xy).min() > 0
    points = np.random.default_rng(seed).uniform(-20, 110, (200, 2))
    np.testing.assert_allclose(transform.to_volume(transform.to_section(points)), points, atol=1e-3)


def test_unfolding_leaves_gentle_parts_alone():
    grid = Grid((200, 200), 10, CPU)
    controls = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (2, *grid.shape)), dtype=torch.float32)
    controls[0, 3, 3] = 12
    np.testing.assert_allclose(grid.unfolded(controls)[:, 8:], controls[:, 8:], atol=1e-4)


@pytest.mark.parametrize("reach", [0, 1, 4, 7, 40])
def test_dilation_agrees_with_scipy(reach):
    image = np.random.default_rng(reach).random((19, 30))
    assert np.array_equal(dilate(torch.tensor(image), reach), ndimage.maximum_filter(image, 2 * reach + 1))


def test_the_pixel_costs_are_least_at_the_true_shift_whatever_the_tones():
    grey = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 3)
    grey = (grey - grey.min()) / np.ptp(grey)
    images = np.roll(grey, (1, -1), (0, 1)), 2 * np.abs(grey - 0.5)
    pair = BinnedPair(*(torch.tensor(47 * image).round().int() for image in images), torch.ones(128, 128))
    aligned = BinnedPair(pair.section.roll((-1, 1), (0, 1)), pair.reference, pair.weights)
    assert 1 < pair.nmi() < aligned.nmi() < 2
    costs = pair.shifted_costs([-2, -1, 0, 1, 2], lambda images: images.sum((1, 2)))
    assert divmod(costs.argmin().item(), 5) == (3, 1)


def test_a_trend_is_found_only_where_there_is_one():
    scatter = np.random.default_rng(0).normal(size=(40, 2))
    np.testing.assert_allclose(find_trend(scatter), np.tile(scatter.mean(0), (40, 1)))
    bow = np.outer(np.linspace(-1, 1, 40) ** 2, [20, -5])
    assert np.abs(find_trend(bow + scatter) - bow).mean() < 0.4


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


@pytest.mark.parametrize("sigma", [0.7, 3, 20])
def test_a_blur_is_a_gaussian_mean_of_the_pixels_that_there_are(sigma):
    image = np.random.default_rng(0).random((130, 95), np.float32)
    sums, weights = (ndimage.gaussian_filter(each, sigma, mode="constant") for each in (image, np.ones_like(image)))
    np.testing.assert_allclose(blur(torch.tensor(image), sigma), sums / weights, atol=1e-3)


@pytest.mark.parametrize("count", [5, 8, 12, 40])
@pytest.mark.parametrize(("degrees", "pixels"), [(180, 0), (20, 30)])
def test_careless_mounting_is_never_taken_for_a_twist_or_a_curve(count, degrees, pixels):
    rng, extents = np.random.default_rng(count), [np.array([200.0, 200.0])] * count
    for _ in range(40):
        places = 100 + rng.uniform(-pixels, pixels, (count, 2))
        angles = np.radians(rng.uniform(-degrees, degrees, count))
        poses = [translation(place) @ rotation(angle) for place, angle in zip(places, angles, strict=True)]
        changes = np.linalg.inv(poses) @ remove_drift(poses, list(places), extents)
        assert np.ptp(changes, axis=0).max() < 1e-6


def test_a_short_stack_that_is_aligned_keeps_its_curve():
    bow = np.outer(np.linspace(-1, 1, 6) ** 2, [20, 5]) + np.random.default_rng(0).normal(100, 0.1, (6, 2))
    poses = remove_drift(list(map(translation, bow)), list(bow), [np.array([200.0, 200.0])] * 6)
    assert np.ptp(poses, axis=0).max() < 0.5
