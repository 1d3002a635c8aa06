"""Faults of real stacks, through the command and the real estimation."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage
from sectioning import bent, save, tissue, voxels

import bigcount
from bigcount.io.output import digest_of
from bigcount.registration.transforms import load_transforms

pytestmark = pytest.mark.slow

SHAPE = (96, 112)
BLANK, MISSING, UNRELATED, MISNAMED = 2, 4, 6, 7
GOOD = [0, 1, 3, 5, 7, 8]
QUICK = {"size": 96, "cells": 4}
MARK = (40, 60)


def cut(z):
    where = bent(SHAPE, z, degrees=7 * (z % 3 - 1), shift=(z % 4, -(z % 3)), bend=2).grid(*map(np.arange, SHAPE))
    return ndimage.map_coordinates(tissue(SHAPE), where, order=1, cval=240)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    images = {z: cut(z) for z in GOOD} | {BLANK: np.full(SHAPE, 240, np.uint8)}
    images[UNRELATED] = np.random.default_rng(0).integers(0, 256, (300, 40), np.uint8)
    sections = save(root / "in", {f"{z}.png": pixels for z, pixels in images.items() if z != MISNAMED})
    tifffile.imwrite(sections / f"{MISNAMED}.jpg", images[MISNAMED])
    before = digest_of(sections)
    options = [f"--{name}={value}" for name, value in QUICK.items()]
    command = [sys.executable, "-m", "bigcount_cli", "register", "in", "-o", "out", "--device=cpu", "--workers=1"]
    done = subprocess.run([*command, *options, "--json"], cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert digest_of(sections) == before
    assert done.stdout == (root / "out/summary.json").read_text()
    flags = {plane["z"]: plane["flag"] for plane in json.loads(done.stdout)["flagged"]}
    volume = voxels(root / "out/volume.ome.zarr")
    return SimpleNamespace(
        sections=sections, images=images, out=root / "out", said=done.stderr, flags=flags, volume=volume
    )


def likeness(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_a_blank_section_and_a_missing_number_are_flagged_and_bridged(run):
    assert run.flags == {BLANK: "blank", MISSING: "missing", UNRELATED: "unrelated"}
    assert "Flagged as blank: 2.png (z 2)" in run.said
    assert "Flagged as missing: z 4" in run.said
    for z in (BLANK, MISSING):
        np.testing.assert_allclose(run.volume[z], run.volume[[z - 1, z + 1]].mean(axis=0), atol=0.5)
        assert likeness(run.volume[z - 1], run.volume[z + 1]) > 0.97


def test_an_unrelated_image_is_flagged_and_the_canvas_stays_bounded(run):
    assert "Flagged as unrelated: 6.png" in run.said
    assert (np.array(run.volume.shape[1:]) < 1.5 * np.array(SHAPE)).all()
    assert likeness(run.volume[UNRELATED], run.volume[0]) < 0.5


def test_tiff_data_named_jpg_is_read(run):
    assert likeness(run.volume[MISNAMED], run.volume[0]) > 0.97 > likeness(cut(MISNAMED), cut(0))


def test_a_marked_pixel_lands_on_its_warped_mark_and_returns(run, client, tmp_path):
    marks = {z: np.zeros(pixels.shape, np.float32) for z, pixels in run.images.items()}
    for z in GOOD:
        marks[z][MARK] = 1
    store = bigcount.warp(run.out, [marks.get(z) for z in range(9)], tmp_path / "marks.ome.zarr", client=client)
    points = pd.DataFrame([(z, *MARK) for z in GOOD], columns=list("zyx"))
    there = bigcount.map_points(run.out, points, to="volume")
    np.testing.assert_allclose(there[["y", "x"]], [ndimage.center_of_mass(voxels(store)[z]) for z in GOOD], atol=0.15)
    np.testing.assert_allclose(bigcount.map_points(run.out, there, to="section"), points, atol=1e-3)


def test_the_saved_transforms_give_the_same_image(run, client, tmp_path):
    again = bigcount.warp(run.out, run.sections, tmp_path / "again.ome.zarr", client=client)
    assert digest_of(again) == digest_of(run.out / "volume.ome.zarr")


def test_the_result_does_not_depend_on_the_workers(run, client, tmp_path):
    again = bigcount.register(run.sections, tmp_path, client=client, device="cpu", **QUICK)
    assert load_transforms(again).to_bytes() == (run.out / "transforms.safetensors").read_bytes()
    np.testing.assert_array_equal(voxels(again.volume), run.volume)


def test_coarse_references_give_the_frame(client, tmp_path):
    sections = save(tmp_path / "in", {f"s{z}.png": cut(z) for z in range(3)})
    coarse = 255 - tissue(SHAPE).reshape(48, 2, 56, 2).mean(axis=(1, 3)).astype(np.uint8)
    references = save(tmp_path / "faces", {f"face_{z:03}.png": coarse for z in range(3)})
    done = bigcount.register(sections, tmp_path / "out", reference=references, client=client, device="cpu", **QUICK)
    assert done.table["reference"].tolist() == ["face_000.png", "face_001.png", "face_002.png"]
    assert min(likeness(plane, tissue(SHAPE)) for plane in voxels(done.volume)) > 0.95
