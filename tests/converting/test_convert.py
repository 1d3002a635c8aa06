import errno
import json
import os
from dataclasses import replace

import dask.array
import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import block_reduce

from bigcount import BigcountError
from bigcount.blockwise import pyramid, staging
from bigcount.converting import arrange
from bigcount.io.ome_zarr import ContrastLimits, local_mean, plan_levels
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes

WHOLE = (slice(None),) * 3


def ome(store):
    return json.loads((store / "zarr.json").read_text())["attributes"]["ome"]


def transforms(store, kind):
    datasets = ome(store)["multiscales"][0]["datasets"]
    return [next(t[kind] for t in level["coordinateTransformations"] if t["type"] == kind) for level in datasets]


def assert_pyramid(store, expected):
    """Level 0 is the same bit for bit, and each other level is the rounded mean of the one before."""
    yaozarrs.validate_zarr_store(store)
    group, scales = zarr.open_group(store, mode="r"), np.array(transforms(store, "scale"))
    finer = group["0"][...]
    assert (finer.shape, finer.dtype.name) == (expected.shape, expected.dtype.name)
    assert finer.tobytes() == expected.astype(finer.dtype).tobytes()
    for level, step in enumerate(np.rint(scales[1:] / scales[:-1]).astype(int).tolist(), 1):
        means = block_reduce(finer.astype(float), tuple(step), np.nanmean, np.nan)
        finer = group[str(level)][...]
        np.testing.assert_allclose(finer, means if finer.dtype.kind == "f" else np.rint(means), atol=1e-3)


def assert_same_volumes(source, store, channel=0):
    def seen(volume):
        fields = ("well", "scene", "timepoint", "shape", "channel", "spacing_um", "spacing_is_partial")
        voxels = volume.voxels[WHOLE].astype(volume.dtype.name)
        return [getattr(volume, field) for field in fields], volume.dtype.name, voxels.tobytes()

    yaozarrs.validate_zarr_store(store)
    before, after = (list(map(seen, open_volumes(each, Selection(channel)))) for each in (source, store))
    assert after == before


@settings(max_examples=12)
@given(
    leading=st.sampled_from([(), (), (2,), (2, 2)]),
    shape=st.tuples(*[st.sampled_from([2, 5, 16, 33, 41])] * 3),
    chunks=st.tuples(*[st.sampled_from([1, 8, 11, 50])] + [st.sampled_from([8, 11, 50])] * 2),
    dtype=st.sampled_from(["u1", ">u2", "i2", "i8", "f4", "?"]),
    spacing=st.sampled_from([None, (4, 1, 1), (0.3, 0.2, 0.1)]),
    start=st.sampled_from([0, 0, 3]),
    kind=st.sampled_from(["zarr", "zarr", "numpy", "dask"]),
)
@pytest.mark.slow
def test_any_layout_gives_the_same_voxels_and_their_means(
    convert, miniature, tmp_path_factory, leading, shape, chunks, dtype, spacing, start, kind
):
    folder = tmp_path_factory.mktemp("layout")
    source = (np.random.default_rng(1).integers(-9, 250, (*leading, *shape)) % 200).astype(dtype)
    source[..., :16, :16, :20] = 0
    starts = [min(start, size - 2) for size in shape]
    expected = source[..., *(slice(at, None) for at in starts)]
    if kind == "zarr":
        zarr.create_array(folder / "in.zarr", data=source, chunks=(*leading, *chunks), zarr_format=2)
        source = folder / "in.zarr"
    elif kind == "dask":
        source = dask.array.from_array(source, (*leading, 7, 50, 50))
    box, axes = [(at, None) for at in starts], "tczyx"[-expected.ndim :]
    assert_pyramid(convert(source, folder / "out", spacing=spacing, box=box, axes=axes).path, expected)
    assert not list((folder / "out").rglob(".*"))


def test_shards_of_the_real_size_hold_chunks_of_64(convert, tmp_path):
    voxels = np.random.default_rng(0).integers(0, 9, (66, 70, 1100), np.uint8)
    store = convert(voxels, tmp_path / "out").path
    assert_pyramid(store, voxels)
    array = zarr.open_array(store / "0")
    assert (array.chunks, array.shards) == ((64, 64, 64), (128, 128, 1024))


def test_a_terabyte_is_not_millions_of_files():
    levels = plan_levels((5000, 10_000, 10_000), (1, 1, 1))
    assert sum(np.ceil(np.divide(level.shape, level.shard)).prod() for level in levels) < 70_000


def test_levels_approach_isotropy_and_stay_centred(convert, miniature, voxels, tmp_path):
    store = convert(voxels, tmp_path / "out", spacing=(2, 0.5, 0.5), box=[(0, 16), (0, 32), (10, 42)]).path
    assert transforms(store, "scale") == [[2, 0.5, 0.5], [2, 1, 1], [2, 2, 2], [4, 4, 4]]
    assert transforms(store, "translation") == [[0, 0, 5], [0, 0.25, 5.25], [0, 0.75, 5.75], [1, 1.75, 6.75]]


