import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from phantoms import balls, scattered

import bigcount
from bigcount import BigcountError
from bigcount.networks.counting_gan import load_generator, save_model
from bigcount.networks.model import PAPER, ModelConfig, load_model
from bigcount.networks.torch_runtime import IntegerGenerator
from bigcount.training.counter import CountingGan, train_counter
from bigcount.training.datasets import Batches, Cubes
from bigcount.training.recipe import PRESETS, Recipe, TrainingOptions
from bigcount.training.synthesise import read_pairs

RECIPE = Recipe(steps=6, batch=2, side=24, seed=3)
SETTINGS = ModelConfig(fine=8, coarse=8, depth=1)


def train(path, recipe=RECIPE, workers=0, settings=SETTINGS, **options):
    train_counter(path, recipe, settings=settings, device="cpu", running=TrainingOptions(workers, 2), **options)
    return load_model(path)


@pytest.mark.slow
def test_a_seed_repeats_a_run_with_any_number_of_workers(tmp_path):
    first = train(tmp_path / "a").sha256
    assert train(tmp_path / "b", workers=1).sha256 == first
    assert train(tmp_path / "c", replace(RECIPE, seed=4)).sha256 != first


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, steps_taken):
    taken = steps_taken(CountingGan, stop=3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a.checkpoint"]
    with pytest.raises(BigcountError, match="other options"):
        train(tmp_path / "a", replace(RECIPE, seed=4))

    resumed = train(tmp_path / "a")
    assert taken == [0, 1, 2, 3, 2, 3, 4, 5]
    assert resumed.sha256 == train(tmp_path / "b").sha256
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_existing_weights_are_never_replaced(tmp_path):
    (tmp_path / "a").write_text("mine")
    with pytest.raises(BigcountError, match="already exists"):
        train(tmp_path / "a")


def test_the_adversarial_loss_reaches_the_generator(tmp_path):
    with_it, without = (
        train(tmp_path / str(w), replace(RECIPE, adversarial_weight=w)) for w in (RECIPE.adversarial_weight, 0)
    )
    assert not torch.equal(*(load_generator(model).heads["distance"].weight for model in (with_it, without)))


def test_both_networks_learn(device):
    gan = CountingGan(SETTINGS, replace(RECIPE, steps=100), device)
    batch = Batches(seed=0, patches=4, side=24, settings=SETTINGS)[0]
    first, *_, last = (gan.step(index, index / 100, batch) for index in range(60))
    assert last["content"] < 0.8 * first["content"]
    assert last["discriminator"] < 0.8 * first["discriminator"]


def test_a_loss_that_is_not_finite_changes_no_weight():
    images, *truth = Batches(seed=0, patches=2, side=24, settings=SETTINGS)[0]
    gan = CountingGan(SETTINGS, RECIPE, "cpu")
    assert np.isnan(gan.step(0, 0, [images * torch.nan, *truth])["content"])
    assert all(weight.isfinite().all() for weight in gan.networks.parameters())


@pytest.mark.slow
def test_the_papers_preset_learns_raw_distances_and_counts_blockwise(tmp_path):
    recipe = replace(PRESETS["paper"], steps=100, side=24, judged_side=24)
    train_counter(tmp_path / "m", recipe, settings=replace(PAPER, depth=3), device="cpu")
    centres = scattered((40, 80, 80), pitch=20)
    image = balls((40, 80, 80), centres, diameter=12)
    whole, cut = (bigcount.count(image, diameter=12, model=tmp_path / "m", block=b) for b in (999, 8))
    assert bigcount.evaluate(whole, centres).overall.recall > 0.9
    assert cut.summary["blocks"] > 1
    assert cut.nuclei.equals(whole.nuclei)


def test_equation_6_drops_the_highest_levels(tmp_path):
    shipped = load_model()
    integers = IntegerGenerator.of(shipped).to_tensors()
    save_model(tmp_path / "m", load_generator(shipped), replace(shipped.config, ceiling=170), {}, integers)
    image = balls((32, 32, 32), [(16, 16, 16)])
    whole, capped = (bigcount.count(image, diameter=10, model=m).nuclei.score[0] for m in (None, tmp_path / "m"))
    assert capped < 170 / 255 < whole


@pytest.mark.parametrize("content", ["entropy", "squared"])
def test_stored_pairs_are_cut_into_cubes_that_each_come_once_an_epoch(tmp_path, content):
    bigcount.synthesise(tmp_path / "s", volumes=2, shape=(32, 32, 64), diameter=12)
    cubes = Cubes(*read_pairs(tmp_path / "s"), SETTINGS, replace(RECIPE, content=content))
    images, truth, *_ = (torch.cat(parts) for parts in zip(cubes[0], cubes[1], strict=True))
    assert len(images.unique(dim=0)) == len(cubes.cubes) == 4
    assert 0.7 < truth.max() <= 1
    assert images[truth > 0.5].float().mean() > images[truth < 0].float().mean() + 30
    with pytest.raises(BigcountError, match="sides of 64"):
        train(tmp_path / "m", replace(RECIPE, side=48), pairs=tmp_path / "s")
    with pytest.raises(BigcountError, match=r"no synth\.json"):
        train(tmp_path / "m", pairs=tmp_path)


def test_the_options_need_no_torch():
    names = "bigcount.Recipe(), bigcount.CycleRecipe(), bigcount.TrainingOptions(), bigcount.ModelConfig()"
    subprocess.run(
        [sys.executable, "-c", f"import sys, bigcount; {names}; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (TrainingOptions, {"checkpoint_every": 0}, "checkpoint_every="),
        (TrainingOptions, {"workers": -1}, "workers="),
        (Recipe, {"steps": 0}, "steps="),
        (ModelConfig, {"threshold": 1}, "out of range"),
    ],
)
def test_impossible_options_are_refused(kind, options, reason):
    with pytest.raises(BigcountError, match=reason):
        kind(**options)
