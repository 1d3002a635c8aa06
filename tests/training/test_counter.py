from dataclasses import replace

import pytest
import torch

from bigcount import BigcountError
from bigcount.networks.weights import Settings, load_model
from bigcount.training.counter import train_counter
from bigcount.training.gan import CountingGan
from bigcount.training.patches import Batches
from bigcount.training.recipe import Recipe

RECIPE = Recipe(steps=6, batch=2, side=24, seed=3)
SETTINGS = Settings(fine=8, coarse=8, depth=1)


def train(path, recipe=RECIPE, **options):
    train_counter(path, recipe, settings=SETTINGS, device="cpu", checkpoint_every=2, **options)
    return load_model(path)


def interrupt(path, monkeypatch):
    step = CountingGan.step

    def step_until_three(self, index, *batch):
        if index == 3:
            raise KeyboardInterrupt
        return step(self, index, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(CountingGan, "step", step_until_three)
        with pytest.raises(KeyboardInterrupt):
            train(path)


def test_a_seed_repeats_a_run_with_any_number_of_workers(tmp_path):
    first = train(tmp_path / "a").sha256
    assert train(tmp_path / "b", workers=1).sha256 == first
    assert train(tmp_path / "c", replace(RECIPE, seed=4)).sha256 != first


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    interrupt(tmp_path / "a", monkeypatch)
    assert [path.name for path in tmp_path.iterdir()] == ["a.checkpoint"]
    with pytest.raises(BigcountError, match="other options"):
        train(tmp_path / "a", replace(RECIPE, seed=4))

    unbroken, steps, step = train(tmp_path / "b"), [], CountingGan.step
    monkeypatch.setattr(CountingGan, "step", lambda self, i, *batch: steps.append(i) or step(self, i, *batch))
    assert train(tmp_path / "a").sha256 == unbroken.sha256
    assert steps == [2, 3, 4, 5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_existing_weights_are_never_replaced(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(BigcountError, match="already exists"):
        train(tmp_path / "a")


def test_the_adversarial_loss_reaches_the_generator(tmp_path):
    with_it, without = (
        train(tmp_path / str(w), replace(RECIPE, adversarial_weight=w)) for w in (RECIPE.adversarial_weight, 0)
    )
    assert not torch.equal(with_it.generator.head.weight, without.generator.head.weight)


def test_both_networks_learn(device):
    gan = CountingGan(SETTINGS, replace(RECIPE, steps=100), device)
    batch = Batches(seed=0, patches=4, side=24, diameter=9)[0]
    first, *_, last = (gan.step(index, *batch) for index in range(60))
    assert last["content"] < 0.8 * first["content"]
    assert last["discriminator"] < 0.8 * first["discriminator"]


def test_divergence_stops_the_run():
    images, truth = Batches(seed=0, patches=2, side=24, diameter=9)[0]
    with pytest.raises(BigcountError, match="diverged"):
        CountingGan(SETTINGS, RECIPE, "cpu").step(0, images * torch.nan, truth)
