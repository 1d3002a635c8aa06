"""Plain background is left out, and the generator would have found nothing there."""

import re

import numpy as np
import pandas as pd
import pytest
from phantoms import assert_found, balls, scattered

from bigcount.backend import get_backend
from bigcount.counting import foreground
from bigcount.counting.calibration import Calibration
from bigcount.counting.methods import gan
from bigcount.counting.options import Options
from bigcount.geometry import Box
from bigcount.networks.model import Intensity, load_model


@pytest.fixture
def drawn(monkeypatch):
    """The sizes of all that the generator draws in blocks."""
    sizes, predict = [], gan.predict

    def watched(*arguments, parts, **keywords):
        sizes.extend(part.size for part in parts)
        return predict(*arguments, parts=parts, **keywords)

    monkeypatch.setattr(gan, "predict", watched)
    return sizes


@pytest.fixture
def no_rule(monkeypatch):
    return lambda: monkeypatch.setattr(foreground, "_LEAST_SHARE", -1)


@pytest.mark.parametrize("diameter", [(10, 10, 10), (3, 12, 12), (16, 16, 16)], ids=str)
@pytest.mark.parametrize("noise", [0, 0.02, 0.1])
def test_the_faintest_nuclei_that_the_generator_finds_are_kept(device, no_rule, diameter, noise):
    shape, stretch = tuple(6 * side for side in diameter), np.array(diameter) / 10

    def draw(brightness):
        centres = scattered((60, 60, 60), pitch=30) * stretch
        options = {"diameter": diameter, "background": 21_000, "noise": noise * 10_000, "blur": 0.8 * stretch}
        return balls(shape, centres, brightness=brightness * 10_000, **options)

    def sweep():
        method = gan.Gan.fit(shape, calibration, Options.load())
        block = Box.of(method.grid.model_shape)
        found = [method.find(get_backend(device), block, lambda box, i=image: i[box.slices]) for image in images]
        return [len(cores.sums) for cores in method.accept(each.cores for each in found)]

    calibration = Calibration(diameter, load_model().config.threshold, Intensity(20_000, 30_000), 10_000)
    images = [draw(max(noise, 0.025) * factor) for factor in (0.1, 0.6, 0.9, 1.4, 4)]
    with_rule = sweep()
    no_rule()
    assert with_rule == sweep()
    assert (with_rule[0], with_rule[-1]) == (0, 8)


@pytest.mark.parametrize("diameter", [9, 14])
@pytest.mark.slow
def test_the_generator_runs_only_near_nuclei(count, drawn, no_rule, diameter):
    # One lies on the corner of eight tiles, and one in the last plane of a ragged one.
    centres = np.array([(63.5, 63.5, 63.5), (126, 180, 20)]) * diameter / 9
    image = balls(tuple(side * diameter // 9 for side in (127, 192, 192)), centres, diameter=diameter)
    tables = []
    for block in (1, 1000):
        drawn.clear()
        result = count(image, diameter=diameter, block=block)
        assert_found(result, centres, within=diameter / 4)
        assert 0 < sum(drawn) < 2 * 64**3 or result.summary["device"] == "cuda"  # whose workers are other processes
        tables.append(result.nuclei)
    no_rule()
    assert tables[0].equals(tables[1])
    assert tables[0].equals(count(image, diameter=diameter).nuclei)


def test_shaded_photon_noise_is_background(count, drawn):
    light = balls((64, 192, 256), scattered((40, 40, 40)), background=0, noise=0) + np.linspace(100, 300, 256)
    assert count(np.random.default_rng(0).poisson(light), diameter=10).count == 8
    assert sum(drawn) <= light.size / 5


@pytest.mark.slow
def test_the_rule_changes_no_row_in_real_tissue(count, data, no_rule):
    index = pd.read_csv(data / "nuclei/index.csv").query("name.str.match('cellos|bbbc050-test')")

    def tables():
        sizes = ([float(size) for size in re.findall(r"[\d.]+", text)] for text in index.diameter_vox_zyx)
        images = (data / "nuclei" / name / "image.tif" for name in index.name)
        return [count(image, spacing=1, diameter=d).nuclei.to_csv() for image, d in zip(images, sizes, strict=True)]

    with_rule = tables()
    no_rule()
    assert len(with_rule) == 5
    assert with_rule == tables()


def covered(device, mask):
    backend = get_backend(device)
    boxes, times = foreground.bounding_boxes(backend, backend.xp.asarray(mask), 5), np.zeros(mask.shape, np.uint8)
    for box in boxes:
        times[box.slices] += 1
    return boxes, times


@pytest.mark.parametrize("marks", [0, 1, 5, 50, 5000])
def test_every_marked_voxel_is_in_one_box(device, marks):
    mask = np.zeros((70, 201, 190), bool)
    mask[*np.random.default_rng(marks).integers(mask.shape, size=(marks, 3)).T] = True
    boxes, times = covered(device, mask)
    assert times[mask].all()
    assert times.max() == bool(marks)
    assert sum(box.size for box in boxes) == times.sum()  # none reaches outside


def test_far_clumps_are_covered_apart_and_near_ones_together(device):
    mask = np.zeros((64, 256, 256), bool)
    mask[20:40, 20:40, 20:40] = mask[20:40, 20:40, 50:60] = mask[5:60, 200:, 200:] = True
    assert [box.shape for box in covered(device, mask)[0]] == [(32, 32, 48), (64, 64, 64)]
