import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sectioning import tissue

import bigcount
from bigcount import BigcountError


@pytest.fixture
def done(place):
    """volume(y, x) = section(y + 2, x - 3), and plane 1 is missing."""
    return place([tissue(), None, tissue()], motion={"shift": (2, -3)})


def test_a_table_keeps_its_rows_and_its_other_columns(done):
    table = pd.DataFrame({"x": [10, 20, 30], "id": list("cab"), "y": [5, 6, 7], "z": [2.3, 1, -0.5]}, index=[9, 4, 4])
    expected = table.assign(x=[13, np.nan, 33], y=[3, np.nan, 5])
    pd.testing.assert_frame_equal(bigcount.map_points(done, table), expected)
    assert table["x"].tolist() == [10, 20, 30]
    assert bigcount.map_points(done, [[0, 5, 10]], to="section").to_numpy().tolist() == [[0, 7, 7]]


@pytest.mark.parametrize(
    "text",
    [
        'id,z,y,x,note\n007,2,5.5,10,"a, é"\n1e3,0,6,20,\n',
        "\ufeffMy points\r\n\r\nid;z;y;x;note\r\n007;2;5,5;10;a, é\r\n;;;;\r\n1e3;0;6;20\r\n",
        "id\tz\ty\tx\tnote\n007\t2.0\t5.50\t10\ta, é\n1e3\t0\t6\t20\t\n",
    ],
)
def test_a_file_passes_as_a_spreadsheet_saved_it(done, tmp_path, text):
    (tmp_path / "points.csv").write_bytes(text.encode())
    bigcount.map_points(done, tmp_path / "points.csv", out=tmp_path / "mapped.csv")
    assert (tmp_path / "mapped.csv").read_text("utf-8") == 'id,z,y,x,note\n007,2,3.5,13,"a, é"\n1e3,0,4,23,\n'


def test_the_empty_cells_of_a_missing_plane_can_be_mapped_back(done, tmp_path):
    there, back = tmp_path / "there.csv", tmp_path / "back.csv"
    table = bigcount.map_points(done, [[0, 5, 10], [1, 6, 20]], out=there)
    np.testing.assert_array_equal(bigcount.map_points(done, table, "section"), [[0, 5, 10], [1, np.nan, np.nan]])
    bigcount.map_points(done, there, "section", out=back)
    assert back.read_text() == "z,y,x\n0,5,10\n1,,\n"


def test_only_a_table_that_bigcount_wrote_is_replaced(done, tmp_path):
    points, mapped = tmp_path / "points.csv", tmp_path / "mapped.csv"
    points.write_bytes(b"z,y,x,note\n0,5,10,\xb5m\n")
    for to in ("volume", "section"):
        bigcount.map_points(done, points, to, out=mapped)
    assert mapped.read_bytes() == b"z,y,x,note\n0,7,7,\xb5m\n"
    with pytest.raises(BigcountError, match="is the input"):
        bigcount.map_points(done, mapped, out=mapped)
    with pytest.raises(BigcountError, match="was not written by bigcount"):
        bigcount.map_points(done, mapped, out=points)


def test_bad_points_are_refused(done, tmp_path):
    for text, message in {
        "z,y,x\n0,1,1\n3,1,1": "Point 2 .* has z = 3; .* from 0 to 2",
        "z,y,x\n-1,1,1": "has z = -1",
        "z,y,x\n0,1e300,1": "far beyond",
        "z,y,x\n0,one,1": "Line 2",
        "z,y,x\n1,,\n2,,": "Point 2 .* has no y and x",
        "z,y,x\n1,,5": "three finite numbers",
        "z,y,x\n,1,5": "Line 2",
        "y,x\n1,1": "columns z, y and x",
        "z_um,y_um,x_um\n0,1,1": "is in µm",
    }.items():
        (tmp_path / "points.csv").write_text(text)
        with pytest.raises(BigcountError, match=message):
            bigcount.map_points(done, tmp_path / "points.csv", out=tmp_path / "mapped.csv")
    assert not (tmp_path / "mapped.csv").exists()


def test_the_command_takes_an_empty_table_and_loads_neither_torch_nor_dask(done, tmp_path):
    (tmp_path / "points.csv").write_text("z,y,x,id\n")
    code = "import sys, bigcount_cli.main as cli; cli.main(); print({'torch', 'distributed'} & set(sys.modules))"
    command = [sys.executable, "-c", code, "map-points", "out", "points.csv", "--to", "volume", "-o", "mapped.csv"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert run.stdout == "0 points in mapped.csv\nset()\n"
    assert (tmp_path / "mapped.csv").read_text() == "z,y,x,id\n"
