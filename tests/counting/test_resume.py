import os
import shutil
from dataclasses import asdict

import dask.array as da
import numpy as np
import pytest
import tifffile
import torch
import zarr
from phantoms import balls, scattered

import bigcount
from bigcount.counting import count as counting
from bigcount.io.volume import StoredVoxels
from bigcount.networks.model import load_model, write_tensors

SHAPE = (32, 100, 150)
CENTRES = scattered(SHAPE)
IMAGE = balls(SHAPE, CENTRES)
BLOCKS = 6


@pytest.fixture
def store(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=IMAGE, chunks=(32, 32, 32), compressors=None)
    return tmp_path / "in.zarr"


@pytest.fixture
def run(count, tmp_path):
    """Count into one folder, check the table against a count that reuses nothing, and return the blocks reused."""

    def run(source, **options):
        options = {"diameter": 10, "block": 1} | options
        result = count(source, out=tmp_path / "out", **options)
        assert result.nuclei.equals(count(source, **options).nuclei)
        return result.summary["blocks_reused"]

    return run


@pytest.mark.parametrize("method", ["gan", "watershed", "objects"])
@pytest.mark.slow
def test_a_second_run_reads_no_voxel_and_leaves_the_table_untouched(count, store, tmp_path, monkeypatch, method):
    first = count(store, out=tmp_path / "out", method=method)
    written = (tmp_path / "out/nuclei.csv").stat().st_mtime_ns
    monkeypatch.delattr(StoredVoxels, "__getitem__")
    again = count(store, out=tmp_path / "out", method=method)
    assert again.summary == first.summary | {"blocks_reused": first.summary["blocks"]}
    assert again.nuclei.equals(first.nuclei)
    assert (tmp_path / "out/nuclei.csv").stat().st_mtime_ns == written


@pytest.mark.slow
def test_a_run_that_died_in_the_middle_of_writing_goes_on(run, store, tmp_path):
    run(store)
    table = (tmp_path / "out/nuclei.csv").read_bytes()
    for name in ("nuclei.csv", "summary.json"):
        (tmp_path / "out" / name).rename(tmp_path / f"out/.bigcount/{name}.partial")
    for path in [*tmp_path.glob("out/.bigcount/*.note"), *tmp_path.glob("out/.bigcount/*.blocks")]:
        os.truncate(path, path.stat().st_size - 10)
    assert run(store) == BLOCKS - 1
    assert (tmp_path / "out/nuclei.csv").read_bytes() == table
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_another_number_of_workers_keeps_the_earlier_blocks(tmp_path):
    image = np.tile(IMAGE, (2, 2, 2))
    first, again = (bigcount.count(image, diameter=10, out=tmp_path, workers=n, device="cpu") for n in (1, 4))
    assert again.summary["blocks_reused"] == again.summary["blocks"] == first.summary["blocks"]
    assert bigcount.forecast(image, diameter=10, workers=4, device="cpu")["blocks"] > first.summary["blocks"]


@pytest.mark.parametrize("change", [{"diameter": 11}, {"threshold": 0.7}, {"method": "watershed"}, {"block": 100}])
@pytest.mark.slow
def test_another_option_reuses_nothing(run, store, tmp_path, change):
    assert (run(store), run(store, **change)) == (0, 0)
    assert len(list(tmp_path.rglob("*.blocks"))) == 1


@pytest.mark.slow
def test_another_model_under_the_same_name_reuses_nothing(run, store, tmp_path):
    model = load_model()
    tensors = {name: torch.tensor(values) for name, values in model.tensors.items()}
    for _ in range(2):
        tensors["heads.distance.bias"] -= 0.3
        write_tensors(tmp_path / "model", "model", tensors, {"settings": asdict(model.config)})
        assert run(store, model=tmp_path / "model") == 0


@pytest.mark.slow
def test_another_release_reuses_nothing(run, store, monkeypatch):
    run(store)
    monkeypatch.setattr(counting, "release", lambda: "another")
    assert run(store) == 0