def test_extreme_values_survive(convert, miniature, tmp_path):
    voxels = np.full((9, 8, 8), -0.0, np.float32)
    voxels[7, 7, 4:] = np.nan, np.inf, -np.inf, 3
    store = convert(voxels, tmp_path / "out").path
    assert zarr.open_array(store / "0")[...].tobytes() == voxels.tobytes()
    assert ome(store)["omero"]["channels"][0]["window"] == {"min": 0, "max": 3, "start": 0, "end": 3}
    for dtype in ("u2", "i4", "u8"):
        most = np.iinfo(dtype).max
        assert local_mean(np.full((2, 2, 2), most, dtype), (2, 2, 2)).item() == pytest.approx(most, rel=1e-15)


def test_windows_follow_each_channel_and_not_a_hot_pixel(convert, voxels, tmp_path):
    channels = np.stack([voxels, voxels // 10, 0 * voxels])
    channels[:2, 5, 5, 5] = 65535
    windows = [c["window"] for c in ome(convert(channels, tmp_path / "out", axes="czyx").path)["omero"]["channels"]]
    ends = [(window["start"], window["end"]) for window in windows]
    np.testing.assert_allclose(ends, [(100, 4000), (10, 400), (0, 1)], rtol=0.06)


def test_the_window_covers_the_one_bright_plane_of_a_thin_stack():
    planes = np.random.default_rng(0).integers(0, 10, (6, 400, 400))
    planes[3] += 200
    assert ContrastLimits.of(planes).end == 209


@pytest.mark.parametrize("layout", ["planes", "colours", "odd chunks", "time in chunks"])
@pytest.mark.slow
def test_each_stored_chunk_is_decoded_once(convert, miniature, decodes, voxels, stack, tmp_path, layout):
    source, axes, expected = tmp_path / "in.zarr", None, voxels
    if layout == "planes":
        source = stack
    elif layout == "colours":
        source, expected = stack, np.stack([voxels, voxels + 1, voxels + 2])[:, :18]
        tifffile.imwrite(stack, np.moveaxis(expected, 0, -1), photometric="rgb", compression="lzw")
    elif layout == "odd chunks":
        zarr.create_array(source, data=voxels, chunks=(11, 13, 15))
    else:
        axes, expected = "tzyx", np.stack([voxels, voxels + 1, voxels + 2])[:, :16]
        zarr.create_array(source, data=expected, chunks=(2, 8, 16, 16))
    store = convert(source, tmp_path / "out", axes=axes).path
    assert set(decodes.values()) == {1}
    assert_pyramid(store, expected)


def test_the_scratch_copy_holds_one_layer_of_shards(convert, miniature, stack, tmp_path, monkeypatch):
    held, write = [], staging.Scratch.write

    def watching(self, piece, voxels):
        write(self, piece, voxels)
        held.append(len(list(self.folder.glob("0-*"))) * piece.shape[0])

    monkeypatch.setattr(staging.Scratch, "write", watching)
    convert(stack, tmp_path / "out")
    assert max(held) == 16


@pytest.mark.parametrize(
    ("sizes", "spacing", "partial"),
    [
        ({"Z": 0.3, "Y": 1 / 3, "X": 0.0851964}, (0.3, 0.333333333333, 0.0851964), False),
        ({"Y": 0.25, "X": 0.25}, None, True),
        ({}, None, False),
    ],
)
def test_spacing_names_and_time_points_read_back(convert, voxels, tmp_path, sizes, spacing, partial):
    series = voxels[:24].reshape(2, 4, 3, 45, 50)
    metadata = {"axes": "TZCYX", "Channel": {"Name": ["DAPI", "tubulin", "c"]}}
    tifffile.imwrite(tmp_path / "in.ome.tif", series, metadata=metadata | {f"PhysicalSize{a}": sizes[a] for a in sizes})
    store = convert(tmp_path / "in.ome.tif", tmp_path / "out").path
    assert_pyramid(store, series.swapaxes(1, 2))
    for channel in range(3):
        assert_same_volumes(tmp_path / "in.ome.tif", store, channel)
    volume = open_volumes(store)[0]
    assert (volume.channel, volume.spacing_um, volume.spacing_is_partial) == ("DAPI", spacing, partial)

    one = convert(store, tmp_path / "one", channel="c", timepoints=[1], spacing=(3, 2, 1)).path
    assert_pyramid(one, series[1, :, 2])
    assert (open_volume(one).channel, open_volume(one).spacing_um) == ("c", (3, 2, 1))


def collect(convert, store, paths, groups):
    for index, path in enumerate(paths):
        convert(np.full((2 + index, 5, 6), index + 1, np.uint8), store / path)
    for path, metadata in groups.items():
        zarr.open_group(store / path, mode="a", attributes={"ome": {"version": "0.5", **metadata}})
    return store


def test_a_plate_stays_a_plate(convert, tmp_path):
    wells = {"B/10": ["0", "3"], "AA/2": ["0"]}
    groups = {well: {"well": {"images": [{"path": field} for field in fields]}} for well, fields in wells.items()}
    groups[""] = {"plate": {"wells": [{"path": well} for well in wells]}}
    source = collect(convert, tmp_path / "in.zarr", ["B/10/0", "B/10/3", "AA/2/0"], groups)
    done = convert(source, tmp_path / "out")
    assert_same_volumes(source, done.path)
    assert done.images == tuple(done.path / path for path in ("B/10/0", "B/10/3", "AA/2/0"))
    assert ome(done.path)["plate"]["wells"][0] == {"path": "B/10", "rowIndex": 0, "columnIndex": 1}
    assert open_volume(convert(source, tmp_path / "one", scenes=["AA2"]).path).well == "AA2"


def test_scenes_become_a_series_with_their_names(convert, tmp_path):
    names = ["Embryo 1", "Scan/Région 2"]
    groups = {"OME": {"series": names}, "": {"bioformats2raw.layout": 3}}
    source = collect(convert, tmp_path / "in.zarr", names, groups)
    assert_same_volumes(source, convert(source, tmp_path / "out").path)
    assert_pyramid(convert(source, tmp_path / "one", scenes=[1]).path, np.full((3, 5, 6), 2, np.uint8))


@pytest.mark.parametrize(
    ("names", "paths"),
    [
        (["../up", "/root", "a:b", "a/../b"], ["__/up", "_root", "a_b", "a/__/b"]),
        (["a", "A"], ["0", "1"]),
        (["a", "a/b"], ["0", "1"]),
        (["OME", "b"], ["0", "1"]),
    ],
)
def test_a_scene_s_name_cannot_lead_out_of_its_folder(voxels, names, paths):
    assert arrange([replace(open_volume(voxels), scene=name) for name in names]).paths == paths


def test_a_store_without_chunks_is_not_read(convert, tmp_path, log):
    zarr.create_array(tmp_path / "in.zarr", shape=(5000,) * 3, chunks=(500,) * 3, dtype="u2")
    assert zarr.open_array(convert(tmp_path / "in.zarr", tmp_path / "out").path / "0").shape == (5000,) * 3
    assert "stores no chunks" in log.text
    zarr.create_array(tmp_path / "sevens.zarr", shape=(5, 5, 5), dtype="u2", fill_value=7)
    assert_pyramid(convert(tmp_path / "sevens.zarr", tmp_path / "sevens").path, np.full((5, 5, 5), 7, "u2"))


def test_mistakes_are_refused_and_leave_nothing(convert, voxels, tmp_path):
    source = zarr.create_array(tmp_path / "in.zarr", data=voxels)
    (tmp_path / "taken").mkdir()
    before = sorted(tmp_path.rglob("*"))
    for given_source, out, options, reason in [
        (source, tmp_path / "taken", {}, "already exists"),
        (source, tmp_path / "in.zarr/out", {}, "inside the input"),
        (source, "memory://out", {}, "cannot be a URL"),
        (source, tmp_path / "out", {"spacing": (1, 0, 1)}, "spacing="),
        (voxels[0], tmp_path / "out", {}, "not a 3D volume"),
        (voxels[:36].reshape(2, 18, 45, 50), tmp_path / "out", {}, "axes="),
    ]:
        with pytest.raises(BigcountError, match=reason):
            convert(given_source, out, **options)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "No space"), (None, "already exists")]
)
def test_a_full_disk_or_a_rival_leaves_no_store(convert, miniature, stack, tmp_path, monkeypatch, fault, raised):
    write = pyramid.write_shards

    def failing(image, level, position, box, voxels):
        if box.start == (16, 16, 0):
            if fault:
                raise fault
            (tmp_path / "out").write_text("mine")
        write(image, level, position, box, voxels)

    monkeypatch.setattr(pyramid, "write_shards", failing)
    with pytest.raises(BigcountError, match=raised):
        convert(stack, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"stack.tif"} | (set() if fault else {"out"})
    assert fault or (tmp_path / "out").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["imagej/tzcyx.tif", "imagej/zyx_no_z_spacing.tif", "omezarr/bf2raw_mitotic_plate.ome.zarr"]
)
def test_real_files_read_back_the_same(convert, data, tmp_path, name):
    assert_same_volumes(data / "formats" / name, convert(data / "formats" / name, tmp_path / "out").path)
