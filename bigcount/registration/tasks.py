"""Run the estimation's tasks on dask, and keep each result for a run that resumes."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from tqdm import tqdm

from bigcount.backend import Device
from bigcount.blockwise.checkpoint import Arrays, Journal
from bigcount.blockwise.run import Runner
from bigcount.blockwise.task import release
from bigcount.errors import BigcountError
from bigcount.progress import Progress
from bigcount.registration.sections import Section


@dataclass(frozen=True)
class Tasks:
    runner: Runner
    device: Device
    journal: Journal | None
    progress: Progress

    def map(self, title: str, function: Callable[..., Arrays], calls: Sequence[tuple[Any, ...]]) -> list[Arrays]:
        """Return ``function(device, *arguments)`` for each of ``calls``. A result is saved under its arguments."""
        setting = [release(), str(torch.__version__), self.device, function.__qualname__]
        stamps = [hashlib.sha256(repr(_identity([*setting, *call])).encode()).digest() for call in calls]
        slots = [int.from_bytes(stamp[:8]) for stamp in stamps]
        journal = self.journal
        results = {
            i: journal.load(slot) for i, slot in enumerate(slots) if journal and journal.stamp(slot) == stamps[i]
        }
        pending = [(i, call) for i, call in enumerate(calls) if i not in results]
        done = self.runner.each(functools.partial(_call, function, self.device), pending)
        for (i, _), payload in tqdm(done, title, len(pending), smoothing=0, disable=not (self.progress and pending)):
            results[i] = payload
            if journal:
                journal.save(slots[i], stamps[i], payload)
        return [safetensors.numpy.load(results[i]) for i in range(len(calls))]


def _identity(value: Any) -> Any:
    if isinstance(value, Section):
        return value.stamp
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return [_identity(each) for each in value] if isinstance(value, list | tuple) else value


def _call(function: Callable[..., Arrays], device: Device, piece: tuple[int, tuple[Any, ...]]) -> bytes:
    torch.set_num_threads(1)  # workers run side by side, and a sum's last bits may depend on its thread count
    try:
        with torch.inference_mode():
            arrays = function(torch.device(device), *piece[1])
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise BigcountError("A worker ran out of memory; pass fewer --workers or a smaller --size.") from error
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
