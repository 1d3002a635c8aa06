"""The ways in which other counters have failed their users, each with its right answer."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from phantoms import assert_found, balls, scattered
from scipy import ndimage
from scipy.spatial.distance import cdist

from bigcount import BigcountError
from bigcount.blockwise.tiling import plan_tiling

BASELINES = ["watershed", "objects"]


@pytest.mark.parametrize(("method", "diameter"), [("gan", 9), ("watershed", 10), ("objects", 9)])
@pytest.mark.slow
def test_nuclei_on_a_face_an_edge_and_a_corner_of_blocks_count_once(count, method, diameter):
    centres = [(63.5, 30, 30), (63.5, 63.5, 100), (63.5, 63.5, 63.5)]
    result = count(balls((128,) * 3, centres, diameter=diameter), diameter=diameter, block=64, method=method)
    assert (result.summary["blocks"], result.summary["block"]) == (8, [64] * 3)
    assert_found(result, centres)
    assert list(result.nuclei.id) == [1, 2, 3]


def test_a_nucleus_in_the_last_ragged_block_keeps_its_position(count):
    centres = [(75, 139, 151)]
    result = count(balls((83, 149, 161), centres), diameter=10, block=1)
    assert result.summary["blocks"] == 18
    assert_found(result, centres)


@pytest.mark.parametrize(
    ("method", "block", "blocks"), [("gan", 1000, 1), ("gan", 1, 64), ("objects", 1000, 1), ("objects", 80, 64)]
)
@pytest.mark.slow
def test_more_nuclei_than_sixteen_bits_can_number(count, tmp_path, method, block, blocks):
    cell = balls((7, 7, 7), [(3, 3, 3)], diameter=5.5, noise=0, blur=0.5)
    result = count(np.tile(cell, (41, 41, 41)), diameter=5.5, block=block, method=method, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["blocks"] == blocks
    assert result.count == summary["count"] == 68_921
    assert list(pd.read_csv(tmp_path / "nuclei.csv").id) == list(range(1, 68_922))


def test_a_block_past_32_bit_indices_is_split():
    shape = (2048, 2048, 2048)
    tiling = plan_tiling(shape, (128, 128, 128), (1, 1, 1), shape, slots=1)
    assert max(block.size for block in tiling.blocks()) < 2**31
    assert sum(block.size for block in tiling.blocks()) == 2048**3


@pytest.mark.parametrize("noise", [0, 5, 150])
@pytest.mark.slow
def test_one_nucleus_in_a_large_noisy_volume(count, noise):
    centres = [(150, 40, 260)]
    assert_found(count(balls((192, 256, 320), centres, background=1000, noise=noise), diameter=12), centres)


@pytest.mark.slow
def test_nuclei_on_a_ramp_give_one_table_for_any_block(count):
    shape = (48, 150, 220)
    centres = scattered(shape)
    image = balls(shape, centres) * np.linspace(0.3, 1.5, shape[2]) + np.linspace(0, 600, shape[1])[:, None]
    results = [count(image, diameter=10, block=block) for block in (40, 110, 500)]
    assert len({result.summary["blocks"] for result in results}) == 3
    assert_found(results[0], centres)
    assert len({result.nuclei.to_csv() for result in results}) == 1


@pytest.mark.parametrize("value", [0, 777, -3.5, np.nan])
@pytest.mark.parametrize("method", ["gan", *BASELINES])
def test_a_constant_volume_gives_a_table_with_only_its_header(count, tmp_path, value, method):
    assert count(np.full((40, 50, 60), value), diameter=10, method=method, out=tmp_path).count == 0
    assert (tmp_path / "nuclei.csv").read_text() == "id,z,y,x,score,core_voxels,touches_face\n"


@pytest.mark.slow
def test_one_occupied_block_of_27(count):
    centres = scattered((48, 48, 48)) + 66
    result = count(balls((180,) * 3, centres, diameter=9, background=0, noise=0), diameter=9, block=60)
    assert result.summary["blocks"] == 27
    assert_found(result, centres)


NOISES = {
    "gaussian": lambda rng, shape: rng.normal(500, 40, shape),
    "uniform": lambda rng, shape: rng.integers(0, 65536, shape, np.uint16),
    "poisson": lambda rng, shape: rng.poisson(4, shape),
    "rare photons": lambda rng, shape: rng.poisson(0.01, shape),
    "clipped": lambda rng, shape: rng.normal(-1, 1, shape).clip(0),
    "smoothed": lambda rng, shape: ndimage.gaussian_filter(rng.normal(500, 40, shape), 0.6),
    "zero margins": lambda rng, shape: np.pad(rng.normal(500, 40, shape), 17),
    "uneven light": lambda rng, shape: rng.poisson(np.linspace(50, 900, shape[2]), shape),
    "hot pixels": lambda rng, shape: rng.normal(500, 20, shape) + 30_000 * (rng.random(shape[1:]) < 2e-4),
    "no noise, zero margins": lambda rng, shape: np.pad(np.full(shape, 500), 17),
}


@pytest.mark.parametrize("diameter", [10, (3, 6, 6)])
@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.slow
def test_noise_counts_nothing(count, kind, diameter):
    assert count(NOISES[kind](np.random.default_rng(0), (40, 100, 120)), diameter=diameter).count == 0


@pytest.mark.parametrize(("method", "diameter"), [("watershed", 10), ("watershed", (3, 6, 6)), ("objects", None)])
@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.slow
def test_noise_counts_nothing_with_a_baseline(count, kind, method, diameter):
    result = count(NOISES[kind](np.random.default_rng(0), (30, 64, 80)), diameter=diameter, method=method)
    assert (result.count, result.summary["threshold"]) == (0, None)


@pytest.mark.parametrize("method", BASELINES)
def test_a_baseline_finds_one_nucleus_where_otsus_threshold_would_halve_the_noise(count, method):
    centres = [(63.5, 63.5, 63.5)]  # on a corner of the survey's windows, too
    assert_found(
        count(balls((100, 100, 100), centres, background=1000, noise=150), diameter=10, method=method), centres
    )


def test_nuclei_at_the_faces_are_found_and_flagged(count):
    size = 100
    centres = []
    for axis, far, depth in itertools.product(range(3), (False, True), range(6)):
        across = [30 + 20 * (depth % 3), 40 + 20 * (depth // 3)]
        depth = max(depth, 0.5)  # a centre is known to about half a voxel, and one beyond the face is not counted
        centres.append(np.insert(np.array(across, float), axis, size - 1 - depth if far else depth))
    result = count(balls((size,) * 3, [*centres, (50, 50, 50)]), diameter=10)
    assert_found(result, [*centres, (50, 50, 50)], within=2)  # the visible part's centre lies further in
    assert result.nuclei.touches_face.sum() == len(centres)
    assert result.nuclei.query("not touches_face")[["z", "y", "x"]].round().to_numpy().tolist() == [[50, 50, 50]]


def test_one_plane_is_refused(count):
    with pytest.raises(BigcountError, match="not a 3D volume"):
        count(balls((1, 64, 64), [(0, 30, 30)]), diameter=10)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("thickness", [5, 8, 12])
@pytest.mark.slow
def test_a_volume_thinner_than_the_halo_is_counted(count, thickness, axis):
    centres = scattered((16, 80, 80))
    centres[:, 0] = (thickness - 1) / 2
    assert count(np.moveaxis(balls((thickness, 80, 80), centres), 0, axis), diameter=10).count == 25


def test_a_volume_thinner_than_half_a_nucleus_is_refused(count):
    with pytest.raises(BigcountError, match="3 voxels thick in z"):
        count(balls((3, 64, 64), [(1, 30, 30)]), diameter=10)


def with_bad_voxels(image, value, share):
    return np.where(np.random.default_rng(1).random(image.shape) < share, value, image)


SPOILERS = {
    "nan": lambda image: with_bad_voxels(image, np.nan, 0.02),
    "inf": lambda image: with_bad_voxels(image, np.inf, 0.01),
    "-inf": lambda image: with_bad_voxels(image, -np.inf, 0.01),
    "largest float": lambda image: with_bad_voxels(image, np.finfo(float).max, 0.001),
    "nan margins": lambda image: np.pad(image, 30, constant_values=np.nan),
    "zero margins": lambda image: np.pad(image, ((9, 0), (70, 21), (0, 100))),
    "far darker margins": lambda image: np.pad(image, 20, constant_values=-9999),
    "masked margins": lambda image: np.ma.masked_equal(np.pad(image, 20, constant_values=65535), 65535),
    "negative values": lambda image: image - 20_000,
    "tiny values": lambda image: image * 1e-9,
    "float16": lambda image: image.astype(np.float16),
    "big-endian": lambda image: image.astype(">u2"),
}


@pytest.mark.parametrize("diameter", [9, 12])
@pytest.mark.parametrize("kind", SPOILERS)
@pytest.mark.slow
def test_bad_values_give_the_clean_count(count, kind, diameter):
    centres = scattered((54, 72, 90), pitch=18)
    clean = balls((54, 72, 90), centres, diameter=diameter, background=3000, brightness=500).astype(np.float64)
    assert count(SPOILERS[kind](clean), diameter=diameter).count == len(centres)


@pytest.mark.parametrize("method", BASELINES)
@pytest.mark.parametrize("kind", [kind for kind in SPOILERS if kind not in ("-inf", "masked margins", "big-endian")])
@pytest.mark.slow
def test_bad_values_give_a_baseline_the_clean_count(count, kind, method):
    centres = scattered((54, 54, 72), pitch=18)
    clean = balls((54, 54, 72), centres, background=3000, brightness=500).astype(np.float64)
    assert count(SPOILERS[kind](clean), diameter=10, method=method).count == len(centres)


@pytest.mark.parametrize("diameter", [(2, 12, 12), (4, 4, 4), (5, 20, 20), (28, 28, 28)])
@pytest.mark.slow
def test_nuclei_of_other_sizes(count, diameter):
    centres = (scattered((48, 64, 64)) + 0.5) / 10 * diameter - 0.5
    shape = tuple(round(size * across / 10) for size, across in zip((48, 64, 64), diameter, strict=True))
    image = balls(shape, centres, diameter=diameter, blur=0.5)
    assert_found(count(image, diameter=diameter), centres, within=max(diameter) / 5 + 0.5)


@pytest.mark.parametrize("where", [np.s_[29:35, 29:35, 29:35], np.s_[31:33, 31:33, 31:33], np.s_[32]])
def test_something_saturated_does_not_hide_the_nuclei(count, where):
    centres = scattered((64, 64, 64), jitter=1)
    image = balls((64, 64, 64), centres, brightness=300, noise=10)
    image[where] = 65535
    found = count(image, diameter=10).nuclei[["z", "y", "x"]]
    clear = centres[abs(centres[:, 0] - 32) > 16]
    assert cdist(clear, found).min(axis=1).max() <= 1
    assert len(found) <= len(centres) + 1


def test_faint_nuclei_in_bright_tissue_in_a_dark_medium(count):
    centres = scattered((48, 64, 64))
    image = balls((88, 104, 104), centres + 20, background=100, brightness=200, noise=10)
    image[15:-15, 15:-15, 15:-15] += 2000
    assert_found(count(image, diameter=10), centres + 20)


@pytest.mark.parametrize("pitch", [6, 8])
@pytest.mark.slow
def test_tiny_sharp_nuclei_are_not_taken_for_noise(count, pitch):
    centres = scattered((48, 48, 48), pitch=pitch, jitter=0)
    assert count(balls((48, 48, 48), centres, diameter=3, blur=0, noise=5), diameter=3).count == len(centres)


def test_a_binary_mask_is_counted(count):
    centres = scattered((48, 64, 64))
    assert_found(count(balls((48, 64, 64), centres, background=0, noise=0, blur=0) > 0, diameter=10), centres)
