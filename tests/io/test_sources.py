import dask.array as da
import h5py
import numpy as np
import pytest
import tifffile
import zarr
from writers import write_ome_zarr

from bigcount import BigcountError
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes

VOXELS = np.random.default_rng(0).integers(0, 60_000, (5, 64, 48), np.uint16)
PART = (slice(1, 4), slice(10, 50), slice(7, 8))


def assert_reads(volume, expected=VOXELS):
    assert volume.shape == expected.shape
    np.testing.assert_array_equal(volume.voxels[PART], expected[PART])


TIFFS = {
    "plain": {"metadata": None},
    "shaped": {},
    "compressed": {"compression": "zlib", "metadata": None},
    "tiled": {"tile": (32, 32), "compression": "lzw"},
    "big-endian": {"byteorder": ">"},
    "big-endian compressed": {"byteorder": ">", "compression": "zlib"},
    "bigtiff": {"bigtiff": True},
    "imagej": {"imagej": True, "metadata": {"axes": "ZYX"}},
    "ome": {"ome": True, "metadata": {"axes": "ZYX"}},
    "ome compressed": {"ome": True, "compression": "zstd", "metadata": {"axes": "ZYX"}},
    "volumetric": {"volumetric": True, "tile": (16, 16, 16)},
}


@pytest.mark.parametrize("kind", TIFFS)
def test_tiff_stacks_are_read_whatever_their_name(tmp_path, kind):
    tifffile.imwrite(tmp_path / "Ünï code.JPG", VOXELS, **TIFFS[kind])
    volume = open_volume(tmp_path / "Ünï code.JPG")
    assert_reads(volume)
    assert volume.spacing_um is None
    assert not volume.spacing_is_partial


@pytest.mark.parametrize("planes", [VOXELS, VOXELS[:, None]])
def test_a_tiff_written_plane_by_plane_is_a_stack(tmp_path, planes):
    for plane in planes:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)
    assert_reads(open_volume(tmp_path / "a.tif"))


@pytest.mark.parametrize("kind", TIFFS)
def test_a_truncated_tiff_is_refused_on_opening(tmp_path, kind):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, VOXELS, **TIFFS[kind])
    content = path.read_bytes()
    for share in (0.0001, 0.003, 0.1, 0.25, 0.5, 0.7, 0.9):
        path.write_bytes(content[: int(len(content) * share)])
        with pytest.raises(BigcountError, match="truncated"):
            open_volume(path)


@pytest.mark.parametrize("axes", ["TYX", "CYX"])
def test_appended_planes_keep_their_axis(tmp_path, axes):
    for plane in VOXELS:
        tifffile.imwrite(tmp_path / "a.tif", plane[None], append=True, metadata={"axes": axes})
    with pytest.raises(BigcountError, match="labelled as 5"):
        open_volume(tmp_path / "a.tif")


def test_each_series_has_its_own_spacing(tmp_path):
    for size in (2, 0.5):
        metadata = {"axes": "ZYX", "spacing": 2 * size, "unit": "um"}
        tifffile.imwrite(tmp_path / "a.tif", VOXELS, append=True, resolution=(1 / size,) * 2, metadata=metadata)
    assert [volume.spacing_um for volume in open_volumes(tmp_path / "a.tif")] == [(4, 2, 2), (1, 0.5, 0.5)]


@pytest.mark.parametrize("odd", [0, 1, 6, 11])
def test_a_page_of_another_size_is_named_unless_it_is_a_thumbnail(tmp_path, odd):
    for z in range(12):
        tifffile.imwrite(tmp_path / "a.tif", VOXELS[0, :, : 47 if z == odd else 48], append=True, metadata=None)
    with pytest.raises(BigcountError, match=f"Page {odd + 1} of .* is 64 × 47, where the other pages are 64 × 48"):
        open_volume(tmp_path / "a.tif")
    for plane in (*VOXELS, VOXELS[0, ::4, ::4]):
        tifffile.imwrite(tmp_path / "b.tif", plane, append=True, metadata=None)
    assert_reads(open_volume(tmp_path / "b.tif"))


