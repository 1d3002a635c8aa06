import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import bigcount
from bigcount.synthetic.nuclei import Packing
from bigcount.synthetic.optics import Optics, photograph
from bigcount.synthetic.scene import simulate
from bigcount.synthetic.stain import Stain


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6))
def test_any_random_scene_is_finite_and_has_one_core_for_each_nucleus(seed):
    rng = np.random.default_rng(seed)
    kinds = {"packing": Packing.random(rng), "look": Stain.random(rng), "optics": Optics.random(rng, 12)}
    scene = simulate(rng, (36, 40, 44), 12, margin=1, **kinds)
    assert np.isfinite(scene.image).all()
    labels, count = ndimage.label(scene.distance > 0.5, np.ones((3, 3, 3)))
    assert sorted(labels[*np.rint(scene.centres).astype(int).T]) == list(range(1, count + 1))


def test_nuclei_have_the_diameter_asked_for_and_are_bright():
    scene = simulate(np.random.default_rng(0), (64, 64, 64), 10, packing=Packing(fill=0.1), margin=6)
    volume = (scene.distance > 0).sum() / len(scene.centres)
    assert np.cbrt(6 * volume / np.pi) == pytest.approx(10, rel=0.06)
    assert scene.image[scene.distance > 0.5].mean() == pytest.approx(1, abs=0.2)
    assert np.median(scene.image) < 0.1


def test_the_image_has_the_microscopes_sampling():
    scene = simulate(np.random.default_rng(0), (40, 20, 20), 10, optics=Optics(step=(4, 1, 1)))
    assert (scene.image.shape, scene.distance.shape) == ((10, 20, 20), (40, 20, 20))


@pytest.mark.parametrize(("blur_z", "defocus"), [(0.05, 0), (0.3, 0), (0.15, 1)])
def test_the_glow_ends_where_a_ball_looks_a_third_as_bright(blur_z, defocus):
    optics = Optics(blur_z=blur_z, defocus=defocus, unevenness=0, read_noise=0, shot_noise=0)
    ball = np.linalg.norm(np.indices((81, 61, 61)).T - (40, 30, 30), axis=-1).T < 10
    light = photograph(np.random.default_rng(0), ball.astype(np.float32), 20, optics)[:, 30, 30]
    assert (light > light[40] / 3).sum() / 2 == pytest.approx(10 + optics.glow(20), abs=1)


def test_a_seed_stands_for_its_generator():
    seeded, drawn = (bigcount.simulate(rng, (16, 20, 24), 8) for rng in (5, np.random.default_rng(5)))
    assert np.array_equal(seeded.image, drawn.image)


@pytest.mark.parametrize(("shape", "diameter", "reason"), [((16, 16), 8, "shape="), ((16, 16, 16), 0, "diameter=")])
def test_an_impossible_scene_is_refused(shape, diameter, reason):
    with pytest.raises(bigcount.BigcountError, match=reason):
        bigcount.simulate(0, shape, diameter)
