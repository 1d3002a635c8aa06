import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import h5py
import numpy as np
import pytest
import tifffile
from pylibCZIrw import czi
from writers import WRITERS

from bigcount import BigcountError
from bigcount.geometry import Box
from bigcount.io.folders import find_sources
from bigcount.io.image import _open
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes

VOXELS = np.random.default_rng(0).integers(1, 60_000, (11, 70, 45), np.uint16)
SPACING = (0.3, 0.1234567, 0.207)
WHOLE = (slice(None),) * 3


def assert_reads(volume, expected=VOXELS):
    np.testing.assert_array_equal(volume.voxels[WHOLE], expected, strict=True)


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_back_the_same_volume(tmp_path, kind):
    (folder := tmp_path / "Zellkerne, größer").mkdir()
    path = WRITERS[kind](folder, VOXELS, SPACING)
    assert find_sources([tmp_path]) == [path]
    volume = open_volume(path.rename(folder / "no extension"))
    assert (volume.shape, volume.dtype, volume.spacing_um) == (VOXELS.shape, VOXELS.dtype, SPACING)
    assert (volume.well, volume.scene, volume.timepoint, volume.is_blank()) == (None, None, None, False)

    sent = cloudpickle.dumps(volume.voxels)
    assert len(sent) < 1500
    boxes = [box.slices for box in Box.of(VOXELS.shape).split((6, 33, 23))]
    with ThreadPoolExecutor(4) as pool:
        for box, read in zip(boxes, pool.map(pickle.loads(sent).__getitem__, boxes), strict=True):
            np.testing.assert_array_equal(read, VOXELS[box], strict=True)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_source_that_changes_or_goes_is_noticed(tmp_path, kind):
    (folder := tmp_path / "a").mkdir()
    volume = open_volume(path := WRITERS[kind](folder, VOXELS, SPACING))
    stamp = volume.stamp()
    assert open_volume(path).stamp() == stamp is not None
    shutil.rmtree(folder)
    with pytest.raises(BigcountError, match="A worker cannot see"):
        volume.voxels[WHOLE]
    folder.mkdir()
    changed = open_volume(WRITERS[kind](folder, VOXELS[::-1], SPACING))
    assert changed.stamp() != stamp
    assert_reads(changed, VOXELS[::-1])


@pytest.mark.parametrize("kind", ["zipped OME-Zarr", "CZI", "HDF5", "IMS"])
def test_a_truncated_file_is_listed_and_refused(tmp_path, kind):
    path = WRITERS[kind](tmp_path, VOXELS, SPACING)
    content = path.read_bytes()
    for size in (0, 20, len(content) // 2):
        path.write_bytes(content[:size])
        assert find_sources([tmp_path]) == [path]
        with pytest.raises(BigcountError, match="truncated"):
            open_volume(path)


@pytest.mark.parametrize(
    ("start", "module", "command"),
    [
        (b"ZISRAWFILE", "pylibCZIrw.czi", "pylibCZIrw"),
        (b"\xda\xce\xbe\n", "nd2", "nd2"),
        (b"p\0\0\0....*....<\0", "liffile", "liffile"),
        (b"\x89HDF\r\n\x1a\n", "h5py", "h5py hdf5plugin"),
    ],
)
def test_a_missing_reader_answers_with_its_install_command(tmp_path, monkeypatch, start, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / "a").write_bytes(start)
    with pytest.raises(BigcountError, match=f"`pip install {command}`"):
        open_volume(tmp_path / "a")


@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({}, (1, 1, 1)),
        ({"compression": "zlib", "rowsperstrip": 8, "predictor": True}, (1, 8, 45)),
        ({"compression": "lzw", "rowsperstrip": 100, "byteorder": ">"}, (1, 70, 45)),
        ({"tile": (16, 32)}, (1, 16, 32)),
        ({"tile": (4, 16, 32), "volumetric": True, "compression": "zstd"}, (4, 16, 32)),
    ],
)
def test_a_tiff_says_what_must_be_decoded(tmp_path, options, chunks):
    tifffile.imwrite(tmp_path / "a.tif", VOXELS, **options)
    volume = open_volume(tmp_path / "a.tif")
    assert volume.chunks == chunks
    assert_reads(volume)


