import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from phantoms import balls, scattered
from writers import WRITERS

import bigcount
from bigcount.counting import batch as batching
from bigcount.counting.batch import name_folders
from bigcount.io.sources import Failure
from bigcount.io.volume import StoredVoxels

SHAPE = (32, 48, 64)
CENTRES = scattered(SHAPE)


def save(path, nuclei=24, diameter=10, step=0.5):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": "ZYX", "unit": "um", "spacing": step}
    image = balls(SHAPE, CENTRES[:nuclei], diameter=diameter)
    tifffile.imwrite(path, image, imagej=True, resolution=(1 / step, 1 / step), metadata=metadata)


@pytest.fixture
def count_all(count):
    return lambda *sources, **options: bigcount.count_all(*sources, **count.keywords, **options)


@pytest.mark.slow
def test_one_volume_in_every_format_gives_the_identical_table(count_all, tmp_path):
    sources = []
    for kind, write in WRITERS.items():
        (tmp_path / kind).mkdir()
        sources.append(write(tmp_path / kind, balls(SHAPE, CENTRES), (0.6, 0.5, 0.5)))
    sources.append(bigcount.convert(sources[-1], tmp_path / "converted.zarr").path)
    batch = count_all(*sources, out=tmp_path / "out", diameter=(6, 5, 5), spacing=(0.6, 0.5, 0.5))
    assert batch.counts["count"].tolist() == [24] * len(sources)
    assert len({(tmp_path / "out" / folder / "nuclei.csv").read_bytes() for folder in batch.counts.folder}) == 1


