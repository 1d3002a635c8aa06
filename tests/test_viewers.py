"""napari's and BrainGlobe's own readers open what bigcount writes.

They run in a process of their own, since dask and pandas behave differently where numba can be imported.
"""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from phantoms import balls, scattered

import bigcount

SHAPE, SPACING = (32, 48, 80), (2.0, 0.5, 0.5)
READ = """
import pathlib, pickle, numpy
from brainglobe_utils.IO.cells import get_cells
from napari_builtins.io import csv_to_layer_data, napari_get_reader
from napari_ome_zarr import napari_get_reader as get_ome_reader

def layer(get_reader, path):
    ((levels, *about),) = get_reader(path)(path)
    scale, kind = (about[0]["scale"], about[1]) if about[1:] else (None, None)
    return [numpy.asarray(level) for level in levels], scale, kind

read = {
    "points": csv_to_layer_data("out/napari_points.csv"),
    "cells": [[cell.z, cell.y, cell.x] for cell in get_cells("out/brainglobe_cells.xml", cells_only=True)],
    "plain labels": layer(napari_get_reader, "out/labels.ome.zarr"),
    "labels": layer(get_ome_reader, "out/labels.ome.zarr"),
}
pathlib.Path("read.pickle").write_bytes(pickle.dumps(read))
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    if "BIGCOUNT_VIEWERS" not in os.environ:
        pytest.skip("BIGCOUNT_VIEWERS does not name a folder with napari and BrainGlobe; scripts/test sets it")
    image = balls(SHAPE, [*scattered(SHAPE), (0, 16, 16)], diameter=7)
    options = {"method": "watershed", "diameter": (14, 3.5, 3.5), "labels": True, "device": "cpu", "workers": 1}
    regions = np.full(SHAPE, 2**31 + 1, np.uint32)
    out = tmp_path_factory.mktemp("viewers") / "out"
    return bigcount.count(image, out=out, spacing=SPACING, regions=regions, **options)


@pytest.fixture(scope="module")
def read(result):
    for to in ("napari", "brainglobe"):
        bigcount.export(result, to)
    folder = result.path.parent
    env = os.environ | {"PYTHONPATH": os.environ["BIGCOUNT_VIEWERS"], "XDG_CACHE_HOME": str(folder / "cache")}
    run = subprocess.run([sys.executable, "-c", READ], cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return pickle.loads((folder / "read.pickle").read_bytes())


def test_napari_reads_the_points_and_their_features(result, read):
    points, about, kind = read["points"]
    assert (kind, len(points)) == ("points", 31)
    assert points.tolist() == result.points.tolist()
    features = result.nuclei.drop(columns=["z", "y", "x"])
    assert {"id", "score", "touches_face", "region"} <= set(features)
    assert set(features.touches_face) == {False, True}
    for name, values in features.items():
        assert about["properties"][name].tolist() == values.tolist(), name


def test_brainglobe_reads_the_nearest_voxels(result, read):
    assert read["cells"] == np.floor(result.points + 0.5).tolist()


@pytest.mark.parametrize("layer", ["plain labels", "labels"])
def test_napari_reads_the_labels_under_the_points(result, read, layer):
    finest, coarser = read[layer][0]
    np.testing.assert_array_equal(finest, result.labels)
    assert coarser.shape == (32, 24, 40)
    assert finest[*np.rint(read["points"][0]).astype(int).T].tolist() == result.nuclei.id.tolist()


def test_the_ome_zarr_plugin_sees_labels_with_their_spacing(read):
    _, scale, kind = read["labels"]
    assert (tuple(scale), kind) == (SPACING, "labels")
