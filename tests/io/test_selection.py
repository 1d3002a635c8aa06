import shutil

import click
import numpy as np
import pytest
import tifffile
import zarr
from writers import write_ome_zarr

from bigcount import BigcountError
from bigcount.io.selection import Selection, is_nuclear
from bigcount.io.sources import open_volume, open_volumes, try_volumes
from bigcount_cli import options

SERIES = np.random.default_rng(0).integers(1, 255, (3, 2, 5, 16, 12), np.uint8)
WHOLE = (slice(None),) * 3


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "a.zarr"
    scale = [1, 1, 2, 0.5, 0.5]
    return write_ome_zarr(path, SERIES, "tczyx", scale, channels=["GFP", "DAPI"], levels=2, chunks=(1, 1, 5, 8, 8))


@pytest.fixture
def plate(tmp_path):
    wells = ["A/1", "B/10"]
    zarr.create_group(tmp_path, attributes={"ome": {"plate": {"wells": [{"path": well} for well in wells]}}})
    for number, well in enumerate(wells):
        fields = {"ome": {"well": {"images": [{"path": "0"}, {"path": "1"}]}}}
        zarr.create_group(tmp_path, path=well, attributes=fields)
        for field in range(2):
            write_ome_zarr(tmp_path / well / str(field), SERIES[number, field], "zyx", [1, 1, 1])
    return tmp_path


def test_a_channel_a_chunk_reads_as_a_plain_volume(series):
    for time, volume in enumerate(open_volumes(series)):
        assert (volume.timepoint, volume.channel, volume.chunks) == (time, "DAPI", (5, 8, 8))
        assert (volume.source, volume.name) == (str(series), f"{series} (time point {time})")
        np.testing.assert_array_equal(volume.voxels[WHOLE], SERIES[time, 1])


def test_a_box_of_a_level_at_a_time(series):
    [volume] = open_volumes(series, Selection("gfp", timepoints=[2], box=((1, None), (None, 6), (2, 5)), level=1))
    assert (volume.origin, volume.shape, volume.spacing_um) == ((1, 0, 2), (4, 6, 3), (2, 1, 1))
    assert (volume.level, volume.levels) == (1, ((5, 16, 12), (5, 8, 6)))
    np.testing.assert_array_equal(volume.voxels[1:, 2:99, :], SERIES[2, 0, :, ::2, ::2][2:, 2:6, 2:5])
    assert open_volumes(series / "1")[0].level == 1


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (Selection(timepoints=[3]), "no time point 3; choose with timepoints= from 0 to 2"),
        (Selection(timepoints=[-1]), "no time point -1"),
        (Selection(timepoints=[]), "no time point"),
        (Selection(level=2), "no level 2; choose with level= from 0 to 1"),
        (Selection(scenes=["A1"]), "no scene 'A1'; choose with scenes= from 0"),
        (Selection(box=((0, 6), (0, 2), (0, 2))), "within 0:5,0:16,0:12"),
        (Selection(box=((3, 1), (0, 2), (0, 2))), "within 0:5,0:16,0:12"),
        (Selection(box=((0, 2),)), "three pairs"),
        (Selection(axes="zyx"), "measures 3 × 2 × 5 × 16 × 12"),
        (Selection(axes="zzzyx"), "a different one of the letters"),
    ],
)
def test_wrong_values_are_refused_with_the_valid_ones(series, selection, message):
    with pytest.raises(BigcountError, match=message):
        open_volumes(series, selection)


def test_channels_are_taken_for_depth_only_when_the_user_says_so(tmp_path):
    planes = np.random.default_rng(0).integers(0, 255, (5, 64, 64), np.uint8)
    for axes in ("CYX", "ZYX"):
        tifffile.imwrite(tmp_path / f"{axes}.tif", planes, imagej=True, metadata={"axes": axes})
    tifffile.imwrite(tmp_path / "untagged.tif", planes, metadata=None)
    for name, axes in (("CYX", None), ("untagged", "cyx")):
        with pytest.raises(BigcountError, match="labelled as 5 channels"):
            open_volumes(tmp_path / f"{name}.tif", Selection(axes=axes))
    for name, axes in (("ZYX", None), ("untagged", None), ("untagged", "zyx"), ("CYX", "ZYX")):
        [volume] = open_volumes(tmp_path / f"{name}.tif", Selection(axes=axes))
        np.testing.assert_array_equal(volume.voxels[WHOLE], planes)


