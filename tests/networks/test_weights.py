import json
from dataclasses import asdict

import pytest
import safetensors.torch
import torch

from bigcount import BigcountError
from bigcount.networks.weights import SHIPPED, Settings, load_model, read_tensors, save_model
from bigcount.training.recipe import Recipe


def test_the_shipped_model_is_small_and_made_by_the_default_recipe():
    assert SHIPPED.stat().st_size < 5e6
    assert read_tensors(SHIPPED, "model")[1]["recipe"] == asdict(Recipe())
    assert load_model().settings == Settings()
    assert load_model().integer


def test_a_model_carries_its_settings(tmp_path):
    settings = Settings(fine=8, coarse=8, depth=1, diameter=12, threshold=0.3)
    generator = settings.build()
    save_model(tmp_path / "m", generator, settings, {})
    loaded = load_model(tmp_path / "m")
    assert loaded.settings == settings
    torch.testing.assert_close(loaded.generator.state_dict(), generator.state_dict())


def altered(path, edits=None, **changes):
    tensors, header = read_tensors(SHIPPED, "model")
    tensors |= {name: edit(tensors[name]) for name, edit in (edits or {}).items()}
    safetensors.torch.save_file(tensors, path, {"bigcount": json.dumps(header | changes)})


BAD = {
    "empty": lambda path: path.touch(),
    "truncated": lambda path: path.write_bytes(SHIPPED.read_bytes()[:-100]),
    "a pickle": lambda path: torch.save({"weight": torch.zeros(1)}, path),
    "another program's": lambda path: safetensors.torch.save_file({"weight": torch.zeros(1)}, path),
    "a checkpoint": lambda path: altered(path, kind="checkpoint"),
    "not finite": lambda path: altered(path, {"head.bias": lambda bias: bias * torch.nan}),
    "of another size": lambda path: altered(path, settings={"fine": 8}),
    "with integers that could overflow": lambda path: altered(path, {"integer.0.weights": lambda w: w.fill_(-128)}),
    "with integers of another size": lambda path: altered(path, {"integer.3.factors": lambda factors: factors[1:]}),
    "enormous": lambda path: altered(path, settings={"coarse": 10**6}),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_weights_are_refused(tmp_path, kind):
    BAD[kind](tmp_path / "m")
    with pytest.raises(BigcountError, match="damaged or is not a bigcount model"):
        load_model(tmp_path / "m")


def test_weights_of_a_later_format_ask_for_an_upgrade(tmp_path):
    altered(tmp_path / "m", format_version=2)
    with pytest.raises(BigcountError, match="upgrade"):
        load_model(tmp_path / "m")
