import shutil
from dataclasses import replace

import pytest
import torch
from phantoms import assert_found, balls, scattered

import bigcount
from bigcount import BigcountError
from bigcount.networks.counting_gan import load_generator
from bigcount.networks.model import load_model, read_tensors, write_tensors
from bigcount.training import adapt
from bigcount.training.counter import CountingGan
from bigcount.training.recipe import TrainingOptions

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def few_steps():
    """End each stage by its steps, so that no result depends on the speed of the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapt, "_MOST_CYCLE_STEPS", 100)
        patch.setattr(adapt, "_MOST_PAIRS", 6)
        patch.setattr(adapt, "_HELD_OUT", 2)
        patch.setattr(adapt, "_TUNE", replace(adapt._TUNE, steps=4, batch=2))
        yield


def run(source, out, device="cpu", **options):
    running = TrainingOptions(checkpoint_every=options.pop("every", 1000))
    bigcount.adapt(source, out, diameter=9, size="small", device=device, running=running, **options)


@pytest.fixture(scope="module")
def adapted(tissue, tmp_path_factory, device):
    out = tmp_path_factory.mktemp("adapt") / "m"
    run(tissue, out, device)
    return out


@pytest.fixture
def painted(adapted, tmp_path):
    """The name of a run whose first stage is done."""
    shutil.copy(adapted.with_name("m.spcyclegan"), tmp_path)
    return tmp_path / "m"


def test_the_adapted_model_is_a_changed_counter_that_still_counts(adapted, count):
    shipped = load_model()
    assert not torch.equal(*(load_generator(each).heads["votes"].weight for each in (load_model(adapted), shipped)))
    assert read_tensors(adapted, "model")[1]["recipe"]["adapted_from"] == shipped.sha256
    assert not list(adapted.parent.glob("*.checkpoint"))
    centres = scattered((32, 48, 48))
    assert_found(count(balls((32, 48, 48), centres), diameter=10, model=adapted), centres)


def test_it_goes_on_after_an_interruption_but_not_with_other_options(tissue, painted, steps_taken):
    taken = steps_taken(CountingGan, stop=3)
    with pytest.raises(KeyboardInterrupt):
        run(tissue, painted, every=2)
    with pytest.raises(BigcountError, match="other options"):
        run(tissue, painted, seed=1)
    run(tissue, painted)
    assert taken == [0, 1, 2, 3, 2, 3]
    with pytest.raises(BigcountError, match="already exists"):
        run(tissue, painted)


def test_a_painter_that_loses_the_nuclei_gives_no_model(tissue, painted):
    path = painted.with_name("m.spcyclegan")
    tensors, header = read_tensors(path, "SpCycleGAN")
    tensors = {name: torch.tensor(array) for name, array in tensors.items()}
    write_tensors(path, "SpCycleGAN", tensors | {"network.layers.0.weight": torch.zeros(12, 2, 7, 7)}, header)
    with pytest.raises(BigcountError, match="does not paint nuclei"):
        run(tissue, painted)
    assert not painted.exists()


def test_tuning_that_goes_astray_gives_no_model(tissue, painted, monkeypatch):
    monkeypatch.setattr(adapt, "_TUNE", replace(adapt._TUNE, adam_rate=20))
    with pytest.raises(BigcountError, match=r"worse|diverged"):
        run(tissue, painted)
    assert not painted.exists()


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (balls((32, 20, 48), scattered((32, 20, 48))), "too small.*spans"),
        (balls((32, 48, 48), []), "too empty.*noise"),
        (balls((32, 48, 48), [(16, 12, 12), (16, 30, 30)]), "too empty.*about 2 nuclei"),
    ],
)
def test_a_volume_with_too_little_to_learn_from_is_refused(tmp_path, image, reason):
    with pytest.raises(BigcountError, match=reason):
        run(image, tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf")])
def test_an_impossible_budget_is_refused(tissue, tmp_path, minutes):
    with pytest.raises(BigcountError, match="minutes="):
        run(tissue, tmp_path / "m", minutes=minutes)
