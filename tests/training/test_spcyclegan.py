from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from matplotlib.image import imread
from phantoms import balls, scattered
from scipy import ndimage

import bigcount
from bigcount import BigcountError
from bigcount.io.sources import open_volume
from bigcount.networks.model import SHIPPED, load_model
from bigcount.networks.spcyclegan import SIZES
from bigcount.training.datasets import pick_subvolumes
from bigcount.training.recipe import CycleRecipe, TrainingOptions
from bigcount.training.spcyclegan import CycleGan, Painter, UnpairedSlices, nuclei_like, sketch

RECIPE = CycleRecipe(steps=16, size="small")


def train(source, out, recipe=RECIPE, every=100, device="cpu"):
    bigcount.train_spcyclegan(
        source, out, recipe, diameter=9, device=device, running=TrainingOptions(checkpoint_every=every)
    )


@pytest.fixture(scope="module")
def sample(tissue):
    return pick_subvolumes(open_volume(tissue), load_model(), 64, diameter=9)


@pytest.fixture(scope="module")
def batches(sample):
    return UnpairedSlices(sample, SIZES["small"], 0)


def weights_in(network):
    return sum(weight.numel() for weight in network.parameters())


@pytest.mark.slow
def test_the_published_size_has_cyclegans_five_networks(sample, batches, device):
    gan = CycleGan(replace(SIZES["published"], slices=1), sample.specimen, batches.crop, RECIPE, device)
    assert [weights_in(network) / 1e6 for network in gan.generators] == pytest.approx([11.6] * 3, abs=0.2)
    assert [weights_in(network) / 1e6 for network in gan.discriminators] == pytest.approx([2.76] * 2, abs=0.01)
    losses = gan.step(0, 0, [tensor[:1] for tensor in batches[0]])
    assert set(losses) == {"adversarial", "cycle", "spatial", "discriminator"}
    assert all(weight.grad is not None for weight in gan.networks.parameters())


def test_the_spatial_loss_reaches_the_painter(sample, batches):
    gradients = []
    for weight in (0, 10):
        gan = CycleGan(SIZES["small"], sample.specimen, batches.crop, replace(RECIPE, spatial_weight=weight), "cpu")
        gan.step(0, 0.5, batches[0])
        gradients.append(next(gan.painter.parameters()).grad)
    assert not torch.allclose(*gradients)


@pytest.mark.slow
def test_a_short_run_paints_bright_nuclei_in_place_and_leaves_a_report(tissue, tmp_path, device):
    train(tissue, tmp_path / "p", replace(RECIPE, steps=250), device=device)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p", "p.losses.csv", "p.losses.png", "p.samples.png"]
    losses = pd.read_csv(tmp_path / "p.losses.csv")
    assert len(losses) == 250
    assert (losses[["cycle", "spatial"]][-10:].mean() < 0.6 * losses[["cycle", "spatial"]][:5].mean()).all()
    assert imread(tmp_path / "p.samples.png").std() > 0.1

    painter, rng = Painter.load(tmp_path / "p"), np.random.default_rng(1)
    nuclei = nuclei_like(rng, (30, 45, 51), painter.specimen)
    slices = sketch(rng, nuclei, 9, painter.specimen)
    image = painter.paint(np.random.default_rng(2), slices)
    assert np.corrcoef(image.ravel(), (nuclei.depth > 0).ravel())[0, 1] > 0.7
    # No slice depends on what else is painted, which is what keeps stripes away.
    slices[10:] = 0
    torch.testing.assert_close(painter.paint(np.random.default_rng(2), slices)[:10], image[:10])


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(tissue, tmp_path, steps_taken):
    taken = steps_taken(CycleGan, stop=15)
    with pytest.raises(KeyboardInterrupt):
        train(tissue, tmp_path / "a", every=14)
    with pytest.raises(BigcountError, match="other options"):
        train(tissue[::-1], tmp_path / "a")
    train(tissue, tmp_path / "a")
    assert taken[15:] == [15, 14, 15]
    train(tissue, tmp_path / "b")
    for suffix in ("", ".losses.csv"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_a_users_file_under_a_reports_name_is_kept(tissue, tmp_path):
    (tmp_path / "p.losses.csv").write_text("mine")
    with pytest.raises(BigcountError, match="would replace"):
        train(tissue, tmp_path / "p")


def test_a_counter_is_not_taken_for_a_painter():
    with pytest.raises(BigcountError, match="not a bigcount SpCycleGAN"):
        Painter.load(SHIPPED)


def test_the_specimen_has_the_volumes_density_and_axial_blur():
    centres = scattered((48, 64, 64))
    image = balls((48, 64, 64), centres, diameter=9)
    sharp, soft = (
        pick_subvolumes(open_volume(volume), load_model(), 64, diameter=9).specimen
        for volume in (image, ndimage.gaussian_filter1d(image, 2.5, 0))
    )
    assert sharp.nuclei_per_voxel * image.size == pytest.approx(len(centres))
    assert sharp.blur_z < 0.06 < 0.12 < soft.blur_z


def test_subvolumes_are_found_where_the_nuclei_are():
    image = balls((48, 256, 256), scattered((48, 64, 64)) + np.array([0, 128, 192]), diameter=9)
    assert [
        len(part.centres) for part in pick_subvolumes(open_volume(image), load_model(), 64, diameter=9).subvolumes
    ] == [48]


@pytest.mark.parametrize("command", [bigcount.train_spcyclegan, bigcount.adapt])
def test_the_input_and_existing_folders_are_not_written_to(tissue, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("in.zarr", data=tissue)
    with pytest.raises(BigcountError, match="inside the input"):
        command("in.zarr", "in.zarr/weights")
    with pytest.raises(BigcountError, match="already exists"):
        command("in.zarr", ".")


@pytest.mark.parametrize("shape", [(9, 40, 40), (32, 32, 32)])
def test_tissue_denser_than_any_mask_gets_the_densest_masks(sample, shape):
    nuclei = nuclei_like(np.random.default_rng(0), shape, replace(sample.specimen, nuclei_per_voxel=0.02))
    assert (nuclei.depth > 0).mean() > 0.4


def test_a_volume_is_taken_with_its_spacing(tissue, tmp_path):
    volume = open_volume(tissue, spacing=(0.5, 0.5, 0.5))
    bigcount.train_spcyclegan(volume, tmp_path / "p", replace(RECIPE, steps=1), diameter=4.5, device="cpu")
    before = torch.get_rng_state()
    assert Painter.load(tmp_path / "p").specimen.step == [1, 1, 1]
    assert torch.get_rng_state().equal(before)


def test_stripes_are_removed_from_subvolumes():
    plain = balls((48, 64, 64), scattered((48, 64, 64)), diameter=9).astype(np.float32)
    height, shadows = np.ptp(plain), np.random.default_rng(0).random((48, 64, 1)) < 0.15
    clean, evened = (
        pick_subvolumes(open_volume(image + 3 * height), load_model(), 64, diameter=9).subvolumes[0].slices[:, 0]
        for image in (plain, plain - height * shadows)
    )
    shaded = torch.from_numpy(shadows[..., 0])
    assert evened[shaded].mean() == pytest.approx(clean[shaded].mean(), rel=0.25)
