import numpy as np
import pandas as pd
import pytest

from bigcount import BigcountError
from bigcount.io.points import as_points, read_points

POINTS = [[1, 20.5, 300.25], [4, 5, 6]]


def read(tmp_path, text, name="points.csv", encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_points(tmp_path / name, **options)


@pytest.mark.parametrize(
    "text",
    [
        "z,y,x\n1,20.5,300.25\n4,5,6",
        '\ufeffX, Y ,Z,note\r\n300.25, 20.5, 1,"dim, small"\r\n6,5,4\r\n',
        "z;y;x\n1;20,5;300,25\n;;\n4;5;6\n",
        'z,y,x\n1,"20,5","300,25"\n4,5,6\n',
        "Nuclei in x y z\n\nz\ty\tx\n\n1\t20.5\t300.25\n# second\n4\t5\t6\t\n",
        "Nuclei in x y z\nz,y,x\r1,20.5,300.25\r4,5,6\r",
        "# z y x\n1.0e+00 2.05e+01  3.0025e+02\n4 5 6\n",
        "index,axis-0,axis-1,axis-2\n0.0,1,20.5,300.25\n1.0,4,5,6\n",
        "z_um,y_um,x_um,Z (px),Y (px),X (px)\n9,9,9,1,20.5,300.25\n9,9,9,4,5,6\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text).voxels(None).tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("1,2,3\n", "no header"),
        ("x,y\n1,2\n", "no header"),
        ("z,y,x,X\n1,2,3,4\n", "two columns"),
        ("axis-0,axis-1,axis-2,axis-3\n0,1,2,3\n", "more than three axes"),
        ("title\nz,y,x\n\n1,2,3\n1,2,5,3\n", "Line 5 .* 4 cells"),
        ("z,y,x\n1,2\n", "Line 2 .* 2 cells"),
        ("z,y,x\n1,2,3\n1,,3\n", "Line 3 .* y = ''"),
        ("z,y,x\n1,2,NaN\n", "Line 2 .* x = 'NaN'"),
        ("z;y;x\n1;2,5;3.5\n", "Line 2 .* y = '2,5'"),
        ("z;y;x\n1;2;3\n1;2;1.234\n", "Line 3 .* '1.234', which may be a fraction or thousands"),
        ('z,y,x\n1,2,"1,234"\n', "Line 2 .* thousands"),
    ],
)
def test_doubtful_tables_are_refused_with_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(BigcountError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("row", ["1;2.5;1,086.75", "1;2,5;1.086,75", "1;2,5;1\xa0086,75"])
def test_thousands_separators_that_leave_no_doubt(tmp_path, row):
    assert read(tmp_path, f"z;y;x\n{row}\n").zyx.tolist() == [[1, 2.5, 1086.75]]


def test_a_row_of_totals_is_no_point(tmp_path, caplog):
    assert read(tmp_path, "id,z,y,x\n1,1,20.5,300.25\n2,4,5,6\nTotal,5,25.5,306.25\n").zyx.tolist() == POINTS
    assert "Line 4" in caplog.text


def test_other_encodings_spoil_only_notes_or_are_refused(tmp_path):
    assert read(tmp_path, "z,y,x,note\n1,2,3,größer\n", encoding="cp1252").zyx.tolist() == [[1, 2, 3]]
    with pytest.raises(BigcountError, match="CSV UTF-8"):
        read(tmp_path, "z,y,x\n1,2,3\n", encoding="utf-16")


def test_micrometres_need_a_spacing(tmp_path):
    points = read(tmp_path, "x [µm],Y (um),z_um\n3,2,4\n")
    assert points.voxels((2, 0.5, 0.5)).tolist() == [[2, 4, 6]]
    with pytest.raises(BigcountError, match="spacing="):
        points.voxels(None)


def test_cell_counter_numbers_images_from_1_and_pixels_from_0(tmp_path, caplog):
    marker = "<Marker><MarkerX>7</MarkerX><MarkerY>0</MarkerY><MarkerZ>{}</MarkerZ></Marker>"
    kinds = "".join(f"<Marker_Type><Type>{i}</Type>{marker.format(z)}</Marker_Type>" for i, z in [(1, 1), (2, 6)])
    text = f"<CellCounter_Marker_File><Marker_Data>{kinds}</Marker_Data></CellCounter_Marker_File>"
    assert read(tmp_path, text, "a.xml").zyx.tolist() == [[0, 0, 7], [5, 0, 7]]
    assert "types 1, 2" in caplog.text
    assert read(tmp_path, text, "a.xml", marker_channels=2).zyx[:, 0].tolist() == [0, 2]
    for broken, message in [(text[:-9], "not valid XML"), ("<other/>", "not a marker file")]:
        with pytest.raises(BigcountError, match=message):
            read(tmp_path, broken, "a.xml")


def test_frames_and_arrays():
    assert as_points("a", pd.DataFrame(np.fliplr(POINTS), columns=["X", "Y", "Z"])).zyx.tolist() == POINTS
    assert as_points("a", []).zyx.shape == (0, 3)
    for bad in (pd.DataFrame(POINTS), [[1, 2]], [[1, 2, np.nan]], [1, 2, 3]):
        with pytest.raises(BigcountError, match="z, y and x"):
            as_points("a", bad)


def test_real_files(data):
    napari = read_points(data / "formats/points/napari_cells3d_annotations.csv")
    np.testing.assert_allclose(napari.zyx, read_points(data / "nuclei/cells3d/points.csv").zyx, atol=0.006)
    assert read_points(data / "formats/points/cellfinder_cells.xml").zyx[0].tolist() == [1282, 2379, 181]
