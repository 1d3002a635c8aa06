import pandas as pd
import pytest

from bigcount import BigcountError
from bigcount.io.results import check_output, write_results


def write(out, count):
    write_results(out, pd.DataFrame({"id": range(count)}), {"count": count})


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_second_run_replaces_the_first_and_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path, 1)
    write(tmp_path, 2)
    visible = {name: text for name, text in contents(tmp_path).items() if name != ".bigcount-files"}
    assert visible == {"notes.txt": "mine", "nuclei.csv": "id\n0\n1\n", "summary.json": '{\n  "count": 2\n}\n'}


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
    with pytest.raises(TypeError):
        write_results(tmp_path, pd.DataFrame({"id": [5, 6]}), {"count": object()})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_a_place_that_cannot_be_written_is_refused(tmp_path, out):
    (tmp_path / "file").touch()
    with pytest.raises(BigcountError, match="Cannot write"):
        check_output(tmp_path / out)


@pytest.mark.parametrize("out", ["a.zarr", "a.zarr/counts", "link/counts"])
def test_a_folder_in_the_input_is_refused(tmp_path, out):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "a.zarr")
    with pytest.raises(BigcountError, match="inside the input"):
        check_output(tmp_path / out, tmp_path / "a.zarr")