def test_a_worker_whose_libraries_differ_from_the_first_ones_ends_the_run(store, monkeypatch):
    monkeypatch.setattr(counting, "library_versions", lambda real=counting.library_versions: real() | {"torch": "1.0"})
    with pytest.raises(bigcount.BigcountError, match=r"versions 1.0 and .* of torch"):
        bigcount.count(store, diameter=10, device="cpu")


def test_another_channel_reuses_nothing(run, tmp_path):
    zarr.create_array(tmp_path / "c.zarr", data=np.stack([IMAGE, IMAGE[::-1]]), dimension_names=list("czyx"))
    options = {"method": "objects", "threshold": 600, "block": 64}
    assert [run(tmp_path / "c.zarr", channel=channel, **options) for channel in (0, 1)] == [0, 0]


def test_a_chunk_that_changed_under_its_old_size_and_date_is_counted_again(run, store):
    options = {"method": "objects", "threshold": 600, "block": 64}
    run(store, **options)
    before = (store / "c/0/1/1").stat()
    zarr.open_array(store)[:, 32:64, 32:64] = 200
    os.utime(store / "c/0/1/1", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(store, **options) == BLOCKS - 1


@pytest.mark.parametrize("kind", ["numpy", "dask", "tiff"])
@pytest.mark.slow
def test_any_kind_of_input_resumes_only_while_its_voxels_are_the_same(run, store, tmp_path, kind):
    def source(image):
        zarr.open_array(store)[:] = image
        tifffile.imwrite(tmp_path / "in.tif", image)
        return {"numpy": image, "dask": da.from_zarr(store), "tiff": tmp_path / "in.tif"}[kind]

    assert [run(source(image)) for image in (IMAGE, IMAGE, IMAGE[::-1])] == [0, BLOCKS, 0]


@pytest.mark.slow
def test_a_copy_of_the_input_resumes_and_is_read_only_once(count, run, store, tmp_path, monkeypatch):
    run(store)
    assert run(copy := shutil.copytree(store, tmp_path / "scratch.zarr", copy_function=shutil.copy)) == BLOCKS
    monkeypatch.delattr(StoredVoxels, "__getitem__")
    assert count(copy, diameter=10, out=tmp_path / "out").summary["blocks_reused"] == BLOCKS


@pytest.mark.slow
def test_altered_and_renamed_work_files_are_not_trusted(run, store, tmp_path):
    run(store)
    note, (journal,) = tmp_path / "out/.bigcount/calibration.note", tmp_path.glob("out/.bigcount/*.blocks")
    usual = f'"threshold": {load_model().config.threshold}'
    assert usual in note.read_text()
    note.write_text(note.read_text().replace(usual, '"threshold": 0.95'))
    shutil.copy(journal, journal.with_stem(f"{journal.stem} (1)"))
    journal.rename(journal.with_stem(f"{journal.stem}0"))
    assert run(store, block=None) == 0


@pytest.mark.slow
def test_an_input_that_changes_during_the_run_gives_no_total(count, run, store, tmp_path, monkeypatch):
    def merge_and_write(*arguments, merge=counting.merge_seams):
        yield from merge(*arguments)
        zarr.open_array(store)[:, :32, :32] = 200

    with monkeypatch.context() as patch:
        patch.setattr(counting, "merge_seams", merge_and_write)
        with pytest.raises(bigcount.BigcountError, match="changed while it was counted"):
            count(store, diameter=10, block=1, out=tmp_path / "out")
    assert not (tmp_path / "out/summary.json").exists()
    assert run(store) < BLOCKS


def test_a_corrupt_chunk_is_named_and_once_it_is_mended_the_other_blocks_are_reused(count, run, store, tmp_path):
    options, chunk = {"method": "objects", "threshold": 600, "block": 32, "diameter": 10}, store / "c/0/3/4"
    content = chunk.read_bytes()
    chunk.write_bytes(content[:100])
    with pytest.raises(bigcount.BigcountError, match="c/0/3/4"):
        count(store, out=tmp_path / "out", **options)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".bigcount"]
    chunk.write_bytes(content)
    assert run(store, **options) > 0
