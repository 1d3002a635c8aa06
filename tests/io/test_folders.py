import zipfile

import numpy as np
import pytest
import tifffile
import zarr

from bigcount import BigcountError
from bigcount.io.sources import Selection, find_sources, open_volume, open_volumes

SERIES = np.random.default_rng(0).integers(1, 255, (2, 12, 2, 8, 6), np.uint8)  # t, z, c, y, x
VOXELS = SERIES[0, :, 0]
WHOLE = (slice(None),) * 3


def save(path, voxels=VOXELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, voxels, photometric="minisblack")
    return path


def save_slices(folder, pattern="img{z}.tif"):
    return [save(folder / pattern.format(z=z, ten=10 * z, late=z**2 + 7), plane) for z, plane in enumerate(VOXELS)]


@pytest.mark.parametrize(
    "pattern",
    ["{z}.tif", "Bild 7 é {z}.TIFF", "c1_t0_Z{z:03}.tif", "1_2_{ten:06}.tif", "{late}_z{z}", "{z}_{late}ms.tif"],
)
def test_slices_are_stacked_by_their_numbers_among_stray_files(tmp_path, caplog, pattern):
    first = save_slices(tmp_path, pattern)[0]
    for stray in (".DS_Store", "Thumbs.db", "notes.txt", f"._{first.name}"):
        (tmp_path / stray).write_text("stray")
    save(tmp_path / "overview.tif", VOXELS[0, :4])
    assert find_sources([tmp_path]) == [tmp_path]
    np.testing.assert_array_equal(open_volume(tmp_path).voxels[WHOLE], VOXELS)
    assert "overview.tif is not named like the slices" in caplog.text


def test_times_and_channels_in_names_are_axes(tmp_path):
    for t, z, c in np.ndindex(2, 12, 2):
        save(tmp_path / f"img_t{t + 1:03}_z{z:03}_c{c + 1}.tif", SERIES[t, z, c])
    first, second = open_volumes(tmp_path, Selection("c2"))
    np.testing.assert_array_equal(second.voxels[WHOLE], SERIES[1, :, 1])
    stamps = first.stamp(), second.stamp()
    (tmp_path / "img_t002_z003_c2.tif").unlink()
    assert (first.stamp() == stamps[0], second.stamp() == stamps[1]) == (True, False)
    with pytest.raises(BigcountError, match=r"img_t002_z003_c2\.tif"):
        second.voxels[WHOLE]
    with pytest.raises(BigcountError, match=r"gap in its slices, where img_t002_z003_c2\.tif should be"):
        open_volumes(tmp_path)


@pytest.mark.parametrize("pattern", ["img_t{z}.tif", "embryoT{z}_{late}.tif", "frame {z}.tif", "a_ch{z:02}.tif"])
def test_a_time_series_or_a_channel_stack_is_not_depth(tmp_path, pattern):
    save_slices(tmp_path, pattern)
    with pytest.raises(BigcountError, match=r"labelled as 12 (time points|channels)"):
        open_volume(tmp_path)
    [volume] = open_volumes(tmp_path, Selection(axes="zyx"))
    np.testing.assert_array_equal(volume.voxels[WHOLE], VOXELS)


def test_stacks_that_share_a_folder_are_scenes(tmp_path):
    for pattern in ("a_1_z{z}.tif", "a_2_z{z}.tif", "b_{z}.tif"):
        save_slices(tmp_path, pattern)
    assert [volume.scene for volume in open_volumes(tmp_path)] == ["a_1_z#", "a_2_z#", "b_#"]


@pytest.mark.parametrize("patterns", [("0_{z}.tif", "1_{z}.tif"), ("z{z}.0.tif", "z{z}.5.tif")])
def test_two_numbers_that_say_nothing_are_not_guessed(tmp_path, patterns):
    for pattern in patterns:
        save_slices(tmp_path, pattern)
    with pytest.raises(BigcountError, match=r"unnamed axis|not a 3D volume"):
        open_volumes(tmp_path)


def test_slices_may_hold_channels(tmp_path):
    for z, plane in enumerate(SERIES[0]):
        metadata = {"axes": "CYX", "Channel": {"Name": ["GFP", "DAPI"]}}
        tifffile.imwrite(tmp_path / f"{z}.ome.tif", plane, metadata=metadata, compression="zlib" if z else None)
    volume = open_volume(tmp_path)
    assert volume.chunks == (1, 8, 6)
    np.testing.assert_array_equal(volume.voxels[WHOLE], SERIES[0, :, 1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), r"where img5\.tif should be"),
        (lambda path: save(path, VOXELS[0, :7]), r"img5\.tif is 7 × 6 uint8, where the other slices are 8 × 6 uint8"),
        (lambda path: save(path.with_name("img05.TIF"), VOXELS[0]), r"img05\.TIF and img5\.tif have the same number"),
        (lambda path: path.write_bytes(b""), r"Cannot read .*img5\.tif"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), r"Cannot read .*img5\.tif"),
    ],
)
def test_a_bad_slice_is_named(tmp_path, spoil, message):
    spoil(save_slices(tmp_path)[5])
    assert find_sources([tmp_path]) == [tmp_path]
    with pytest.raises(BigcountError, match=message):
        open_volume(tmp_path)


def test_a_tree_is_searched_in_natural_order(tmp_path):
    root = tmp_path / "data"
    names = [
        "a/MAX_s2.tif",
        "a/MAX_s10.tif",
        "a/s2.TIF",
        "a/s10.jpg",
        "b/broken.CZI",
        "b/s2.TIF",
        "c",
        "d.zarr",
        "e.zarr",
    ]
    for name in names:
        if name.startswith(("a/", "b/s")):
            save(root / name, VOXELS[0] if "MAX" in name else VOXELS)
    save_slices(root / "c")
    zarr.create_array(root / "d.zarr", data=VOXELS)
    (root / "e.zarr/c").mkdir(parents=True)
    for stray in ("b/broken.CZI", "b/._s2.TIF", "b/IIa notes.txt", "Thumbs.db"):
        (root / stray).write_text("II, then MM")
    with zipfile.ZipFile(root / "protocol.docx", "w") as document:
        document.writestr("text.xml", "")
    for hidden in ("data/.trash/s.tif", "data/out/.bigcount/copy.tif", "beside/s.tif"):
        save(tmp_path / hidden)
    (root / "a/.bigcount").mkdir()  # results were once written beside these stacks
    for link, target in {"b/up": "../..", "b/root": "..", "b/self": "self", "b/again.tif": "../a/s2.TIF"}.items():
        (root / link).symlink_to(target)
    expected = [root / name for name in names]
    assert find_sources([root]) == find_sources([root, root / "a/../a/s2.TIF", root / "b", root / "out"]) == expected
    with pytest.raises(BigcountError, match="holds 4 separate images"):
        open_volume(root / "a")
    with pytest.raises(BigcountError, match="its metadata is missing"):
        open_volume(root / "e.zarr")


def test_what_the_user_names_is_always_listed(tmp_path):
    given = [tmp_path, tmp_path / "missing.txt", "s3://bucket/a.zarr"]
    assert find_sources([*given, "s3://bucket/a.zarr/"]) == given
    with pytest.raises(BigcountError, match="holds no zarr"):
        open_volume(tmp_path)
