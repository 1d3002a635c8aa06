"""Files that real software wrote, against their manifest and their own libraries."""

import csv
import re
import shutil

import h5py
import liffile
import nd2
import numpy as np
import pytest
import tifffile
import zarr
from pylibCZIrw import czi

from bigcount import BigcountError
from bigcount.io.folders import find_sources
from bigcount.io.selection import Selection
from bigcount.io.sources import describe, open_volume, open_volumes

WHOLE = (slice(None),) * 3


@pytest.fixture(scope="module")
def formats(data):
    return data / "formats"


@pytest.fixture(scope="module")
def manifest(formats):
    with (formats / "MANIFEST.tsv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if not row["file"].startswith("points/")]


def sizes_of(row):
    # A leading S counts scenes, and a last one colours.
    axes = re.sub("S$", "C", row["axes"]).replace("S", "M").replace("I", "Z")
    return dict(zip(axes, map(int, row["shape"].split(",")), strict=True))


def spacing_of(row):
    if not (given := re.match(r"(.+,.+,\S+) (um|mm)", row["voxel_size_zyx"])):
        return [None] * 3
    factor = {"um": 1, "mm": 1000}[given[2]]
    return [abs(float(size)) * factor if size[-1].isdigit() else None for size in given[1].split(",")]


def test_every_image_gives_the_values_in_the_manifest(formats, manifest, subtests):
    assert len(manifest) >= 25
    for row in manifest:
        with subtests.test(row["file"]):
            path, sizes, spacing = formats / row["file"], sizes_of(row), spacing_of(row)
            images = describe(path)
            assert len(images) == (8 if "hcs" in row["file"] else sizes.get("M", 1))
            seen = images[0].to_json()
            assert seen["shape"] == [sizes.get(axis, 1) for axis in "ZYX"]
            assert (seen["dtype"], seen["timepoints"]) == (row["dtype"], sizes.get("T", 1))
            assert seen["spacing_um"] == [size and pytest.approx(size, rel=1e-5) for size in spacing]
            names = row["channel_names"].removesuffix(" (LUT names)").replace("R,G,B samples", "R|G|B")
            assert seen["channels"] == (names.split("|") if names else list(map(str, range(sizes.get("C", 1)))))
            if sizes.get("Z", 1) == 1:
                with pytest.raises(BigcountError, match=r"not a 3D volume, since .* \d (channels|time points)"):
                    open_volumes(path)
                continue
            volumes = open_volumes(path, Selection(channel=0))
            assert len(volumes) == len(images) * seen["timepoints"]
            assert volumes[-1].spacing_um == (None if None in spacing else pytest.approx(spacing, rel=1e-5))
            assert volumes[-1].spacing_is_partial == (None in spacing and any(spacing))


def test_each_row_of_the_manifest_is_one_source(formats, manifest):
    found = [source.relative_to(formats).as_posix() for source in find_sources([formats])]
    assert len(found) == len(manifest)
    assert all(any(source.startswith(row["file"]) for source in found) for row in manifest)


def read_czi(path):
    with czi.open_czi(str(path)) as file:
        return np.array([[file.read(plane={"Z": z}, scene=scene) for z in range(2)] for scene in range(2)])[..., 0]


def read_ims(path):
    with h5py.File(path / "image.ims") as file:
        return np.array([file[f"DataSet/ResolutionLevel 0/TimePoint {t}/Channel 0/Data"] for t in range(3)])


def read_files(path):
    return np.array([tifffile.imread(file, key=0) for file in sorted(path.glob("*.tif*"))])


#: How each library reads a file whole, and the axes of what it returns; n is any that counts volumes.
LIBRARIES = {
    "czi/xyz__multiple_images.czi": (read_czi, "nzyx"),
    "imagej/tzcyx.tif": (tifffile.imread, "nzcyx"),
    "imagej/zyx_nuclei.tif": (tifffile.imread, "zyx"),
    "ims/bdp2": (read_ims, "nzyx"),
    "lif/PR2729_frameOrderCombinedScanTypes.lif": (lambda path: liffile.imread(path).swapaxes(0, 1), "nnzcyx"),
    "nd2/cluster.nd2": (nd2.imread, "nzcyx"),
    "nd2/example-zstack.nd2": (nd2.imread, "zyx"),
    "ometiff/multi-channel-z-series.ome.tif": (tifffile.imread, "czyx"),
    "ometiff/multifile_companion": (read_files, "zyx"),
    "ometiff/multifile_master": (read_files, "zyx"),
    "omezarr/bf2raw_mitotic_plate.ome.zarr": (lambda path: zarr.open(path / "0/0", mode="r")[:], "nczyx"),
    "rgb/shapes_tiled_multi.tif": (tifffile.imread, "zyxc"),
    "slices/em_series": (read_files, "zyx"),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_voxels_are_those_that_the_library_reads(formats, name):
    read, axes = LIBRARIES[name]
    whole = read(formats / name)
    for channel, expected in enumerate(np.moveaxis(whole, axes.index("c"), 0) if "c" in axes else [whole]):
        volumes = open_volumes(formats / name, Selection(channel))
        for volume, voxels in zip(volumes, expected.reshape(-1, *expected.shape[-3:]), strict=True):
            np.testing.assert_array_equal(volume.voxels[WHOLE], voxels, strict=True)
            np.testing.assert_array_equal(volume.voxels[1:, 5:17, 3:11], voxels[1:, 5:17, 3:11])
        assert len({volume.stamp() for volume in volumes}) == len(volumes)


@pytest.mark.parametrize("kind", ["master", "companion"])
def test_an_ome_tiff_set_is_one_source_by_any_of_its_files(formats, tmp_path, kind):
    folder = shutil.copytree(formats / f"ometiff/multifile_{kind}", tmp_path / "set")
    files, expected = sorted(folder.iterdir()), read_files(folder)
    assert find_sources(files[::-1]) == find_sources(files[2:3]) == find_sources([tmp_path])
    for file in files:
        np.testing.assert_array_equal(open_volume(file).voxels[WHOLE], expected)
    stamp = open_volume(folder).stamp()
    files[3].touch()
    assert open_volume(folder).stamp() != stamp
    files[3].unlink()
    with pytest.raises(BigcountError, match=r"lacks multifile-Z4\.ome\.tiff"):
        open_volume(folder)
    find_sources([folder])[0].unlink()
    with pytest.raises(BigcountError, match="one part of an OME-TIFF set that lacks multifile"):
        open_volume(files[1])


@pytest.mark.parametrize("name", ["nd2/cluster.nd2", "lif/PR2729_frameOrderCombinedScanTypes.lif"])
def test_a_truncated_file_is_refused(formats, tmp_path, name):
    content = (formats / name).read_bytes()
    (tmp_path / "a").write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(BigcountError, match="truncated"):
        open_volumes(tmp_path / "a", Selection(0))


def test_a_long_series_is_opened_without_its_voxels(formats):
    volumes = open_volumes(formats / "omezarr/v05_idr_4007801_metadata_only.zarr")
    last = volumes[-1]
    assert (len(volumes), last.timepoint, last.channel, last.chunks) == (532, 531, "H2B-eGFP", (32, 32, 32))
    assert last.is_blank()
    assert last.name.endswith(".zarr (time point 531)")
    with pytest.raises(BigcountError, match="has 532 time points, but one volume is needed"):
        open_volume(last.source)