def test_stated_axes_carry_their_spacing_and_may_leave_out_those_of_size_one(tmp_path):
    write_ome_zarr(tmp_path, SERIES[:1, :1], "tczyx", [1, 1, 3, 2, 1])
    [volume] = open_volumes(tmp_path, Selection(axes="xyz"))
    assert volume.spacing_um == (1, 2, 3)
    np.testing.assert_array_equal(volume.voxels[WHOLE], SERIES[0, 0].T)
    [volume] = open_volumes(SERIES[0], Selection(1, axes="czyx", box=((1, 3), (None, None), (None, None))))
    np.testing.assert_array_equal(volume.voxels, SERIES[0, 1, 1:3])


def test_a_plate_is_selected_by_well_field_or_index(plate):
    def chosen(*scenes):
        return [(volume.well, volume.scene) for volume in open_volumes(plate, Selection(scenes=scenes or None))]

    assert chosen() == [("A1", "0"), ("A1", "1"), ("B10", "0"), ("B10", "1")]
    assert chosen("A1") == chosen("A/1") == chosen("a01", 0) == chosen()[:2]
    assert chosen("B/10/1") == chosen("B10/1") == chosen(3) == chosen("3") == [("B10", "1")]
    np.testing.assert_array_equal(open_volumes(plate)[2].voxels[WHOLE], SERIES[1, 0])
    with pytest.raises(BigcountError, match=r"from 0 \(A1/0\), 1 \(A1/1\), 2 \(B10/0\)"):
        chosen("B1")


def test_a_damaged_field_or_well_leaves_the_others(plate):
    (plate / "A/1/0/zarr.json").write_text("{")
    shutil.rmtree(plate / "B")
    field, good, well = try_volumes(plate)
    assert "(well A1, scene 0)" in str(field.error)
    assert good.name.endswith("(well A1, scene 1)")
    assert (well.well, "missing or damaged" in str(well.error)) == ("B10", True)
    with pytest.raises(BigcountError, match="Cannot read"):
        open_volumes(plate)


def test_the_series_of_bioformats2raw_are_scenes(tmp_path):
    zarr.create_group(tmp_path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for number in range(2):
        write_ome_zarr(tmp_path / str(number), SERIES[number, 0], "zyx", [1, 1, 1], version="0.4")
    [volume] = open_volumes(tmp_path, Selection(scenes=["1"]))
    np.testing.assert_array_equal(volume.voxels[WHOLE], SERIES[1, 0])


def test_a_scene_may_have_a_comma_in_its_name(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        for name in ("ctrl, 10x", "a", "b"):
            tiff.write(SERIES[0, 0], metadata={"axes": "ZYX", "Name": name})
    command = click.command()(options.selection(lambda scenes, **_: open_volumes(path, Selection(scenes=scenes))))
    for text, names in {"ctrl, 10x": ["ctrl, 10x"], "a, 2": ["a", "b"]}.items():
        assert [volume.scene for volume in command(["--scene", text], standalone_mode=False)] == names


def test_nuclear_stains_are_known_by_name():
    stains = "DAPI|ch1_dapi|DAPI405|ConfocalDAPI|Hoechst 33342|H33342|H2B-eGFP|H2BmCherry|mCherry-H2B|DRAQ5|TO-PRO-3"
    stains += "|ToPro3|SYTOX Green|SiR-DNA|SPY650-DNA|nuclei|Nucleus|NucBlue|Leica/DAPI|His2Av-mRFP"
    others = "GFP|Nucleolin|nucleoli|Dapivirine|SiR-actin|mtDNA|cDNA|DNAJB1|gamma-H2A.X|nuclear envelope"
    others += "|topoisomerase|Autopro|mononuclear|phospho-histone H3|myr-tdTomato|0"
    others += "|Histone H3 pS10|Nuclear Ki67|EdU DNA|DNA (BrdU)|Histone H3K27me3|Cy5 (no DAPI)"
    assert [name for name in stains.split("|") if not is_nuclear(name)] == []
    assert [name for name in others.split("|") if is_nuclear(name)] == []


@pytest.mark.parametrize("names", [["DAPI", "H2B-GFP"], ["GFP", "RFP"]])
def test_no_channel_is_chosen_unless_exactly_one_is_nuclear(tmp_path, names):
    write_ome_zarr(tmp_path, SERIES[0], "czyx", [1, 1, 1, 1], channels=names)
    with pytest.raises(BigcountError, match=rf"channel= from 0 \({names[0]}\), 1 \({names[1]}\)"):
        open_volume(tmp_path)
