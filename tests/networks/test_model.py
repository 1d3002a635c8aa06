import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from phantoms import assert_found, balls, scattered

from bigcount import BigcountError
from bigcount.networks.counting_gan import build_generator, load_generator, save_model
from bigcount.networks.model import SHIPPED, ModelConfig, load_model, read_tensors
from bigcount.networks.torch_runtime import IntegerGenerator
from bigcount.training.recipe import Recipe


def test_the_shipped_model_is_small_and_made_by_the_default_recipe():
    assert SHIPPED.stat().st_size < 5e6
    assert read_tensors(SHIPPED, "model")[1]["recipe"] == asdict(Recipe())
    assert load_model().config == ModelConfig()
    assert IntegerGenerator.of(load_model()).layers


def test_a_model_carries_its_settings(tmp_path):
    settings = ModelConfig("plain", fine=8, depth=1, diameter=12, threshold=0.3)
    generator = build_generator(settings)
    save_model(tmp_path / "m", generator, settings, {})
    loaded = load_model(tmp_path / "m")
    assert loaded.config == settings
    torch.testing.assert_close(load_generator(loaded).state_dict(), generator.state_dict())


@pytest.mark.slow
def test_the_released_weights_of_format_1_still_count_and_outline(count):
    path, centres = Path(__file__).with_name("format_1.safetensors"), scattered((48, 80, 96))
    assert load_model(path).config == ModelConfig("folded", 16, 40, 3, threshold=0.55, min_core=4, min_rise=0)
    image = balls((48, 80, 96), centres)
    whole, cut = (count(image, model=path, labels=True, block=block) for block in (999, 8))
    assert_found(whole, centres)
    assert whole.nuclei.equivalent_diameter.to_numpy() == pytest.approx(10, abs=1.5)
    assert cut.summary["blocks"] > 1
    assert cut.nuclei.equals(whole.nuclei)


def altered(path, edits=None, **changes):
    tensors, header = read_tensors(SHIPPED, "model")
    tensors |= {name: edit(tensors[name]) for name, edit in (edits or {}).items()}
    safetensors.numpy.save_file(tensors, path, {"bigcount": json.dumps(header | changes)})


BAD = {
    "empty": lambda path: path.touch(),
    "truncated": lambda path: path.write_bytes(SHIPPED.read_bytes()[:-100]),
    "a pickle": lambda path: torch.save({"weight": torch.zeros(1)}, path),
    "another program's": lambda path: safetensors.torch.save_file({"weight": torch.zeros(1)}, path),
    "a checkpoint": lambda path: altered(path, kind="checkpoint"),
    "not finite": lambda path: altered(path, {"heads.votes.bias": lambda bias: bias * torch.nan}),
    "of another size": lambda path: altered(path, settings={"fine": 8}),
    "with integers that could overflow": lambda path: altered(
        path, {"integer.1.weights": lambda w: np.full_like(w, -128)}
    ),
    "with integers of another size": lambda path: altered(path, {"integer.3.factors": lambda factors: factors[1:]}),
    "enormous": lambda path: altered(path, settings={"coarse": 10**6}),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_weights_are_refused(tmp_path, kind):
    BAD[kind](tmp_path / "m")
    with pytest.raises(BigcountError, match="damaged or is not a bigcount model"):
        load_model(tmp_path / "m")


def test_weights_of_a_later_format_ask_for_an_upgrade(tmp_path):
    altered(tmp_path / "m", format_version=3)
    with pytest.raises(BigcountError, match="upgrade"):
        load_model(tmp_path / "m")