def test_only_the_strips_of_a_box_are_decoded_and_a_damaged_page_is_named(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", VOXELS, compression="zlib", rowsperstrip=8)
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        page = tiff.pages[4]
        file.seek(page.dataoffsets[2])
        file.write(b"damage")
    voxels = open_volume(path).voxels
    np.testing.assert_array_equal(voxels[:, 24:, :], VOXELS[:, 24:])
    with pytest.raises(BigcountError, match=f"z 0:11, y 23:70, x 0:45 .the page at byte {page.offset} of a.tif"):
        voxels[:, 23:, :]


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("planarconfig", "axis"), [("contig", 3), ("separate", 1)])
def test_colours_are_channels(tmp_path, compression, planarconfig, axis):
    colours = np.stack([VOXELS // 3, VOXELS // 2, VOXELS], axis)
    tifffile.imwrite(tmp_path / "a.tif", colours, photometric="rgb", planarconfig=planarconfig, compression=compression)
    assert_reads(open_volume(tmp_path / "a.tif", "B"))


def test_ome_tiff_series_keep_their_own_names_spacings_and_levels(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        for name, voxels, size in (("left", VOXELS[:, :, :44], 1), ("right", VOXELS[:5, :, :44], 3)):
            metadata = {"axes": "ZYX", "Name": name, **{f"PhysicalSize{axis}": size for axis in "ZYX"}}
            tiff.write(voxels, metadata=metadata, subifds=1)
            tiff.write(voxels[:, ::2, ::2], subfiletype=1)
    left, right = open_volumes(tmp_path / "a.ome.tif", Selection(level=1))
    assert [(v.scene, v.spacing_um) for v in (left, right)] == [("left", (1, 2, 2)), ("right", (3, 6, 6))]
    assert right.levels == ((5, 70, 44), (5, 35, 22))
    assert_reads(right, VOXELS[:5, ::2, :44:2])


def test_czi_mosaics_are_put_together_scene_by_scene(tmp_path):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for scene, depth, left in ((0, 11, -20), (1, 4, 300)):
            for z, c, y in np.ndindex(depth, 2, 2):
                tile = np.ascontiguousarray(VOXELS[z, 35 * y : 35 * y + 35, :, None] // (2 - c))
                if (scene, z, c) != (1, 2, 0):
                    file.write(tile, (left, 7 + 35 * y), {"Z": z, "C": c, "T": 0}, scene=scene)
        file.write_metadata(channel_names={0: "GFP", 1: "DAPI"})
    first, second = open_volumes(tmp_path / "a.czi")
    misses = _open.cache_info().misses
    assert_reads(first)
    assert_reads(second, VOXELS[:4])
    assert _open.cache_info().misses == misses
    assert (first.channel, first.chunks, first.spacing_um, first.spacing_is_partial) == (
        "DAPI",
        (1, 35, 45),
        None,
        False,
    )
    with pytest.raises(BigcountError, match="plane at t 0, c 0, z 2: it is not in the file"):
        open_volumes(tmp_path / "a.czi", Selection("GFP"))[1].voxels[WHOLE]


def test_hdf5_datasets_are_scenes_with_ilastik_axes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["table"], file["a/raw {1}"], file["b"] = np.eye(3), VOXELS, VOXELS.T[..., None]
        file["b"].attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "xyzc"]})
        file["a/loop"] = h5py.SoftLink("/")
    volumes = open_volumes(tmp_path / "a.h5")
    assert [volume.scene for volume in volumes] == ["a/raw {1}", "b"]
    for volume in volumes:
        assert_reads(volume)


@pytest.mark.parametrize("virtual", [False, True])
def test_voxels_in_another_hdf5_file_are_stamped_and_missed(tmp_path, virtual):
    with h5py.File(tmp_path / "a part.h5", "w") as part, h5py.File(tmp_path / "main.h5", "w") as main:
        part["raw"] = VOXELS
        if virtual:
            layout = h5py.VirtualLayout(VOXELS.shape, VOXELS.dtype)
            layout[:] = h5py.VirtualSource("a part.h5", "raw", VOXELS.shape)
            main.create_virtual_dataset("raw", layout)
        else:
            main["raw"] = h5py.ExternalLink("a part.h5", "raw")
    assert find_sources([tmp_path]) == [tmp_path / "main.h5"]
    volume = open_volume(tmp_path)
    assert_reads(volume)
    stamp = volume.stamp()
    with (tmp_path / "a part.h5").open("ab") as file:
        file.write(b"more")
    assert volume.stamp() != stamp
    (tmp_path / "a part.h5").unlink()
    with pytest.raises(BigcountError, match="dataset raw"):
        volume.voxels[WHOLE]


def test_bigdataviewer_voxels_are_unsigned(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["s00/resolutions"] = [[1, 1, 1], [2, 2, 1]]
        for time, level in np.ndindex(2, 2):
            file[f"t{time + 5:05}/s00/{level}/cells"] = (VOXELS + time)[:, :: level + 1, :: level + 1].view("i2")
    (tmp_path / "a.xml").write_text(
        "<SpimData><ViewSetup><id>0</id><voxelSize><unit>um</unit><size>0.5 0.25 2</size></voxelSize></ViewSetup>"
        "</SpimData>"
    )
    [volume] = open_volumes(tmp_path, Selection(timepoints=[1], level=1))
    assert volume.spacing_um == (2, 0.5, 1)
    assert_reads(volume, VOXELS[:, ::2, ::2] + 1)
