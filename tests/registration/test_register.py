"""What the output folder holds, and how it is kept through interruptions and reruns."""

import csv
import itertools
import json
import sys

import numpy as np
import pytest
import safetensors.numpy
from sectioning import save, tissue, voxels

import bigcount
from bigcount import BigcountError
from bigcount.backend import choose_device
from bigcount.blockwise.checkpoint import Journal
from bigcount.io.output import OutputFolder, digest_of
from bigcount.registration import transforms

MOTION = {"degrees": 10, "bend": 2}
RESULTS = {"volume.ome.zarr", "transforms.safetensors", "sections.csv", "summary.json", "report.html"}


@pytest.fixture
def sections(tmp_path):
    return save(tmp_path / "in", {f"{z}.png": tissue(seed=z) for z in range(6)})


@pytest.fixture
def interrupt(place, sections, monkeypatch):
    """Stop a run once three planes are saved."""

    def interrupt():
        keep, calls = Journal.save, itertools.count()

        def failing(*arguments):
            if next(calls) == 3:
                raise KeyboardInterrupt
            keep(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Journal, "save", failing)
            with pytest.raises(KeyboardInterrupt):
                place(sections, motion=MOTION, workers=1)

    return interrupt


def test_a_stopped_run_shows_nothing_and_resumes_to_the_same_bytes(place, interrupt, sections, tmp_path):
    interrupt()
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".bigcount"]
    resumed, fresh = place(sections, motion=MOTION), place(sections, tmp_path / "fresh", motion=MOTION, workers=1)
    assert (resumed.summary["tiles_reused"], fresh.summary["tiles_reused"]) == (3, 0)
    assert {path.name for path in resumed.path.iterdir()} == RESULTS | {".bigcount"}
    for name in RESULTS - {"summary.json"}:
        assert digest_of(resumed.path / name) == digest_of(fresh.path / name)
    assert not list(resumed.path.glob(".bigcount/warp-*"))


def test_a_callback_hears_of_reused_and_new_tiles(place, interrupt, sections, capsys):
    interrupt()
    heard = []
    place(sections, motion=MOTION, progress=lambda *report: heard.append(report))
    assert heard == [("Warping", planes * 64 * 80, 6 * 64 * 80) for planes in range(7)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("change", ["section", "transform", "lost files"])
def test_nothing_stale_is_reused(place, interrupt, sections, tmp_path, change):
    interrupt()
    save(sections, {"0.png": tissue(seed=9)} if change == "section" else {})
    for path in tmp_path.glob("out/.bigcount/warp-*/volume/1/c/*/0/0") if change == "lost files" else ():
        path.unlink()
    motion = {} if change == "transform" else MOTION
    again, fresh = place(sections, motion=motion), place(sections, tmp_path / "fresh", motion=motion)
    assert again.summary["tiles_reused"] == 0
    assert digest_of(again.volume) == digest_of(fresh.volume)


def test_a_rerun_replaces_its_own_results_but_no_edited_one(place, sections):
    place(sections, motion=MOTION)
    done = place(sections)
    np.testing.assert_array_equal(voxels(done.volume)[2], tissue(seed=2))
    (done.path / "sections.csv").write_text("my notes")
    with pytest.raises(BigcountError, match=r"sections\.csv was edited"):
        place(sections)
    assert (done.path / "sections.csv").read_text() == "my notes"


def test_an_unfit_folder_is_refused_before_any_work(place, sections, tmp_path):
    (save(tmp_path / "mine", {}) / "report.html").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for out, message in (("in/out", "inside the input"), ("mine", "not written by"), ("mine/report.html/a", "Cannot")):
        with pytest.raises(BigcountError, match=message):
            place(sections, tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before
    with pytest.raises(BigcountError, match="would be replaced"):
        place(place(sections).volume)
    with OutputFolder(tmp_path / "out").locked(), pytest.raises(BigcountError, match="Another run"):
        place(sections)


def test_a_truncated_section_is_named(place, sections):
    (sections / "4.png").write_bytes((sections / "4.png").read_bytes()[:600])
    with pytest.raises(BigcountError, match=r"Cannot read .*4\.png"):
        place(sections)


def test_the_table_and_the_summary_describe_each_plane(place, tmp_path):
    folder = save(tmp_path / "in", {f"=s{number}.png": tissue() for number in (1, 2, 4)})
    done = place(folder, flags={1: "break"}, cells=np.int64(8))
    with (done.path / "sections.csv").open() as file:
        rows = [(row["z"], row["file"], row["flag"], row["correlation"]) for row in csv.DictReader(file)]
    assert rows[1:3] == [("1", "'=s2.png", "break", "0.75"), ("2", "", "missing", "")]
    assert done.table["correlation"].mean() == 0.75
    assert json.loads((done.path / "summary.json").read_text()) == done.summary
    assert [plane["z"] for plane in done.summary["flagged"]] == [1, 2]
    assert done.summary["settings"]["cells"] == 8
    assert done.summary["device"] == choose_device("auto")


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_a_name_need_not_be_unicode(place, tmp_path):
    done = place(save(tmp_path / "in", {f"\udce9{z}.png": tissue() for z in range(2)}))
    assert done.table["file"].tolist() == ["\\udce90.png", "\\udce91.png"]


def test_the_transforms_are_stored_as_documented(place, sections):
    done = place(sections, motion=MOTION)
    arrays = safetensors.numpy.load_file(done.path / "transforms.safetensors")
    np.testing.assert_array_equal(arrays["5.controls"], done.alignment.placements[5].transform.controls)
    np.testing.assert_array_equal(arrays["5.affine"], done.alignment.placements[5].transform.affine)


def test_newer_or_damaged_transforms_are_refused(place, sections, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transforms, "FORMAT_VERSION", 2)
        done = place(sections)
    with pytest.raises(BigcountError, match=r"version 2 .* upgrade bigcount"):
        bigcount.map_points(done, [[0, 1, 1]])
    (done.path / "transforms.safetensors").write_bytes(b"\0" * 99)
    with pytest.raises(BigcountError, match="Cannot read"):
        bigcount.map_points(done, [[0, 1, 1]])
    with pytest.raises(BigcountError, match="holds no transforms"):
        bigcount.map_points(sections, [[0, 1, 1]])
