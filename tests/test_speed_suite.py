import importlib
from types import SimpleNamespace

import pytest


@pytest.fixture
def suite(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "benchmarks")
    return lambda name: importlib.import_module(f"suite.{name}")


def test_the_stages_name_modules_that_exist(suite, monkeypatch):
    stages = suite("stages")
    stages.require_modules()
    monkeypatch.setitem(stages.MODULES, "bigcount.counting.gone", "read")
    with pytest.raises(SystemExit, match=r"bigcount\.counting\.gone"):
        stages.require_modules()


@pytest.mark.parametrize(
    ("outer_to_inner", "stage"),
    [
        ("blockwise.task blockwise.run counting.predict counting.scale blockwise.run io.volume", "read"),
        ("blockwise.task blockwise.run counting.predict networks.integer", "generator"),
        ("blockwise.task blockwise.run counting.sensitivity counting.predict", "report"),
        ("blockwise.task blockwise.run counting.background", "other"),
        ("counting.pipeline counting.merge blockwise.run", None),
    ],
)
def test_a_stack_belongs_to_one_stage_and_waiting_to_none(suite, outer_to_inner, stage):
    frame = None
    for module in outer_to_inner.split():
        frame = SimpleNamespace(f_globals={"__name__": f"bigcount.{module}"}, f_back=frame)
    assert suite("stages").stage_of(frame) == stage


def test_only_a_case_at_its_full_size_gets_a_verdict(suite):
    def case(shape):
        peers = {"watershed": {"median_seconds": 60}, "stardist-advised": {"median_seconds": 990}}
        return {"tissue": {"shape": shape}, "median_seconds": 10, "peers": peers}

    start = {"help": {"median_seconds": 0.3}, "info": {"median_seconds": 0.5}}
    verdicts = suite("targets").judge({"cases": {"dense": case([512] * 3), "large": case([128] * 3)}, "start": start})
    measured = [(each["value"], each["verdict"]) for each in verdicts if each["verdict"] != "not measured"]
    assert measured == [(6, "met"), (99, "missed"), (0.3, "missed"), (0.5, "met")]
