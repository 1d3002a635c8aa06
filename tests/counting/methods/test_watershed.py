import numpy as np
import pytest
import zarr
from phantoms import assert_found, balls, scattered
from scipy import ndimage

from bigcount.backend import get_backend
from bigcount.counting.methods import watershed


def test_touching_nuclei_are_split(count):
    centres = [(20, 20, 12 + 9 * step) for step in range(4)]
    image = balls((40, 40, 56), centres)
    assert count(image, method="objects", threshold=700).count == 1
    assert_found(count(image, method="watershed", diameter=10), centres)


@pytest.mark.parametrize("diameter", [(3, 15, 15), (20, 20, 20)])
def test_nuclei_with_dark_nucleoli_count_once_and_specks_never(count, diameter):
    diameter = np.array(diameter)
    shape = tuple(4 * diameter)
    centres = scattered((40, 40, 40), pitch=20, jitter=1) / 10 * diameter
    image = balls(shape, centres, diameter=diameter, background=1200, blur=0.5)
    image -= balls(shape, centres, diameter=0.4 * diameter, background=0, noise=0, blur=0.5)
    image += balls(shape, [2 * diameter], diameter=0.25 * diameter, background=0, noise=0, blur=0.5)
    assert_found(count(image, method="watershed", diameter=diameter), centres, within=2)


def test_the_threshold_is_an_intensity_and_the_summary_repeats_the_run(count):
    bright, dim = [(16, 16, 16)], [(16, 16, 48)]
    image = balls((32, 32, 64), bright) + balls((32, 32, 64), dim, brightness=400, background=0, noise=0)
    assert_found(count(image, method="watershed", diameter=10, threshold=400), bright + dim)
    assert_found(count(image, method="watershed", diameter=10, threshold=1000), bright)

    first = count(image[4:28, 4:28], method="watershed")
    assert (first.summary["method"], first.summary["diameter_estimated"]) == ("watershed", True)
    assert first.summary["model"]["sha256"]
    again = count(
        image[4:28, 4:28], method="watershed", **{key: first.summary[key] for key in ("diameter", "threshold")}
    )
    assert first.count > 0
    assert again.nuclei.equals(first.nuclei)
    assert again.summary["model"] is None


@pytest.mark.parametrize("threshold", [None, 150])  # the second leaves areas deeper than the distance transform goes
def test_blocks_and_chunks_do_not_change_the_table(count, threshold):
    rng = np.random.default_rng(0)
    image = ndimage.gaussian_filter(rng.random((30, 90, 130)) < 0.002, (1.5, 3, 3), output=np.float32) * 2e5
    image[10:, 20:70, 40:100] += 300
    image[::3, ::11, ::7] = np.nan
    options = {"method": "watershed", "diameter": (6.3, 11, 9.5), "threshold": threshold}
    whole = count(image, **options, block=1000)
    cut = count(zarr.create_array({}, data=image, chunks=(7, 50, 33)), **options, block=1)
    assert (whole.summary["blocks"], cut.summary["blocks"]) == (1, 6)
    assert whole.count > 50
    assert cut.nuclei.to_csv() == whole.nuclei.to_csv()


def test_the_distance_transform_in_pieces_is_that_of_the_whole(device, monkeypatch):
    monkeypatch.setattr(watershed, "_PIECE", 16)
    backend = get_backend(device)
    mask = np.random.default_rng(0).random((30, 40, 50)) > 0.0005
    expected = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1, 1:-1]
    assert expected.max() > watershed._DEEPEST
    depth = backend.to_host(watershed._depth(backend, backend.xp.asarray(mask)))
    np.testing.assert_allclose(depth, np.minimum(expected, watershed._DEEPEST), rtol=1e-6)
