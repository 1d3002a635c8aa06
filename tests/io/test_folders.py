import zipfile

import numpy as np
import pytest
import tifffile
import zarr

from bigcount import BigcountError
from bigcount.io.folders import find_sources
from bigcount.io.selection import Selection
from bigcount.io.sources import open_volume, open_volumes, try_volumes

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
    with pytest.raises(BigcountError, match="axes="):
        open_volumes(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("img_{:09}_DAPI_000", range(4)),
        *((f"{kind}_embryo{{}}", range(4)) for kind in ("MAX", "AVG", "SUM")),
        ("cells_{}min", (0, 10, 20, 60)),
        ("cells_{}h", (0, 12, 24, 36)),
        ("img00{0}_{0}0min", range(4)),
        ("well_day{}", (1, 2, 6)),
        ("r01c01f01p01-ch1sk{}fk1fl1", range(1, 5)),
        ("cells_{}nm", (488, 561)),
        ("cells_{}", (488, 561)),
        ("scan_Plate_R_p00_0_A01f00d{}", range(4)),
        ("A{:02}", (1, 2, 6)),
        ("exp_w1DAPI_s{}", range(1, 5)),
        ("pos{}", range(4)),
    ],
)
def test_other_series_are_depth_only_when_the_user_says_so(tmp_path, pattern, numbers):
    for number, plane in zip(numbers, VOXELS, strict=False):
        save(tmp_path / f"{pattern.format(number)}.tif", plane)
    with pytest.raises(BigcountError, match=r"not a 3D volume.*axes="):
        open_volumes(tmp_path)
    [volume] = open_volumes(tmp_path, Selection(axes="zyx"))
    np.testing.assert_array_equal(volume.voxels[WHOLE], VOXELS[: len(numbers)])


@pytest.mark.parametrize(
    ("pattern", "assumed"),
    [
        ("img{z:03}.tif", "img#.tif"),
        ("img-{z}.tif", "img-#.tif"),
        ("s{z:04}.tif", "s#.tif"),
        ("day3_A01_dapi_{z}.tif", "day3_A01_dapi_#.tif"),
        ("123450_234560_{ten:06}.tif", "123450_234560_#.tif"),
        ("img_z{z}_{late}min.tif", None),
        ("img_000000000_DAPI_{z:03}.tif", None),
    ],
)
def test_a_number_that_is_assumed_to_be_depth_is_shown(tmp_path, caplog, pattern, assumed):
    save_slices(tmp_path, pattern)
    np.testing.assert_array_equal(open_volume(tmp_path).voxels[WHOLE], VOXELS)
    said = f"The number # in {tmp_path / str(assumed)} is taken as depth, unless axes= says otherwise."
    assert caplog.messages == [said] * bool(assumed)


@pytest.mark.parametrize(
    ("pattern", "wells"),
    [
        ("{}_z{}.tif", ["B01", "B02", "C01", "C02"]),
        ("{}_{}.tif", ["C02", "C03"]),
        ("{}f01p{:02}-ch1sk1fk1fl1.tiff", ["r01c01", "r01c02", "r02c01"]),
    ],
)
def test_wells_are_scenes_and_never_channels(tmp_path, pattern, wells):
    for well, z in np.ndindex(len(wells), 3):
        save(tmp_path / pattern.format(wells[well], z), VOXELS[3 * well + z])
    volumes = open_volumes(tmp_path, Selection("0"))
    np.testing.assert_array_equal(np.concatenate([v.voxels[WHOLE] for v in volumes]), VOXELS[: 3 * len(wells)])


