import json
import re

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner

import bigcount
from bigcount import BigcountError
from bigcount.io.points import read_points
from bigcount.io.tables import WRITERS
from bigcount.results.export import FILES, export
from bigcount_cli.export import export as command

POINTS = np.array([[0, 0.25, 30.5], [2.49, 12, 3], [4.75, 19.5, 0]])
VOXELS = [[0, 0, 31], [2, 12, 3], [4, 19, 0]]  # the last lies a little beyond two faces


def results(folder, points=POINTS, table="csv", **summary):
    rows = len(points)
    columns = {"id": np.arange(rows) + 1, **dict(zip("zyx", points.T, strict=True))}
    columns |= {f"{axis}_um": 2 * columns[axis] for axis in "zyx"}
    columns |= {"score": np.full(rows, 0.5), "touches_face": np.arange(rows) != 1, "region": np.full(rows, 2**31 + 1)}
    folder.mkdir(exist_ok=True)
    parts = [{name: cells[cut] for name, cells in columns.items()} for cut in (slice(2), slice(2, None))]
    WRITERS[table](folder / f"nuclei.{table}", parts)
    about = {"format_version": 1, "count": rows, "table": f"nuclei.{table}", "input": "data/a & b.tif"}
    about |= {"shape": [5, 20, 40], "box": [[0, 5], [0, 20], [0, 40]], "spacing_um": [2] * 3}
    (folder / "summary.json").write_text(json.dumps(about | {"diameter_voxels": [4] * 3} | summary))
    return folder


def slices(path):
    return [int(number) for number in re.findall(r"<MarkerZ>(\d+)", path.read_text())]


@pytest.mark.parametrize("table", WRITERS)
@pytest.mark.parametrize("to", FILES)
def test_exports_read_back(tmp_path, to, table):
    path = export(results(tmp_path, table=table), to)
    assert read_points(path).voxels(None).tolist() == (POINTS.tolist() if to == "napari" else VOXELS)
    assert bigcount.evaluate(tmp_path, path).overall.f1 == 1
    assert export(results(tmp_path, POINTS[:0], table), to) == path
    assert read_points(path).zyx.shape == (0, 3)


def test_each_program_gets_its_own_conventions(tmp_path):
    napari, fiji, brainglobe = (export(results(tmp_path), to) for to in FILES)
    assert napari.read_text().splitlines()[:2] == [
        "index,axis-0,axis-1,axis-2,id,z_um,y_um,x_um,score,touches_face,region",
        "0,0,0.25,30.5,1,0,0.5,61,0.5,1,2147483649",
    ]
    assert (slices(fiji), slices(brainglobe)) == ([1, 3, 5], [0, 2, 4])
    assert "<Image_Filename>a &amp; b.tif<" in fiji.read_text()
    assert "<Type>2</Type>" in brainglobe.read_text()


def test_markers_lie_on_the_counted_images_of_a_hyperstack(tmp_path):
    stack = np.zeros((3, 8, 2, 24, 24), np.uint8)
    stack[2, 3:6, 1, 9:12, 14:17] = 200
    tifffile.imwrite(image := tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "TZCYX"})
    options = {"method": "objects", "threshold": 100, "device": "cpu", "workers": 1}
    bigcount.count(image, out=(out := tmp_path / "out"), channel=1, timepoints=2, **options)
    (number,) = slices(path := export(out, "fiji"))
    assert number == 2 * 16 + 4 * 2 + 1 + 1
    assert tifffile.imread(image, key=number - 1)[10, 15] == 200
    assert read_points(path).zyx.tolist() == [[4, 10, 15]]
    image.unlink()
    with pytest.raises(BigcountError, match="single_stack=True"):
        export(out, "fiji")
    assert slices(export(out, "fiji", single_stack=True)) == [5]


def test_only_an_unchanged_export_is_replaced(tmp_path):
    path = export(results(tmp_path), "napari")
    path.write_text(edited := path.read_text() + "3,1,1,1,4,2,2,2,1,0,0\n")
    for taken in (path, tmp_path / "nuclei.csv"):
        with pytest.raises(BigcountError, match=r"edited or was not written by bigcount|own results"):
            export(tmp_path, "napari", taken)
    assert path.read_text() == edited


@pytest.mark.parametrize("to", FILES)
def test_a_damaged_table_leaves_no_export(tmp_path, to):
    with pytest.raises(BigcountError, match="missing or was edited"):
        export(results(tmp_path, count=4), to)
    (tmp_path / "nuclei.csv").unlink()
    with pytest.raises(BigcountError, match="missing or was edited"):
        export(tmp_path, to)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]


def test_mistakes(tmp_path):
    results(tmp_path, input_path=str(tmp_path / "in.zarr"))
    for options, message in [
        ({"to": "imaris"}, "choose from napari"),
        ({"to": "napari", "title": "a"}, 'to="fiji"'),
        ({"to": "fiji", "out": tmp_path / "a.csv"}, "end in .xml"),
        ({"to": "fiji", "out": tmp_path / "in.zarr/a.xml"}, "inside the input"),
    ]:
        with pytest.raises(BigcountError, match=message):
            export(tmp_path, **options)


def test_the_command(tmp_path):
    path = tmp_path / "new" / "m.xml"
    run = CliRunner().invoke(command, [str(results(tmp_path)), "--to", "Fiji", "-o", str(path), "--title", "C1-a"])
    assert run.stdout == f"{path}\n"
    assert ">C1-a<" in path.read_text()


def test_rejected_candidates_of_brainglobe_are_no_nuclei(tmp_path):
    path = export(results(tmp_path), "brainglobe")
    marker = "<Marker><MarkerX>1</MarkerX><MarkerY>1</MarkerY><MarkerZ>1</MarkerZ></Marker>"
    rejected = f"<Marker_Type><Type>1</Type>{marker}</Marker_Type></Marker_Data>"
    path.write_text(path.read_text().replace("</Marker_Data>", rejected))
    assert read_points(path).zyx.tolist() == VOXELS


@pytest.mark.parametrize("table", WRITERS)
def test_a_count_of_zero_keeps_the_header_for_napari(tmp_path, table):
    path = export(results(tmp_path, POINTS[:0], table), "napari")
    assert path.read_text() == "index,axis-0,axis-1,axis-2,id,z_um,y_um,x_um,score,touches_face,region\n"


def test_python_callers_are_told_the_keyword_for_the_title(tmp_path, caplog):
    with caplog.at_level("INFO", "bigcount"):
        export(results(tmp_path), "fiji", title="a --title b")
    assert "titled 'a --title b' (see title=)" in caplog.text