def test_a_colour_picture_with_unnamed_axes_is_no_volume(tmp_path):
    picture = np.zeros((64, 64, 3), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["picture"] = picture
    for source in (picture, tmp_path / "a.h5", zarr.create_array({}, data=picture)):
        with pytest.raises(BigcountError, match=r"not a 3D volume.*axes="):
            open_volume(source)
        assert open_volumes(source, Selection(axes="zyx"))[0].shape == picture.shape


def test_the_stacks_of_a_tiff_are_scenes(tmp_path, caplog):
    for stack in (VOXELS, VOXELS[0], VOXELS[:, :20]):
        tifffile.imwrite(tmp_path / "a.tif", stack, append=True)
    first, last = open_volumes(tmp_path / "a.tif")
    assert_reads(first)
    assert_reads(last, VOXELS[:, :20])
    assert (first.scene, last.scene) == ("0", "2")
    assert "(scene 1) is not a 3D volume" in caplog.text
    with pytest.raises(BigcountError, match=r"has 2 scenes, but one volume is needed.*bigcount convert"):
        open_volume(tmp_path / "a.tif")


@pytest.mark.parametrize("axes", ["CYX", "TYX"])
def test_channels_and_time_are_never_taken_for_depth(tmp_path, axes):
    tifffile.imwrite(tmp_path / "a.tif", VOXELS, imagej=True, metadata={"axes": axes})
    write_ome_zarr(tmp_path / "a.zarr", VOXELS, axes.lower(), [1, 1, 1])
    zarr.create_array(tmp_path / "b.zarr", data=VOXELS, dimension_names=list(axes))
    for path in tmp_path.iterdir():
        with pytest.raises(BigcountError, match="not a 3D volume"):
            open_volume(path)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_ome_tiff_gives_spacing_and_channels(tmp_path, compression):
    sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm", "PhysicalSizeX": 0.25}
    metadata = {"axes": "ZCYX", "Channel": {"Name": ["GFP", "DAPI"]}, **sizes}
    tifffile.imwrite(
        tmp_path / "a.ome.tif", np.stack([0 * VOXELS, VOXELS], 1), metadata=metadata, compression=compression
    )
    volume = open_volume(tmp_path / "a.ome.tif", "dapi")
    assert_reads(volume)
    assert (volume.spacing_um, volume.channel) == ((2, 0.5, 0.25), "DAPI")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_gives_spacing_and_channels(tmp_path, version):
    voxels = np.stack([0 * VOXELS, VOXELS])[None]
    write_ome_zarr(tmp_path, voxels, "tczyx", [1, 1, 2, 0.5, 0.25], version=version, channels=["GFP", "DAPI"])
    for path, channel in ((tmp_path, None), (tmp_path, "DAPI"), (tmp_path, 1), (tmp_path / "0", "1")):
        volume = open_volume(path, channel)
        assert_reads(volume)
        assert volume.spacing_um == (2, 0.5, 0.25)
    with pytest.raises(BigcountError, match=r"channel= from 0 \(GFP\), 1 \(DAPI\)"):
        open_volume(tmp_path, "RFP")


def test_axes_in_another_order_are_put_right(tmp_path):
    write_ome_zarr(tmp_path, VOXELS.transpose(2, 0, 1), "xzy", [0.25, 2, 0.5])
    assert_reads(open_volume(tmp_path))
    assert open_volume(tmp_path).spacing_um == (2, 0.5, 0.25)


@pytest.mark.parametrize(("scale", "partial"), [([1, 1, 1], False), ([3, 1, 1], True)])
def test_a_scale_without_units_is_not_micrometres(tmp_path, scale, partial):
    write_ome_zarr(tmp_path, VOXELS, "zyx", scale, unit=None)
    volume = open_volume(tmp_path)
    assert (volume.spacing_um, volume.spacing_is_partial) == (None, partial)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_plain_zarr_arrays_and_groups_of_one(tmp_path, zarr_format):
    group = zarr.create_group(tmp_path, zarr_format=zarr_format)
    group.create_array("raw", data=VOXELS[None])
    assert_reads(open_volume(tmp_path))
    group.create_array("mask", data=VOXELS)
    assert_reads(open_volume(tmp_path / "raw"))
    with pytest.raises(BigcountError, match="one of mask, raw"):
        open_volume(tmp_path)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (VOXELS[0], "not a 3D volume"),
        (VOXELS[:0], "not a 3D volume"),
        (np.zeros(()), "not a 3D volume"),
        (np.stack([VOXELS] * 2), "unnamed axis of size 2"),
        (VOXELS.astype(complex), "complex128"),
        (da.from_array(VOXELS)[da.arange(5) > 1], "size is unknown"),
        ([[[1]]], "Cannot count a list"),
        ("no/such/file.tif", "does not exist"),
        (__file__, "is not a zarr, OME-Zarr, TIFF"),
    ],
)
def test_what_is_no_volume_is_refused(source, cause):
    with pytest.raises(BigcountError, match=cause):
        open_volume(source)


def test_a_store_that_is_gone_does_not_read_as_zeros(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    volume = open_volume(zarr.create_array("a.zarr", data=VOXELS))
    monkeypatch.chdir(tmp_path.parent)
    assert_reads(volume)
    (tmp_path / "a.zarr").rename(tmp_path / "b.zarr")
    (tmp_path / "a.zarr").mkdir()  # as an empty mount point
    with pytest.raises(BigcountError, match="cannot see"):
        volume.voxels[PART]


def test_a_level_keeps_its_spacing_however_it_is_reached(tmp_path):
    write_ome_zarr(tmp_path / "a.zarr", VOXELS, "zyx", [2, 1, 1])
    (tmp_path / "link").symlink_to(tmp_path / "a.zarr/0")
    for level in (tmp_path / "link", zarr.open(tmp_path / "a.zarr")["0"]):
        assert open_volume(level).spacing_um == (2, 1, 1)


def test_axes_go_by_their_common_names():
    assert_reads(open_volume(zarr.create_array({}, data=VOXELS.T, dimension_names=["col", "row", "plane"])))
    for names in ({"dimension_names": ["channels", "height", "width"]}, {"attributes": {"axes": ["c", "y", "x"]}}):
        with pytest.raises(BigcountError, match="labelled as 5 channels"):
            open_volume(zarr.create_array({}, data=VOXELS, **names))


def test_calibrations_outside_imagej_and_ome_are_not_lost(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VOXELS, resolution=(2, 2), metadata={"spacing": 3, "unit": "um"})
    assert open_volume(tmp_path / "a.tif").spacing_um == (3, 0.5, 0.5)
    tifffile.imwrite(tmp_path / "b.tif", VOXELS, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    assert open_volume(tmp_path / "b.tif").spacing_is_partial


def test_broken_zarr_metadata_is_refused(tmp_path):
    (tmp_path / "zarr.json").write_text('{"zarr_format": 3, "node_')
    with pytest.raises(BigcountError, match="Cannot read"):
        open_volume(tmp_path)
