import json
import math
import os
import subprocess
import sys

import pytest
import torch

from bigcount.backend import get_backend

pytestmark = pytest.mark.slow

SHARED_CALLS = {"LocalCUDACluster", "cupy.Stream", "cupy.memGetInfo", "cucim.label", "cupy.bincount", "cupy.maximum.at"}
CALLS = {
    "gan": {"cupy.from_dlpack", "cupy.where", "cupy.get_current_stream"}
    | {"torch.ExternalStream", "torch.stream", "torch.from_dlpack"},
    "watershed": {"cucim.distance_transform_edt", "cupyx.gaussian_filter", "cupyx.maximum_filter"},
    "objects": set(),
}


@pytest.fixture(scope="module")
def emulated(root):
    if "BIGCOUNT_CUDA_API" not in os.environ:
        pytest.skip("BIGCOUNT_CUDA_API does not name a folder with CuPy, cuCIM and dask-cuda; scripts/test sets it")
    path = os.pathsep.join([os.environ["BIGCOUNT_CUDA_API"], str(root), str(root / "tests")])
    command = [sys.executable, root / "tests/cuda/emulate.py"]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("method", CALLS)
def test_every_cuda_call_fits_the_real_signatures_and_the_table_is_the_cpus(emulated, method):
    run = emulated[method]
    assert SHARED_CALLS | CALLS[method] <= set(run["calls"])
    assert run["summary"]["count"] == 80
    assert run["same_as_cpu"]


@pytest.mark.parametrize("method", CALLS)
def test_a_block_goes_up_once_and_only_sums_and_seams_come_down(emulated, method):
    summary, moved = emulated[method]["summary"], emulated[method]["moved"]
    assert moved["volumes up"] == summary["blocks"] > 1
    assert moved["values down"] < math.prod(summary["shape"]) / 100


def test_labels_grow_by_cucims_distance_transform(emulated):
    assert emulated["labels"]["calls"]["cucim.distance_transform_edt"] > 0
    assert emulated["labels"]["same_as_cpu"]


def test_synthetic_distance_maps_come_from_cucim(emulated):
    assert emulated["synth"]["calls"]["cucim.distance_transform_edt"] == 1
    assert emulated["synth"]["same_as_cpu"]


def test_torch_and_the_backend_share_memory(device):
    tensor = torch.zeros(4, device=device)
    array = get_backend(device).xp.from_dlpack(tensor)
    torch.from_dlpack(array)[1] = 7
    assert tensor[1] == 7
