"""Warping, with transforms that are known."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from phantoms import balls, scattered
from scipy import ndimage
from sectioning import save, tissue, voxels

import bigcount
from bigcount import BigcountError
from bigcount.io.ome_zarr import local_mean
from bigcount.registration import warp

MOTION = {"degrees": 25, "shift": (3, -2), "bend": 3}
PLANES = np.stack([tissue(seed=seed) for seed in range(4)])


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(warp, "_SIDES", (128,))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_tiles_equal_a_whole_warp_at_every_level(place, small_tiles, tmp_path, dtype):
    image = tissue((150, 270)).astype(dtype)
    for name in ("1.tif", "2.tif"):
        tifffile.imwrite(save(tmp_path / "in", {}) / name, image, tile=(32, 32), compression="zlib")
    done = place(tmp_path / "in", motion=MOTION)
    volume, where = voxels(done.volume), done.alignment.placements[1].transform.grid(np.arange(150.0), np.arange(270.0))
    assert (done.summary["tiles"], volume.dtype) == (12, dtype)
    expected = ndimage.map_coordinates(image, where, float, order=1, cval=240)
    np.testing.assert_allclose(volume[1], expected, atol=0.001 if dtype == "f4" else 0.501)
    np.testing.assert_array_equal(voxels(done.volume, 1), local_mean(volume, (1, 2, 2)))


def test_the_volume_is_valid_ome_zarr_with_its_colours_and_spacing(place):
    colour = np.dstack([PLANES[0], PLANES[1], PLANES[2]])
    done = place([colour, PLANES[3]], spacing=(20, 0.5, 0.5), pixel=1.5)
    yaozarrs.validate_zarr_store(str(done.volume))
    np.testing.assert_array_equal(voxels(done.volume), [[plane, PLANES[3]] for plane in PLANES[:3]])
    (seen,) = bigcount.describe(done.path)
    assert (list(seen.spacing_um), list(seen.channels)) == ([20, 0.75, 0.75], ["R", "G", "B"])
    shown = zarr.open_group(done.volume).attrs["ome"]["omero"]["channels"]
    assert [channel["color"] for channel in shown] == ["FF0000", "00FF00", "0000FF"]


def test_the_files_give_what_they_know_of_the_spacing(place, tmp_path):
    for z in range(2):
        path = save(tmp_path / "in", {}) / f"{z}.tif"
        tifffile.imwrite(path, PLANES[z], imagej=True, resolution=(4, 4), metadata={"unit": "um"})
    assert list(bigcount.describe(place(tmp_path / "in").volume)[0].spacing_um) == [None, 0.25, 0.25]


def test_count_reads_the_output_folder(place, client):
    image, options = balls((32, 48, 64), scattered((32, 48, 64))), {"method": "objects", "diameter": 5}
    found = bigcount.count(place(image, spacing=0.5).path, **options, client=client, device="cpu")
    assert found.count == bigcount.count(image, spacing=0.5, **options, client=client, device="cpu").count > 20


def test_counts_are_kept_out_of_the_registration_itself(place, client):
    done = place([tissue()] * 3)
    with pytest.raises(BigcountError, match="holds a registration"):
        bigcount.count(done.path, out=done.path, diameter=8, client=client)


def test_gaps_are_bridged_from_good_neighbours_and_have_no_labels(place, client, tmp_path):
    def flat(value):
        return np.full((20, 20), value, np.uint8)

    sections = [None, flat(10), flat(255), flat(99), None, flat(50), flat(0)]
    done = place(sections, flags={2: "blank", 3: "unrelated", 6: "blank"})
    assert voxels(done.volume)[:, 9, 9].tolist() == [10, 10, 20, 99, 40, 50, 50]
    labels = bigcount.warp(done, sections, tmp_path / "labels.ome.zarr", labels=True, client=client)
    assert voxels(labels)[:, 9, 9].tolist() == [0, 10, 0, 99, 0, 50, 0]


def test_labels_take_the_nearest_pixel_and_are_matched_by_name(place, client, tmp_path):
    folder = save(tmp_path / "in", {f"{name}.png": PLANES[0] for name in "abc"})
    done = place([folder / f"{name}.png" for name in "cab"], motion=MOTION)
    ids = np.random.default_rng(0).integers(2**60, 2**61, PLANES[0].shape)
    tifffile.imwrite(save(tmp_path / "ids", {}) / "a.tif", ids)
    store = bigcount.warp(done.path, tmp_path / "ids", tmp_path / "ids.ome.zarr", labels=True, client=client)
    y, x = np.rint(done.alignment.placements[1].transform.grid(np.arange(64.0), np.arange(80.0))).astype(int)
    expected = np.pad(ids, 40)[y + 40, x + 40]
    np.testing.assert_array_equal(voxels(store), [0 * ids, expected, 0 * ids])
    np.testing.assert_array_equal(voxels(store, 1)[1], expected[::2, ::2])
    assert {path.name for path in tmp_path.iterdir()} == {"in", "ids", "out", "ids.ome.zarr"}
    with pytest.raises(BigcountError, match=r"no image for c\.png, b\.png"):
        bigcount.warp(done, tmp_path / "ids", tmp_path / "new.ome.zarr", client=client)


@pytest.mark.parametrize(
    ("sections", "name", "message"),
    [
        (PLANES[:, :50], "new.ome.zarr", "measures 50 × 80, but section 0 was registered at 64 × 80"),
        (np.concatenate([PLANES, PLANES]), "new.ome.zarr", "8 images cannot be matched with the 4"),
        (PLANES, "out/volume.ome.zarr", "already exists"),
    ],
)
def test_warp_refuses_what_does_not_fit(place, client, tmp_path, sections, name, message):
    with pytest.raises(BigcountError, match=message):
        bigcount.warp(place(PLANES), sections, tmp_path / name, client=client)


def test_unlike_channels_are_refused(place, tmp_path):
    for z, names in enumerate((["DAPI", "GFP"], ["GFP", "DAPI"])):
        metadata = {"axes": "CYX", "Channel": {"Name": names}}
        tifffile.imwrite(save(tmp_path / "in", {}) / f"{z}.ome.tif", PLANES[:2], metadata=metadata)
    with pytest.raises(BigcountError, match="channels in another order"):
        place(tmp_path / "in")
    with pytest.raises(BigcountError, match="section 1 has 5 channels and section 0 has 2"):
        place([np.zeros((20, 20, 2)), np.zeros((20, 20, 5))])


def test_values_that_are_not_finite_stay_where_they_are(place):
    planes = PLANES.astype(np.float32)
    planes[1, 30, 30], planes[2, 0] = np.inf, np.nan
    volume = voxels(place([*planes[:2], None, *planes[2:]], motion={"shift": (0.5, 0.5)}).volume)
    assert (~np.isfinite(volume)).sum(axis=(1, 2)).tolist() == [0, 4, 83, 79, 0]


def test_warping_loads_no_torch(place, tmp_path):
    place(save(tmp_path / "in", {f"{z}.png": PLANES[z] for z in range(2)}))
    code = "import sys, bigcount; bigcount.warp('out', 'in', 'new.ome.zarr', workers=1); print('torch' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == ("False\n", "")