def test_depths_may_be_negative(tmp_path):
    for z, plane in enumerate(VOXELS, -6):
        save(tmp_path / f"img_z{z}.tif", plane)
    np.testing.assert_array_equal(open_volume(tmp_path).voxels[WHOLE], VOXELS)
    (tmp_path / "img_z-2.tif").unlink()
    with pytest.raises(BigcountError, match=r"where img_z-2\.tif should be"):
        open_volume(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "other", "stain"),
    [
        ("img_000000000_{}_{:03}.tif", "Cy5", "DAPI"),
        ("{}_{:03}.tif", "gfp", "dapi"),
        ("{}{:03}.tif", "gfp", "dapi"),
        ("a-{}-z{}.tif", "actin", "Hoechst"),
        ("exp_{}_z{}.tif", "w1GFP", "w2DAPI"),
        ("e1_{}_z{}.tif", "RFP", "H2B-GFP"),
    ],
)
def test_sequences_that_differ_by_a_stain_are_channels(tmp_path, pattern, other, stain):
    for z, c in np.ndindex(3, 2):
        save(tmp_path / pattern.format((other, stain)[c], z), SERIES[0, z, c])
    assert open_volume(tmp_path).channel == stain
    np.testing.assert_array_equal(open_volume(tmp_path).voxels[WHOLE], SERIES[0, :3, 1])
    np.testing.assert_array_equal(open_volume(tmp_path, other).voxels[WHOLE], SERIES[0, :3, 0])
    (tmp_path / pattern.format(stain, 1)).unlink()
    with pytest.raises(BigcountError, match=f"where {pattern.format(stain, 1)} should be"):
        open_volume(tmp_path)


def test_micro_manager_gives_time_and_depth(tmp_path):
    for t, z, c in np.ndindex(2, 3, 2):
        save(tmp_path / f"img_{t:09}_{('DAPI', 'GFP')[c]}_{z:03}.tif", SERIES[t, z, c])
    np.testing.assert_array_equal([volume.voxels[WHOLE] for volume in open_volumes(tmp_path)], SERIES[:, :3, 0])


def test_a_number_that_could_mean_two_channels_is_refused(tmp_path):
    for channel in (1, 2):
        save_slices(tmp_path, f"img_z{{z}}_c{channel}.tif")
    with pytest.raises(BigcountError, match="channel=1 could mean c1 or, counting from 0, c2"):
        open_volume(tmp_path, "1")
    assert [volume.channel for volume in open_volume(tmp_path, "0").all_channels()] == ["c1", "c2"]


def test_an_unreadable_file_beside_slices_is_a_source(tmp_path):
    save_slices(tmp_path)
    (stack := save(tmp_path / "stack.tif")).write_bytes(stack.read_bytes()[:300])
    (tmp_path / "other.czi").touch()
    assert find_sources([tmp_path]) == [tmp_path, tmp_path / "other.czi", stack]
    np.testing.assert_array_equal(open_volume(tmp_path).voxels[WHOLE], VOXELS)


def test_damaged_stacks_do_not_turn_their_previews_into_slices(tmp_path):
    stacks = [save(tmp_path / f"embryo{i}.tif") for i in range(4)]
    previews = [save(tmp_path / f"MAX_embryo{i}.tif", VOXELS[0]) for i in range(4)]
    for stack in stacks[1:]:
        stack.write_bytes(stack.read_bytes()[:300])
    assert find_sources([tmp_path]) == stacks + previews


def test_images_that_cannot_be_read_are_listed_with_a_remedy(tmp_path):
    stack = save(tmp_path / "a.tif")
    remedies = {"b.nii.gz": "OME-TIFF", "b.OIR": "OME-TIFF", "day2": "remove the link", "png": "save them as TIFF"}
    (tmp_path / "png").mkdir()
    (tmp_path / "day2").symlink_to("nowhere")
    for name in ("b.nii.gz", "b.OIR", "notes.txt", *(f"{start}{i}.png" for start in ("a", "png/z") for i in range(4))):
        (tmp_path / name).write_text("content")
    assert find_sources([tmp_path]) == [stack, *(tmp_path / name for name in remedies)]
    for name, remedy in remedies.items():
        with pytest.raises(BigcountError, match=remedy):
            try_volumes(tmp_path / name)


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
        "b/self",
        "c",
        "d.zarr",
        "e.zarr",
    ]
    for name in names:
        if name.startswith(("a/", "b/s2")):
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
