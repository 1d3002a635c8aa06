import importlib
import pkgutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import benchmarks
from benchmarks.speed import stand_ins
from benchmarks.speed.suite import stages, targets

TASK = "blockwise.task blockwise.run blockwise.checkpoint:_redo_if_changed counting.count:find_in_block"
MERGE = "counting.count:count_volume counting.count:make_table counting.cores:merge_seams"
ARRIVAL = f"{MERGE} counting.count:find_in_blocks blockwise.checkpoint:checkpointed_map"


def test_every_benchmark_imports():
    for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks."):
        importlib.import_module(module.name)


@pytest.mark.parametrize("gone", ["bigcount.counting.gone", "bigcount.counting.count:gone"])
def test_the_stages_name_places_that_exist(monkeypatch, gone):
    stages.require_places()
    monkeypatch.setitem(stages.PLACES, gone, "read")
    with pytest.raises(SystemExit, match=gone):
        stages.require_places()


@pytest.mark.parametrize(
    ("outer_to_inner", "stage"),
    [
        (f"{TASK} counting.predict resample blockwise.run io.volume", "read"),
        (f"{TASK} counting.predict networks.torch_runtime", "generator"),
        (f"{TASK} counting.foreground", "other"),
        (f"{TASK} resample blockwise.checkpoint:_HashingReader.read", "resample"),
        ("blockwise.task blockwise.run counting.sensitivity counting.predict", "report"),
        ("blockwise.task blockwise.run counting.calibration.survey:find_spots resample", "survey"),
        ("counting.count:count_volume counting.count:make_table counting.predict:nuclei_among", "merge"),
        (ARRIVAL, "merge"),
        (f"{ARRIVAL} blockwise.checkpoint:Journal.save", "write"),
        (f"{ARRIVAL} blockwise.run", None),
    ],
)
def test_a_stack_belongs_to_one_stage_and_waiting_to_none(outer_to_inner, stage):
    frame = None
    for module, _, name in (place.partition(":") for place in outer_to_inner.split()):
        code = SimpleNamespace(co_qualname=name or "function")
        frame = SimpleNamespace(f_globals={"__name__": f"bigcount.{module}"}, f_code=code, f_back=frame)
    assert stages.stage_of(frame) == stage


def test_only_a_case_at_its_full_size_gets_a_verdict():
    def case(shape):
        peers = {"watershed": {"median_seconds": 60}, "stardist-advised": {"median_seconds": 990}}
        return {"tissue": {"shape": shape}, "median_seconds": 10, "peers": peers}

    start = {"help": {"median_seconds": 0.3}, "info": {"median_seconds": 0.5}}
    verdicts = targets.judge({"cases": {"dense": case([512] * 3), "large": case([128] * 3)}, "start": start})
    measured = [(each["value"], each["verdict"]) for each in verdicts if each["verdict"] != "not measured"]
    assert measured == [(6, "met"), (99, "missed"), (0.3, "missed"), (0.5, "met")]


def test_a_stand_in_is_timed_only_if_it_gives_the_librarys_values():
    pair = stand_ins.Pair("ours", "theirs", "work", lambda: [1, 2], lambda: [1, 2])
    assert stand_ins.compare(pair, 1)[:3] == ["ours", "theirs", "work"]
    with pytest.raises(SystemExit, match="different values"):
        stand_ins.compare(replace(pair, theirs=lambda: [1, 3]), 1)
