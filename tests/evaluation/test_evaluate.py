import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bigcount import BigcountError, Result, evaluate
from bigcount.evaluation.matching import Score
from bigcount.results.table import Table, make_rows

SHAPE = (20, 40, 60)
CENTRES = np.array([[7.5, 7.5, x + 2.5] for x in (5, 20, 35, 50)])


@pytest.fixture
def labels():
    """Four cubes of 6 voxels a side."""
    volume = np.zeros(SHAPE, np.uint16)
    for x in (5, 20, 35, 50):
        volume[5:11, 5:11, x : x + 6] = x
    return volume


def result(points, **summary):
    usual = {"format_version": 1, "table": "nuclei.csv", "count": len(points), "shape": SHAPE}
    usual |= {"box": [[0, size] for size in SHAPE], "spacing_um": None, "diameter_voxels": [6, 6, 6]}
    ones = np.ones(len(points), np.uint8)
    return Result(usual | summary, None, Table([make_rows(points, ones, ones, None)], SHAPE, None, None))


@pytest.mark.parametrize("seed", range(10))
def test_the_matching_is_the_largest_one_to_one(seed):
    found, true = np.random.default_rng(seed).random((2, 40, 3)) * 15
    allowed = cdist(found[seed:] / [2, 3, 4], true / [2, 3, 4]) <= 1
    best = allowed[linear_sum_assignment(allowed, maximize=True)].sum()
    assert evaluate(found[seed:], true, diameter=(4, 6, 8)).overall == Score(best, 40 - seed - best, 40 - best)


def test_equations_7_and_8():
    evaluation = evaluate(CENTRES[:3], CENTRES, CENTRES[[0, 0, 1]], CENTRES[:2], CENTRES, [], diameter=6)
    assert [pair.score.count_error for pair in evaluation.pairs] == [-0.25, 0.5, None]
    assert evaluation.mape == 0.375
    overall = evaluation.overall
    assert (overall.precision, overall.recall, overall.f1) == (5 / 10, 5 / 6, 0.625)


@pytest.mark.parametrize("rule", ["centre", "overlap"])
def test_nothing_on_either_side(labels, rule):
    none_found = evaluate([], labels, rule=rule)
    assert (none_found.overall.precision, none_found.overall.f1, none_found.mape) == (None, 0, 1)
    assert evaluate(CENTRES, 0 * labels, rule=rule).overall == Score(0, 4, 0)
    nothing = evaluate(0 * labels, 0 * labels, rule=rule)
    assert (nothing.overall.f1, nothing.mape) == (None, None)
    assert str(nothing).split()[-4:] == ["-"] * 4


def test_a_point_in_the_label_matches_however_far_from_its_centre(labels):
    assert evaluate([[5, 5, 5]], labels).overall.matched == 1
    assert evaluate([[5, 5, 5]], CENTRES, diameter=6).overall.matched == 0


def test_specks_and_nuclei_mostly_cut_off_count_neither_way(labels):
    labels[15, 30, 30], labels[:2, 20:26, 5:11], labels[:3, 20:26, 20:26] = 1, 2, 3
    assert evaluate(CENTRES, labels).overall == Score(4, 0, 1, 0, 2)
    assert evaluate([*CENTRES, [15, 30, 30], [0, 22, 7], [1, 22, 7]], labels).overall == Score(4, 1, 1, 2, 2)


def test_the_overlap_rule_needs_half_and_drops_small_objects(labels):
    found = np.roll(labels, 3, axis=2)
    assert evaluate(found, labels, rule="overlap").overall == Score(4, 0, 0)
    assert evaluate(np.roll(found, 1, axis=1), labels, rule="overlap").overall == Score(0, 4, 4)
    found[15, 30, 30] = labels[15, 30, 40] = 1
    assert evaluate(found, labels, rule="overlap").overall == Score(4, 0, 0, 1, 1)
    assert [evaluate(CENTRES, labels, rule="overlap", diameter=d).overall.matched for d in (5, 7)] == [0, 4]


def test_where_the_diameter_comes_from(labels):
    counted = result(CENTRES, spacing_um=[2, 0.5, 0.5], diameter_voxels=[3, 8, 8])
    assert evaluate(counted, labels).pairs[0].diameter_voxels == (3, 8, 8)
    assert evaluate(counted, labels, diameter=5).pairs[0].diameter_voxels == (2.5, 10, 10)
    assert evaluate(result(CENTRES, diameter_voxels=None), labels).pairs[0].diameter_voxels == (6, 6, 6)
    with pytest.raises(BigcountError, match="diameter= in voxels"):
        evaluate(result(CENTRES, diameter_voxels=None), CENTRES)


