import pytest

from bigcount import BigcountError
from bigcount.measuring.atlas import read_names

NAMES = {1: "Median", 614454277: "Area 2, größer"}


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / ("structures.json" if text.startswith("[") else "names.csv")
    path.write_bytes(text.encode(encoding))
    return read_names(path)


@pytest.mark.parametrize(
    "text",
    [
        'id,name\n1,Median\n614454277,"Area 2, größer"',
        "\ufeffMy atlas;\r\n;\r\nRegion Name; Label \r\nMedian;1,0\r\nArea 2, größer ;614.454.277\r\n;\r\nTotal;\r\n",
        "ID\tlabel\n1.0\tMedian\n# cortex\n614,454,277\tArea 2, größer\t\n",
        'acronym,id,name,structure_id_path,parent_structure_id\nM,1,Median,/1/,\nA,614454277,"Area 2, größer",/1/,1.0',
        '[{"acronym": "M", "id": 1, "name": "Median"}, {"id": 614454277, "name": "Area 2, größer"}]',
    ],
)
def test_names_as_people_and_atlases_save_them(tmp_path, text):
    assert read(tmp_path, text) == NAMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,a\n", "no header with the columns id and name"),
        ("id,name\n", "names no region"),
        ("id,name,Name\n1,a,b\n", "two columns"),
        ("id,name\n1,a\n2,b\n1,c\n", "id 1 at line 2 and at line 4, as 'a' and as 'c'"),
        ("id,name\n6.14454E+08,a\n", r"'6.14454E\+08' at line 2"),
        ("id,name\n1.000,a\n", "'1.000' at line 2"),
        ("id,name\n-1,a\n", "'-1' at line 2"),
        ("id,name\n,a\n", "'' at line 2"),
        ("id,name\n1,a, b\n", "Line 2 .* 3 cells"),
        ('[{"id": 1}]', "not a list of objects"),
    ],
)
def test_doubtful_names_are_refused(tmp_path, text, message):
    with pytest.raises(BigcountError, match=message):
        read(tmp_path, text)


def test_a_repeated_row_is_named_and_another_encoding_refused(tmp_path, caplog):
    assert read(tmp_path, "id,name\n1,a\n1,a\n2\n") == {1: "a", 2: ""}
    assert "id 1 at line 2 and at line 3" in caplog.text
    with pytest.raises(BigcountError, match="CSV UTF-8"):
        read(tmp_path, "id,name\n1,größer\n", "cp1252")


def test_mappings_and_other_things(tmp_path):
    assert read_names(NAMES) == NAMES
    for given, message in [({"cortex": 1}, "id 'cortex'"), (["a"], "is a list"), (tmp_path, "is no file")]:
        with pytest.raises(BigcountError, match=message):
            read_names(given)
