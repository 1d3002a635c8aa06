import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr
from phantoms import balls, scattered

from bigcount.backend import choose_device


def bigcount(*arguments, cwd):
    command = [sys.executable, "-m", "bigcount_cli", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


@pytest.fixture
def folder(tmp_path):
    image = balls((32, 48, 64), scattered((32, 48, 64)))
    for name, sizes in {"stack.tif": {"spacing": 0.5}, "no_z_step.tif": {}}.items():
        metadata = {"axes": "ZYX", "unit": "um", **sizes}
        tifffile.imwrite(tmp_path / name, image, imagej=True, resolution=(2, 2), metadata=metadata)
    (tmp_path / "cut.tif").write_bytes((tmp_path / "stack.tif").read_bytes()[:100_000])
    tifffile.imwrite(tmp_path / "flat.tif", image[0])
    zarr.create_array(tmp_path / "corrupt.zarr", data=image, chunks=(16, 16, 16))
    (tmp_path / "corrupt.zarr/c/1/1/1").write_bytes(b"not a chunk")
    return tmp_path


@pytest.mark.slow
def test_count_prints_the_result_and_shows_what_it_assumed(folder, device):
    run = bigcount("count", "stack.tif", "-o", "out", "--diameter", "5", "--device", device, cwd=folder)
    assert (run.returncode, run.stdout) == (0, "24 nuclei\n")
    assert "0.5 × 0.5 × 0.5 µm" in run.stderr
    assert "%|" not in run.stderr  # no bars, since it is not a terminal
    assert len((folder / "out/nuclei.csv").read_text().splitlines()) == 25


@pytest.mark.slow
def test_json_prints_the_summary_whose_settings_repeat_the_run(folder):
    first = bigcount("count", "no_z_step.tif", "-o", "a", "--diameter=7", "--spacing=.7,.7,.6", "--json", cwd=folder)
    assert first.stdout == (folder / "a/summary.json").read_text()
    summary = json.loads(first.stdout)
    assert (summary["count"], summary["format_version"], summary["blocks_reused"]) == (24, 1, 0)
    keys = {"diameter": "diameter", "spacing": "spacing_um", "threshold": "threshold", "block": "block"}
    options = [f"--{name}={','.join(map(str, np.ravel(summary[key])))}" for name, key in keys.items()]
    bigcount("count", summary["input"], "-o", "b", *options, "--workers=1", cwd=folder)
    assert (folder / "b/nuclei.csv").read_bytes() == (folder / "a/nuclei.csv").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.tif", "does not exist"),
        ("cut.tif", "truncated"),
        ("flat.tif", "not a 3D volume"),
        ("no_z_step.tif", "--spacing"),
        ("stack.tif --model cut.tif", "not a bigcount model"),
        ("stack.tif --block 8x8x8", "--block"),
        ("stack.tif --device tpu", "--device"),
        pytest.param(
            "stack.tif --device cuda",
            "CUDA cannot be used",
            marks=pytest.mark.skipif(choose_device("auto") == "cuda", reason="CUDA is at hand"),
        ),
    ],
)
@pytest.mark.slow
def test_a_mistake_ends_in_one_line_and_no_output(folder, arguments, cause):
    run = bigcount("count", *arguments.split(), "-o", "out", "--diameter", "5", cwd=folder)
    assert run.returncode != 0
    assert run.stdout == ""
    (line,) = run.stderr.splitlines()
    assert cause in line
    assert not (folder / "out").exists()


@pytest.mark.slow
def test_a_corrupt_chunk_gives_no_total(folder):
    run = bigcount("count", "corrupt.zarr", "-o", "out", "--diameter", "10", cwd=folder)
    assert (run.returncode, run.stdout) == (1, "")
    assert "Cannot read corrupt.zarr at z" in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr
    assert not (folder / "out").exists()


@pytest.mark.slow
def test_the_demo_finds_nearly_the_true_count(tmp_path):
    found, true = map(int, re.findall(r"(\d+) nuclei", bigcount("demo", "-o", "out", cwd=tmp_path).stdout))
    assert found == pytest.approx(true, rel=0.02)
    assert json.loads((tmp_path / "out/summary.json").read_text())["count"] == found


@pytest.mark.slow
def test_trained_weights_can_be_counted_with(folder):
    assert bigcount("train", "counter", "-o", "m.safetensors", "--steps=2", "--batch=2", cwd=folder).returncode == 0
    run = bigcount("count", "stack.tif", "-o", "out", "--diameter=5", "--model=m.safetensors", "--json", cwd=folder)
    assert json.loads(run.stdout)["model"]["path"] == "m.safetensors"


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["count", "--help"]], ids=" ".join)
def test_help_loads_no_heavy_library(arguments):
    code = "import sys, bigcount_cli.main as cli; cli.main(); print(*sys.modules, file=sys.stderr)"
    run = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert run.stdout.startswith(("Usage:", "bigcount, version"))
    assert not {"numpy", "torch", "dask", "zarr", "pandas"} & set(run.stderr.split())


@pytest.mark.slow
def test_a_spcyclegan_paints_volumes_that_can_be_counted_and_evaluated(folder):
    for command in (
        "train spcyclegan stack.tif -o painter --diameter 5 --size small --steps 100",
        "synth -o pairs --spcyclegan painter --volumes 1 --shape 32,48,48 --nuclei 12",
        "count pairs/000/image.zarr -o out --diameter 12",
        "evaluate out pairs/000/labels.zarr --json",
    ):
        run = bigcount(*command.split(), cwd=folder)
        assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["overall"]["recall"] > 0.7
