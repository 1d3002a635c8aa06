import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import bigcount
from bigcount import BigcountError
from bigcount.backend import get_backend
from bigcount.training import synthesise


def test_a_folder_holds_matching_images_masks_distances_and_centres(tmp_path, device, count):
    counts = bigcount.synthesise(tmp_path / "s", volumes=2, shape=(32, 48, 56), diameter=10, nuclei=30, device=device)
    pairs, diameter = synthesise.read_pairs(tmp_path / "s")
    assert (counts, diameter) == ([30, 30], 10)
    assert not np.array_equal(pairs[0].labels, pairs[1].labels)
    pair, folder = pairs[1], tmp_path / "s/001"
    np.testing.assert_allclose(pair.distance, ndimage.distance_transform_edt(pair.binary), rtol=1e-6)
    centres = pd.read_csv(folder / "centres.csv")
    assert list(pair.labels[*centres[["z", "y", "x"]].round().astype(int).to_numpy().T]) == list(centres.id)
    assert bigcount.evaluate(count(folder / "image.zarr", diameter=10), folder / "labels.zarr").overall.f1 > 0.95


def test_numpy_numbers_are_taken_as_options(tmp_path):
    bigcount.synthesise(tmp_path / "s", volumes=1, shape=16, diameter=np.float32(6), seed=np.int64(1), device="cpu")
    assert synthesise.read_pairs(tmp_path / "s")[1] == 6


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), number=st.integers(1, 40))
def test_the_number_asked_for_is_exact_and_no_two_nuclei_join_in_the_mask(seed, number):
    pair, centres = synthesise.make_pair(np.random.default_rng(seed), get_backend("cpu"), (30, 36, 40), 9, number)
    assert len(centres) == number == pair.labels.max()
    components, found = ndimage.label(pair.binary)
    assert len(np.unique(np.stack([components, pair.labels])[:, pair.binary > 0], axis=1).T) == found


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"nuclei": 5000}, "Only about"),
        ({"nuclei": 0}, "nuclei="),
        ({"volumes": 0}, "volumes="),
        ({"shape": 4096}, "over the limit"),
        ({"shape": (1, 64, 64)}, "two nuclei wide"),
        ({"diameter": float("nan")}, "diameter="),
        ({"spcyclegan": "nowhere"}, "no file"),
    ],
)
def test_bad_options_leave_nothing_behind(tmp_path, options, reason):
    with pytest.raises(BigcountError, match=reason):
        bigcount.synthesise(tmp_path / "s", **{"shape": 32} | options)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_run_leaves_nothing_behind(tmp_path, monkeypatch):
    made = [synthesise.make_pair(np.random.default_rng(0), get_backend("cpu"), (24, 24, 24), 9)]
    monkeypatch.setattr(synthesise, "make_pair", lambda *_: made.pop())
    with pytest.raises(IndexError):
        bigcount.synthesise(tmp_path / "s", shape=24)
    assert not list(tmp_path.iterdir())


def test_a_callback_hears_of_each_volume(tmp_path):
    heard = []
    bigcount.synthesise(tmp_path / "s", volumes=2, shape=18, diameter=6, progress=lambda *report: heard.append(report))
    assert heard == [("Synthesising", done, 2) for done in range(3)]