def test_micrometres_are_converted_or_noticed(caplog):
    counted, in_um = result(CENTRES, spacing_um=[2, 0.5, 0.5]), CENTRES * [2, 0.5, 0.5]
    assert evaluate(counted, pd.DataFrame(in_um, columns=["z_um", "y_um", "x_um"])).overall.f1 == 1
    assert not caplog.text
    evaluate(counted, in_um)
    assert "better as µm" in caplog.text


def test_mistakes(labels):
    for sources, options, message in [
        ((CENTRES,), {}, "in pairs"),
        ((result(CENTRES), labels[1:]), {}, "20 × 40 × 60 voxels and truth 1 of 19 × 40 × 60"),
        ((result(CENTRES), CENTRES * 2), {}, "2 of 4 points outside"),
        ((labels, CENTRES), {"rule": "overlap"}, "give labels"),
        ((CENTRES, CENTRES), {"diameter": -1}, "positive"),
        (("absent", CENTRES), {}, "does not exist"),
        ((np.zeros((8000, 3)),) * 2, {"diameter": 5}, "Too many points"),
    ]:
        with pytest.raises(BigcountError, match=message):
            evaluate(*sources, **options)


def test_real_labels_against_themselves(data):
    path = data / "nuclei/ovule-1135/labels.tif"
    (pair,) = evaluate(path, path).pairs
    assert (pair.score, pair.diameter_voxels) == (Score(23, 0, 0, 31, 31), (18, 30, 30))


@pytest.mark.slow
def test_the_command_prints_a_table_or_json_without_torch_or_distributed(tmp_path, labels):
    counted = result(CENTRES[:3])
    (tmp_path / "out").mkdir()
    counted.nuclei.to_csv(tmp_path / "out/nuclei.csv", index=False)
    (tmp_path / "out/summary.json").write_text(json.dumps(counted.summary))
    tifffile.imwrite(tmp_path / "labels.tif", labels)
    (tmp_path / "marks.csv").write_text("x;y;z\n7,5;8;8\n22;8;8\n")

    def run(*arguments):
        script = "import sys, bigcount_cli.main as m; m.main(); assert not {'torch', 'distributed'} & set(sys.modules)"
        command = [sys.executable, "-c", script, "evaluate", "out", "labels.tif", "out", "marks.csv", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert [" ".join(line.split()) for line in run().splitlines()[1:]] == [
        "out 3 4 3 0 1 1.000 0.750 0.857 -25.0%",
        "out 3 2 2 1 0 0.667 1.000 0.800 +50.0%",
        "overall 6 6 5 1 1 0.833 0.833 0.833 +0.0% 37.5%",
    ]
    summary = json.loads(run("--json"))
    assert (summary["mape"], summary["pairs"][1]["truth_in"]) == (0.375, "marks.csv")


@pytest.mark.parametrize(("found_stop", "loose", "mutual"), [(12, 1, 1), (17, 1, 1), (18, 1, 0), (6, 1, 0), (7, 1, 1)])
def test_a_mutual_match_shares_more_than_half_of_both_labels(found_stop, loose, mutual):
    found, truth = np.zeros((2, 8, 8, 20), np.uint8)
    truth[2:6, 2:6, 2:10] = found[2:6, 2:6, 2:found_stop] = 1
    assert [evaluate(found, truth, rule=rule).overall.matched for rule in ("overlap", "mutual")] == [loose, mutual]
    with pytest.raises(BigcountError, match="count with labels=True"):
        evaluate([[4, 4, 6]], truth, rule="mutual")


@pytest.mark.parametrize(
    ("text", "count"),
    [("id,x,y,z,ok\n1,3,2,1,true\n", 1), ("id,x,y,z\n1,3,2,1\nTotal,3,2,1\n", 1), ("x,y,z\n3,2,1\n,,\n3,2,1\n", 2)],
)
def test_plain_and_touched_tables_are_read_alike(tmp_path, text, count):
    (tmp_path / "points.csv").write_text(text)
    assert evaluate(tmp_path / "points.csv", [[1, 2, 3]], diameter=1).overall == Score(1, count - 1, 0)
