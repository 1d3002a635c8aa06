import itertools
import re

import pytest
import torch

from bigcount import BigcountError
from bigcount.networks.model import read_tensors
from bigcount.training import loop
from bigcount.training.recipe import TrainingOptions


class Counting(loop.Trainer):
    def __init__(self, fail=lambda self, index: 0.0):
        self.networks, self.optimisers, self.fail, self.progress = torch.nn.Linear(1, 1), {}, fail, []

    def step(self, index, progress, batch):
        self.progress.append(progress)
        return {"loss": self.fail(self, index)}


def fit(trainer, path, progress=False, **budget):
    running = TrainingOptions(checkpoint_every=2, progress=progress)
    return loop.fit(trainer, [[torch.zeros(1)]] * 100, path, {}, running=running, **budget)


def test_a_budget_of_time_ends_the_run_and_survives_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(loop.time, "monotonic", itertools.count().__next__)  # a second a step
    with pytest.raises(ZeroDivisionError):
        fit(Counting(lambda _, index: 1 / (3 - index)), tmp_path / "c", steps=100, seconds=5)
    fit(trainer := Counting(), tmp_path / "c", steps=100, seconds=5)
    assert trainer.progress == [0.4, 0.6, 0.8]


def spoil_weights(trainer, index):
    trainer.networks.weight.data *= torch.nan if index == 3 else 1
    return 0.0


@pytest.mark.parametrize("fail", [lambda _, index: torch.inf if index == 3 else 0.0, spoil_weights])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, fail):
    with pytest.raises(BigcountError, match="diverged"):
        fit(Counting(fail), tmp_path / "c", steps=10)
    assert read_tensors(tmp_path / "c", "checkpoint")[1]["steps_done"] == 2


def test_a_callback_hears_each_step_from_where_the_run_resumed(tmp_path, capsys):
    with pytest.raises(ZeroDivisionError):
        fit(Counting(lambda _, index: 1 / (3 - index)), tmp_path / "c", steps=4)
    heard = []
    fit(Counting(), tmp_path / "c", lambda *report: heard.append(report), steps=4)
    assert heard == [("Training", done, 4) for done in (0, 2, 3, 4)]
    assert capsys.readouterr() == ("", "")


def test_the_bar_shows_the_step_and_the_losses(tmp_path, capsys):
    fit(Counting(lambda *_: 0.25), tmp_path / "c", progress=True, steps=3)
    assert re.search(r"Training: 100%.*, step=3, loss=0\.25", capsys.readouterr().err)


def test_a_run_leaves_the_callers_random_sequence_alone(tmp_path):
    trainer = Counting()
    before = torch.get_rng_state()
    fit(trainer, tmp_path / "c", steps=1)
    assert torch.get_rng_state().equal(before)
