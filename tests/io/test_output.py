import pytest

from bigcount import BigcountError
from bigcount.io.output import OutputFolder


def write(out, count, table="nuclei.csv"):
    with OutputFolder(out).locked() as output:
        output.write({table: lambda p: p.write_text("row" * count), "summary.json": lambda p: p.write_text(str(count))})


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def test_a_second_run_replaces_the_first_and_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, 1)
    write(tmp_path, 2)
    assert contents(tmp_path) == {"notes.txt": "mine", "nuclei.csv": "rowrow", "summary.json": "2"}
    write(tmp_path, 3, "nuclei.parquet")
    assert set(contents(tmp_path)) == {"notes.txt", "nuclei.parquet", "summary.json"}


def test_a_second_run_is_refused_while_the_first_holds_the_folder(tmp_path):
    with OutputFolder(tmp_path / "out").locked(), pytest.raises(BigcountError, match="Another run is writing"):
        write(tmp_path / "out", 1)
    write(tmp_path / "out", 2)
    assert contents(tmp_path / "out")["summary.json"] == "2"


def test_a_run_that_saved_nothing_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), OutputFolder(tmp_path / "a/b").locked():
        _ = 1 / 0
    assert not list(tmp_path.iterdir())


def test_half_a_line_in_the_manifest_does_not_disown_the_next_result(tmp_path):
    write(tmp_path, 1)
    with (tmp_path / ".bigcount/written").open("a") as manifest:
        manifest.write("\n12ab")
    write(tmp_path, 2)
    write(tmp_path, 3)
    assert contents(tmp_path)["summary.json"] == "3"


@pytest.mark.parametrize("name", ["nuclei.csv", "summary.json"])
@pytest.mark.parametrize("earlier_run", [False, True])
def test_a_users_own_or_edited_file_is_never_replaced(tmp_path, name, earlier_run):
    if earlier_run:
        write(tmp_path, 1)
    (tmp_path / name).write_text("mine")
    with pytest.raises(BigcountError, match="not written by bigcount"):
        write(tmp_path, 2)
    assert (tmp_path / name).read_text() == "mine"


def test_a_failure_while_writing_keeps_the_earlier_result_whole(tmp_path):
    write(tmp_path, 1)
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError), OutputFolder(tmp_path).locked() as output:
        output.write({"nuclei.csv": lambda path: path.write_text("new"), "summary.json": lambda _: 1 / 0})
    assert not list(tmp_path.rglob("*.partial"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_a_place_that_cannot_be_written_is_refused(tmp_path, out):
    (tmp_path / "file").touch()
    with pytest.raises(BigcountError, match="Cannot write"):
        OutputFolder(tmp_path / out).check()


@pytest.mark.parametrize("out", ["a.zarr", "a.zarr/counts", "link/counts"])
def test_a_folder_in_the_input_is_refused(tmp_path, out):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "a.zarr")
    with pytest.raises(BigcountError, match="inside the input"):
        OutputFolder(tmp_path / out).check(tmp_path / "a.zarr")
