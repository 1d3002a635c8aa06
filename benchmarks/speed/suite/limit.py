"""The machine's limit: decoding a volume, plus the generator's arithmetic, at the best rates that all cores reach."""

import math
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import torch
from torch.nn.functional import conv3d
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common.volumes import Tissue
from bigcount.networks.counting_gan import load_generator
from bigcount.networks.model import load_model

_TRIALS, _TRIAL_SECONDS = 5, 0.25
_SIDE = 768  # of the matrices
_CHUNKS = 64


def measure_limit(volume: Path, cores: int) -> dict:
    """``volume`` is a zarr of the suite."""
    torch.set_num_threads(1)  # each core has a call of its own, and so none waits for another
    generator = load_generator(model := load_model())
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        generator(image := torch.zeros(1, 32, 32, 32))  # padded, so no halo is counted

    codec, files = numcodecs.Zstd(), sorted(volume.glob("c/*/*/*"))
    chunks = [file.read_bytes() for file in files[:_CHUNKS]]
    voxels = len(chunks) * len(codec.decode(chunks[0])) // 2
    decoding = voxels * _best_rate(lambda: [len(codec.decode(chunk)) for chunk in chunks], cores)
    return {
        "decoded_megavoxels_per_second": round(decoding / 1e6),
        "giga_operations_per_second": {
            name: round(operations * _best_rate(call, cores) / 1e9, 1) for name, operations, call in _kernels()
        },
        "operations_per_model_voxel": counter.get_total_flops() / image.numel(),
        "model_diameter": model.config.diameter,
    }


def limit_seconds(limit: dict, tissue: Tissue, numbers: str = "") -> tuple[float, float]:
    """Return the time of decoding and of arithmetic, at the best rate of the kernels whose name has ``numbers``."""
    voxels = math.prod(tissue.shape)
    operations = (
        limit["operations_per_model_voxel"] * voxels * limit["model_diameter"] ** 3 / math.prod(tissue.diameters)
    )
    best = max(rate for name, rate in limit["giga_operations_per_second"].items() if name.startswith(numbers))
    return voxels / limit["decoded_megavoxels_per_second"] / 1e6, operations / best / 1e9


def _kernels() -> Iterator[tuple[str, int, Callable[[], object]]]:
    """Yield calls that suit the processor as well as any, with their multiplications and additions."""
    matrix, products = torch.rand(_SIDE, _SIDE), 2 * _SIDE**3
    half = matrix.bfloat16()
    yield "float32 matrices", products, lambda: matrix @ matrix
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # otherwise one product takes seconds
        yield "bfloat16 matrices", products, lambda: half @ half

    image, kernel = torch.rand(1, 64, 26, 26, 26), torch.rand(64, 64, 3, 3, 3)
    image, sums = image.contiguous(memory_format=torch.channels_last_3d), 2 * 24**3 * kernel.numel()
    yield "float32 convolution", sums, lambda: conv3d(image, kernel)

    if platform.machine().lower() in ("x86_64", "amd64"):  # elsewhere oneDNN is missing or slow
        onednn, steps = torch.ops.onednn, ([1] * 3, [0] * 3, [1] * 3, 1)
        rows, cells = ((100 * each).to(torch.uint8) for each in (matrix, image))
        scale, zero = torch.ones(1), torch.zeros(1, dtype=torch.int64)
        linear = (rows, 1.0, 0, onednn.qlinear_prepack((50 * matrix).to(torch.int8), None), scale, zero, None)
        yield "int8 matrices", products, lambda: onednn.qlinear_pointwise(*linear, 1.0, 0, None, "none", [], "")
        packed = onednn.qconv_prepack((50 * kernel).to(torch.int8), scale, 1.0, 0, *steps)
        convolution = (cells, 1.0, 0, packed, scale, zero, None, *steps)
        yield "int8 convolution", sums, lambda: onednn.qconv_pointwise(*convolution, 1.0, 0, None, "none", [], "")


def _best_rate(call: Callable[[], object], cores: int) -> float:
    """Return the calls a second of all cores at once, in the best of some trials."""

    def rate(_: int) -> float:
        start, calls = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < _TRIAL_SECONDS:
            call()
            calls += 1
        return calls / taken

    with ThreadPoolExecutor(cores) as pool:
        return max(sum(pool.map(rate, range(cores))) for _ in range(_TRIALS))
