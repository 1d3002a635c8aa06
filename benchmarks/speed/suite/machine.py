"""The hardware and the versions that figures were measured with."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

import bigcount
from bigcount.blockwise.task import usable_cores, usable_memory

_PACKAGES = ("torch", "numpy", "scipy", "zarr", "numcodecs", "dask")
_INSTRUCTIONS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm", "bf16")
_TUNING = ("OMP_", "OPENBLAS_", "MKL_", "MALLOC_", "ONEDNN_", "ATEN_", "PYTHONDONTWRITEBYTECODE")


def describe_machine() -> dict:
    about = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", about)
    return {
        "processor": name[1] if name else platform.processor() or platform.machine(),
        "instructions": [each for each in _INSTRUCTIONS if each in about.split()],
        "cores": usable_cores(),
        "memory_gib": round(usable_memory() / 2**30),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "system": platform.system(),
        "tuning_variables": {name: value for name, value in os.environ.items() if name.startswith(_TUNING)},
        "versions": {"bigcount": bigcount.__version__, "Python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _PACKAGES},
        "commit": _commit(),
    }


def in_words(machine: dict) -> str:
    parts = [
        f"{machine['cores']} cores of {machine['processor']}",
        *(name.upper() for name in machine["instructions"]),
        f"{machine['memory_gib']} GiB",
        *dict.fromkeys(machine["gpus"]),
        *(f"{name}={value}" for name, value in machine["tuning_variables"].items()),
    ]
    return f"{', '.join(parts)}; {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}"


def _commit() -> str | None:
    try:
        command = ["git", "-C", Path(bigcount.__file__).parent, "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