@pytest.mark.slow
def test_a_folder_as_people_keep_it_gives_one_table_and_a_rerun_does_only_what_is_missing(tmp_path):
    names = {"control/Embryo 2.TIF": 2, "control/Embryo 10.tif": 10, "traité/Embryo 2.TIF": 3, "zzz/=1+1;=2.tif": 4}
    for name, nuclei in names.items():
        save(tmp_path / name, nuclei)
    (tmp_path / "control/broken.tif").write_bytes((tmp_path / "control/Embryo 2.TIF").read_bytes()[:9000])
    for stray in (".DS_Store", "Thumbs.db", "notes.txt", "._Embryo 2.TIF"):
        (tmp_path / "control" / stray).write_text("stray")

    def run():
        command = [sys.executable, "-m", "bigcount_cli", "count", ".", "-o", "out", "--diameter", "5"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done, pd.read_csv(tmp_path / "out/counts.csv").set_index("file")

    done, table = run()
    assert done.returncode == 1
    assert "1 of 5 volumes have no count" in done.stderr.splitlines()[-1]
    assert table["count"].dropna().tolist() == list(names.values())
    assert "truncated" in table.error["control/broken.tif"]
    assert table.folder.dropna().tolist() == ["control_Embryo_2", "Embryo_10", "traité_Embryo_2", "1_1_2"]
    assert table.density_per_mm3.dropna().tolist() == pytest.approx([n / (16 * 24 * 32e-9) for n in names.values()])

    save(tmp_path / "control/broken.tif", 7)
    done, table = run()
    assert done.returncode == 0
    assert "broken/report.html" in (tmp_path / "out/report.html").read_text()
    assert "Methods" in (tmp_path / "out/broken/report.html").read_text()
    assert sorted(done.stdout.splitlines())[-1] == "7 nuclei in broken"
    reused = {
        name: json.loads((tmp_path / "out" / name / "summary.json").read_text())["blocks_reused"]
        for name in table.folder
    }
    assert [name for name, blocks in reused.items() if not blocks] == ["broken"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.slow
def test_no_file_name_becomes_a_formula(count_all, tmp_path, monkeypatch, delimiter):
    monkeypatch.chdir(tmp_path)
    names = ["=cmd.tif", "+1.tif", "-2.tif", "@sum.tif", " =3.tif", "a;=4.tif", "b\t=5.tif", "c,=6.tif"]
    for name in names[::2]:
        save(tmp_path / name, 1)
    batch = count_all(*names, out="out", diameter=5)
    assert batch.counts.file.tolist() == names
    with (tmp_path / "out/counts.csv").open(newline="", encoding="utf-8") as file:
        cells = [cell.lstrip() for row in csv.reader(file, delimiter=delimiter) for cell in row]
    assert len(cells) > len(names)
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]


@pytest.mark.slow
def test_a_time_series_is_counted_point_by_point_in_its_nuclear_channel(count, count_all, tmp_path):
    series = np.stack([[balls(SHAPE, []), balls(SHAPE, CENTRES[:nuclei])] for nuclei in (3, 0, 5)])
    metadata = {"axes": "TCZYX", "Channel": {"Name": ["actin", "Hoechst 33342"]}}
    tifffile.imwrite(tmp_path / "movie.ome.tif", series, metadata=metadata)
    table = count_all(tmp_path / "movie.ome.tif", diameter=10, out=tmp_path / "out").counts
    assert table[["timepoint", "channel", "count", "folder"]].to_numpy().tolist() == [
        [time, "Hoechst 33342", nuclei, f"movie_t000{time}"] for time, nuclei in enumerate((3, 0, 5))
    ]
    assert count(tmp_path / "movie.ome.tif", diameter=10, timepoints=2).count == 5
    with pytest.raises(bigcount.BigcountError, match="count_all"):
        count(tmp_path / "movie.ome.tif", diameter=10)


@pytest.mark.slow
def test_volumes_that_belong_together_share_one_estimate_which_added_files_do_not_move(
    count_all, tmp_path, monkeypatch
):
    widths = {"a": 10, "b": 11, "c": 9, "d": 10, "zoomed": 12.5, "other": 10, "late": 8, "empty": None}
    asked = []

    def estimate(sampler, **_):
        volume = sampler.volume
        asked.append(volume.path.stem)
        if not (width := widths[volume.path.stem.rstrip("012345")]):
            raise bigcount.BigcountError("too empty")
        return [width * step for step in volume.spacing_um]

    monkeypatch.setattr(batching, "find_diameter", estimate)
    for name, step in {"a": 0.5, "b": 0.5, "c": 0.5, "zoomed": 0.4 + 0.03, "other": 2}.items():
        save(tmp_path / f"in/{name}.tif", diameter=widths[name], step=step)
    save(tmp_path / "in/empty.tif", 0)
    table = count_all(tmp_path / "in", out=tmp_path / "out").counts.set_index("folder")
    assert table.diameter_x.to_dict() == {"a": 5, "b": 5, "c": 5, "empty": 5, "zoomed": 5, "other": 20}
    assert table["count"].to_dict() == dict.fromkeys(table.index, 24) | {"empty": 0}

    asked.clear()
    save(tmp_path / "in/late.tif", diameter=8)
    for copy in range(6):  # which makes theirs the largest group
        shutil.copy(tmp_path / "in/zoomed.tif", tmp_path / f"in/zoomed{copy}.tif")
    table = count_all(tmp_path / "in", out=tmp_path / "out").counts.set_index("folder")
    assert set(table.diameter_x.drop("other")) == {5}
    assert not asked
    widths["a"] = widths["b"] = widths["c"] = widths["late"] = 9
    save(tmp_path / "in/a.tif", diameter=9)
    assert count_all(tmp_path / "in", out=tmp_path / "out").counts.diameter_x[0] == 5  # now the others' estimate
    assert "a" in asked or "b" in asked


@pytest.mark.slow
def test_a_batch_with_no_option_finds_its_diameter_and_a_rerun_reads_nothing(count_all, tmp_path, monkeypatch):
    save(tmp_path / "in/full.tif")
    save(tmp_path / "in/empty.tif", 0)
    first = count_all(tmp_path / "in", out=tmp_path / "out")
    assert first.counts["count"].tolist() == [0, 24]
    assert first.counts.diameter_x.tolist() == pytest.approx([5, 5], rel=0.3)
    monkeypatch.delattr(StoredVoxels, "__getitem__")
    assert count_all(tmp_path / "in", out=tmp_path / "out").rows == first.rows


def test_a_volume_that_fails_when_it_is_read_or_whose_result_was_edited_gets_its_reason(count_all, tmp_path):
    for name in ("a", "b"):
        zarr.create_array(tmp_path / f"in/{name}.zarr", data=balls(SHAPE, CENTRES), chunks=(32, 32, 32))
    shutil.copytree(tmp_path / "in/a.zarr", tmp_path / "in/c.zarr")
    (tmp_path / "in/a.zarr/c/0/0/1").write_text("damaged")
    (tmp_path / "out/b").mkdir(parents=True)
    (tmp_path / "out/b/nuclei.csv").write_text("mine")
    batch = count_all(tmp_path / "in", out=tmp_path / "out", diameter=10)
    assert [row["count"] for row in batch.rows] == [None, None, 24]
    assert "c/0/0/1" in batch.rows[0]["error"]
    assert (tmp_path / "out/b/nuclei.csv").read_text() == "mine"


def test_a_volume_that_suits_no_shared_diameter_is_left_out_of_the_plan_and_the_count(
    count, count_all, tmp_path, monkeypatch
):
    def estimate(sampler, **_):
        if sampler.volume.path.stem != "a":
            raise bigcount.BigcountError("too empty")
        return [5, 5, 5]

    monkeypatch.setattr(batching, "find_diameter", estimate)
    save(tmp_path / "a.tif")
    save(tmp_path / "unlike.tif", 0, step=1)
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 0.5}
    tifffile.imwrite(tmp_path / "thin.tif", balls(SHAPE, [])[:2], imagej=True, resolution=(2, 2), metadata=metadata)
    assert bigcount.forecast(tmp_path, **count.keywords)["volumes"] == 2
    counted, thin, unlike = count_all(tmp_path).rows
    assert counted["count"] == 24
    assert "less than half a nucleus" in thin["error"]
    assert "pass diameter=" in unlike["error"]


def test_results_can_lie_beside_the_inputs(count_all, tmp_path):
    for name in ("a", "b"):
        zarr.create_array(tmp_path / name, data=balls(SHAPE, CENTRES))
    for _ in range(2):
        assert count_all(tmp_path, out=tmp_path, diameter=10).counts["count"].tolist() == [24, 24]


def test_arrays_can_be_counted_together_without_a_folder(count_all):
    batch = count_all(balls(SHAPE, CENTRES[:2]), np.zeros((5, 5)), balls(SHAPE, CENTRES), diameter=10)
    assert [row["count"] for row in batch.rows] == [2, None, 24]
    assert batch.failures == 1


PARTS = st.sampled_from(
    ["a", "A", "a.tif", "a.czi", "a_a", "a a", "é", "e\u0301", "..x", "summary.json", "=", "長" * 90]
)


@given(st.lists(st.tuples(st.lists(PARTS, min_size=1, max_size=3), st.none() | PARTS), min_size=1, max_size=8))
def test_every_volume_gets_a_plain_folder_of_its_own(volumes):
    folders = name_folders(
        [Failure(bigcount.BigcountError(), "/".join(parts), scene=scene) for parts, scene in volumes]
    )
    assert len({name.casefold() for name in folders}) == len(volumes)
    assert all(0 < len(name.encode()) < 255 and not set(name) & set("./ =") for name in folders)
