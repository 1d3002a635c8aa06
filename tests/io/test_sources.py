import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr

from bigcount import BigcountError
from bigcount.io.sources import open_volume

VOXELS = np.random.default_rng(0).integers(0, 60_000, (5, 64, 48), np.uint16)
PART = (slice(1, 4), slice(10, 50), slice(7, 8))


def assert_reads(volume, expected=VOXELS):
    assert volume.shape == expected.shape
    np.testing.assert_array_equal(volume.voxels[PART], expected[PART])


def write_ome_zarr(path, voxels, axes, scale, *, version="0.5", unit="micrometer", channels=()):
    kinds = {"c": {"type": "channel"}, "t": {"type": "time"}}
    ome = {
        "multiscales": [
            {
                "axes": [{"name": axis, **kinds.get(axis, {"type": "space", "unit": unit})} for axis in axes],
                "datasets": [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}],
            }
        ],
        "omero": {"channels": [{"label": name} for name in channels]},
    }
    attributes, zarr_format = ({"ome": {"version": version, **ome}}, 3) if version == "0.5" else (ome, 2)
    zarr.create_group(path, zarr_format=zarr_format, attributes=attributes).create_array("0", data=voxels)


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


@pytest.mark.parametrize("second", [VOXELS[:, :20], VOXELS[0]])
def test_a_tiff_with_more_than_one_stack_is_refused(tmp_path, second):
    for stack in (VOXELS, second):
        tifffile.imwrite(tmp_path / "a.tif", stack, append=True)
    with pytest.raises(BigcountError, match="2 separate images"):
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
    with pytest.raises(BigcountError, match=r"--channel from 0 \(GFP\), 1 \(DAPI\)"):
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
        (__file__, "not a zarr array"),
    ],
)
def test_what_is_no_volume_is_refused(source, cause):
    with pytest.raises(BigcountError, match=cause):
        open_volume(source)


def test_a_store_that_is_gone_does_not_read_as_zeros(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bigcount.io.volume.RETRY_PAUSES", (0,))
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


@pytest.mark.parametrize(
    ("name", "channel", "shape", "spacing"),
    [
        ("imagej/zyx_calibrated.tif", None, (6, 263, 263), (3, 0.0851964, 0.0851964)),
        ("imagej/zyx_millimeter.tif", None, (27, 226, 186), (7000, 500, 500)),
        ("imagej/zyx_nuclei.tif", None, (37, 118, 132), (4, 0.828643, 0.828643)),
        ("imagej/zyx_uncalibrated.tif", None, (7, 207, 207), None),
        ("imagej/zcyx_spots.tif", 1, (17, 88, 89), (0.4, 0.0941345, 0.0941345)),
        ("ometiff/multi-channel-z-series.ome.tif", 2, (5, 167, 439), None),
        ("ometiff/multifile_master/multifile-Z1.ome.tiff", None, (5, 24, 18), None),
        ("omezarr/bf2raw_mitotic_plate.ome.zarr", None, (6, 263, 263), (3, 0.0851964, 0.0851964)),
        ("omezarr/v04_ngio_czyx.zarr", "channel_1", (10, 64, 64), (1, 0.5, 0.5)),
    ],
)
def test_files_from_real_software(data, name, channel, shape, spacing):
    volume = open_volume(data / "formats" / name, channel)
    assert volume.voxels[(slice(None),) * 3].shape == volume.shape == shape
    assert volume.spacing_um == (spacing and pytest.approx(spacing, rel=1e-5))
    assert not volume.spacing_is_partial


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("imagej/cyx_not_a_volume.tif", "not a 3D volume"),
        ("imagej/tyx_not_a_volume.tif", "not a 3D volume"),
        ("ometiff/multifile_master/multifile-Z2.ome.tiff", "master file"),
        ("slices/em_series", "join its slices"),
        ("imagej/tzcyx.tif", "2 time points"),
        ("omezarr/v05_idr_4007801_metadata_only.zarr", "532 time points"),
    ],
)
def test_real_files_that_are_not_one_volume(data, name, cause):
    with pytest.raises(BigcountError, match=cause):
        open_volume(data / "formats" / name, 0)
